"""Serves one ModelServer. Weights and engine get going first, while the API is still being imported."""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from modelserver_core.resource import ModelServer
from modelserver_core.status import Problem
from modelserver_serving import logs
from modelserver_serving.engine.child import Child, Launcher
from modelserver_serving.weights.cache import Weights


@dataclass(frozen=True)
class Hosting:
    listener: socket.socket
    keys: Path | None
    in_pod: bool
    behind_gateway: bool = False
    on_failure: Callable[[Problem], None] = lambda problem: None


def serve(resource: ModelServer, hosting: Hosting, obtain: Callable[[], Weights]) -> None:
    """Returns when told to stop, and raises Failure when the model cannot be served."""
    recent = logs.configure(resource.spec.log_level, as_json=hosting.in_pod)
    started: Future[tuple[Launcher, Child]] = Future()

    def start() -> None:
        try:
            weights = obtain()
            launcher = Launcher(resource.spec, weights.backend, weights.path, weights.source)
            started.set_result((launcher, launcher.start()))
        except Exception as error:
            started.set_exception(error)

    started.set_running_or_notify_cancel()
    # A daemon, so that Ctrl-C does not wait for a download.
    thread = threading.Thread(target=start, daemon=True)
    thread.start()
    thread.join(0.1)  # Enough for a warm cache, and the import below would keep the thread from running.

    from modelserver_serving.server import run_server

    run_server(resource, hosting, recent, started)
