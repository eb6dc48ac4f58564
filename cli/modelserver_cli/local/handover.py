"""Serves one model without a gateway until its manifest is edited, and then hands the socket over to one.

The gateway starts in a thread beside the server, and loads the edited models. It takes the socket once they answer,
and the server then finishes its open answers and ends its engine. If both engines cannot run at once, the gateway takes
the socket first, and requests wait.
"""

import logging
import signal
import threading
from dataclasses import replace

from modelserver_cli.local.first_server import FirstServer, Signal
from modelserver_cli.local.run_options import RunOptions
from modelserver_cli.local.server import serve_alone
from modelserver_cli.local.sources import Sources

log = logging.getLogger(__name__)


def serve_until_edited(sources: Sources, options: RunOptions) -> None:
    [resource] = sources.first
    first_server = FirstServer(resource)
    stop_gateway = Signal()

    def start_gateway_at_first_edit() -> None:
        edits = sources.edits()
        for resources in edits:
            if resources == sources.first:
                continue
            if resource.spec.sidecar or resource.spec.sharding:
                log.warning(
                    "To apply the edit, restart `run`: a sidecar or a sharded model that runs alone needs that."
                )
                continue
            from modelserver_cli.local.gateway import take_over

            # The server closes its own socket when it stops.
            gateway_options = replace(options, listener=options.listener.dup())
            take_over(first_server, resources, edits, gateway_options, stop_gateway)
            return

    thread = threading.Thread(target=start_gateway_at_first_edit, daemon=True)
    thread.start()
    serve_alone(resource, options, first_server.replaced)
    if first_server.replaced.done():
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: stop_gateway.set())
        from modelserver_serving.weights.download import abandon_downloads  # Late, since it loads an HTTP client.

        abandon_downloads()  # From now on, the gateway's children fetch what is needed.
        first_server.ended.set()
        thread.join()
