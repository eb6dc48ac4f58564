"""Starts serving one ModelServer. The weights and the engine get going first, while the API is still being imported."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from pathlib import Path

from modelserver_core.process.logs import configure_logging
from modelserver_core.spec.resource import ModelServer, Spec
from modelserver_serving.engine.child import Launcher, StartEngine
from modelserver_serving.serve_options import ServeOptions
from modelserver_serving.weights.cache import Weights
from modelserver_serving.weights.daemon_threads import run_in_daemons

# Enough to start the engine from a warm cache. Importing the API would keep that thread from running.
_HEAD_START_SECONDS = 0.1


def serve(resource: ModelServer, options: ServeOptions, obtain_weights: Callable[[], Weights]) -> None:
    """Serve until told to stop. Raises ModelServerError if the model cannot be served."""
    recent_logs = configure_logging(resource.spec.log_level, json_by_default=options.in_pod)
    [engine_start] = run_in_daemons([lambda: _start_engine(resource.spec, options, obtain_weights)])
    wait([engine_start], _HEAD_START_SECONDS)
    with _deferring_interrupt():
        from modelserver_serving.server import run_server
    run_server(resource, options, recent_logs, engine_start)


@contextlib.contextmanager
def _deferring_interrupt() -> Iterator[None]:
    """Act on Ctrl-C only after the block. Within an import, Python may swallow it or wrap it in another error."""
    received = []
    usual_handler = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual_handler)
    if received:
        signal.raise_signal(signal.SIGINT)


def fork_engine(spec: Spec, weights: Weights, scratch_folder: Path | None) -> StartEngine:
    """Start the engine as a copy of this process, for `ServeOptions.started_engine`. No other thread may be running."""
    launcher = _launcher(spec, weights, scratch_folder)
    return launcher, launcher.fork()


def _launcher(spec: Spec, weights: Weights, scratch_folder: Path | None) -> Launcher:
    return Launcher(spec, weights.backend, weights.path, weights.source, scratch_folder, weights.projector)


def _start_engine(spec: Spec, options: ServeOptions, obtain_weights: Callable[[], Weights]) -> StartEngine:
    """Obtain the weights and start the engine process, as far as the spec's backend needs them."""
    if options.started_engine:
        return options.started_engine
    if spec.remote:
        return None, None
    weights = obtain_weights()
    options.on_weights(weights)
    if spec.sidecar:
        return None, None
    launcher = _launcher(spec, weights, options.scratch_folder)
    if spec.sharding:  # The engine starts once its shard workers are found.
        return launcher, None
    return launcher, launcher.start()
