"""Runs the real `modelserver` command with the scripted engine, so that no model is needed.

The server's process runs this module too, and imports only what it needs so as to start quickly.
"""

import functools
from pathlib import Path

_THIS_MODULE = "tests.support.scripted_server"


def scripted(*arguments, **options):
    """Return a `Server` on the scripted engine. Its chat template is ChatML unless `options` names another."""
    from tests.support.server import Server

    options.setdefault("chatTemplate", "chatml")
    return Server(*arguments, module=_THIS_MODULE, **options)


def _run_cli():
    from modelserver_cli import main
    from modelserver_cli.local import preparation, server, subprocesses
    from modelserver_core.sizing.resolution import Architecture, Resolution
    from modelserver_core.spec.status import Resolved
    from modelserver_serving import startup
    from modelserver_serving.api import streaming
    from modelserver_serving.weights.cache import Weights

    startup.Launcher = functools.partial(startup.Launcher, module="tests.support.scripted_engine")
    server.obtain = server.reopen = preparation.obtain = lambda *_, **__: Weights("llama-cpp", Path("unused"))
    preparation.measure = lambda *_: Resolution(
        resolved=Resolved(backend="llama-cpp"), architecture=Architecture(), file_bytes=0, node_cores=1
    )
    subprocesses.COMMAND[-1] = _THIS_MODULE  # Replicas behind a gateway are scripted too.
    streaming.HEARTBEAT_SECONDS = 0.2
    main.app()


if __name__ == "__main__":
    _run_cli()
