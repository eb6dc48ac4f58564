"""`modelserver run`: serves models on this machine.

One model with one replica that never sleeps is served in this process, which is the fastest way. Otherwise this process
is a gateway, and each replica is a child.
"""

from modelserver_cli.local.announcer import Announcer
from modelserver_cli.local.handover import serve_until_edited
from modelserver_cli.local.run_options import RunOptions
from modelserver_cli.local.sockets import listen
from modelserver_cli.local.sources import Sources
from modelserver_cli.local.substitutes import ClusterSubstitutes, can_sleep, requested_replicas
from modelserver_cli.terminal.output_format import OutputFormat
from modelserver_core.spec.quantity import parse_quantity
from modelserver_core.spec.status import ModelServerError


def run_locally(
    sources: Sources, host: str, port: int, substitutes: ClusterSubstitutes, memory: str | None, output: OutputFormat
) -> None:
    """Serve the models on one address until the user stops the command."""
    memory_bytes = _parse_memory(memory) if memory else None
    listener = listen(host, port)
    options = RunOptions(listener, substitutes, memory_bytes, Announcer(listener, output))
    options.announcer.offer(sources.first)
    spec = sources.first[0].spec
    if len(sources.first) == 1 and requested_replicas(spec) == 1 and not can_sleep(spec):
        serve_until_edited(sources, options)
        return
    # Imported late, so that a single model starts without loading the gateway.
    from modelserver_cli.local.gateway import run_gateway

    run_gateway(sources, options)


def _parse_memory(text: str) -> int:
    try:
        return int(parse_quantity(text))
    except ValueError:
        raise ModelServerError("InvalidSettings", f"--memory is {text}: give an amount such as 12Gi or 8G.") from None
