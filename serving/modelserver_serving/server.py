"""Runs the HTTP server and the model side by side, and decides when the process stops."""

import asyncio
import gc
import logging
import socket
from concurrent.futures import Future

import uvicorn
import uvloop

from modelserver_core.keys.store import KeyStore
from modelserver_core.process.logs import RecentLogs
from modelserver_core.process.tracing import Tracing
from modelserver_core.protocol import internal
from modelserver_core.protocol.access import is_loopback
from modelserver_core.protocol.timeouts import HANDOVER_SECONDS, POD_LAME_DUCK_SECONDS, SERVER_KEEP_ALIVE_SECONDS
from modelserver_core.spec.resource import ModelServer
from modelserver_core.spec.status import ModelServerError, Problem
from modelserver_serving.api import connections
from modelserver_serving.api.app import create_app
from modelserver_serving.backends.base import ServedModel
from modelserver_serving.backends.local import LocalModel
from modelserver_serving.engine.child import StartEngine
from modelserver_serving.engine.shard_group import ShardGroup
from modelserver_serving.engine.supervisor import OUT_OF_MEMORY
from modelserver_serving.response_store.open_store import open_store
from modelserver_serving.serve_options import ServeOptions

log = logging.getLogger(__name__)

# The time between the end of the drain and uvicorn's closing of connections, in which streams send their errors.
_LAST_FRAMES_SECONDS = 2
_IDLE_POLL_SECONDS = 0.1


class _DrainingServer(uvicorn.Server):
    """A server that ends the answers which outlast the drain with an error, before uvicorn would cut them off."""

    def __init__(self, model: ServedModel, tracing: Tracing, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._model = model
        self._tracing = tracing

    async def stop_once_replaced(self, replaced: Future[None]) -> None:
        """Accept no more connections, and stop when the open answers are done, however long they take."""
        await asyncio.wrap_future(replaced)
        for server in self.servers:
            server.close()
        self.config.timeout_lame_duck = HANDOVER_SECONDS
        self.config.timeout_graceful_shutdown = None
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        message = "The server is stopping, and this answer did not finish in time."
        if self.config.timeout_graceful_shutdown is not None:
            drain_seconds = self._model.spec.rollout.drain_seconds
            asyncio.get_running_loop().call_later(drain_seconds, self._model.end_answers, message)
        await super().shutdown(sockets)
        await asyncio.to_thread(self._tracing.close)


def run_server(
    resource: ModelServer, options: ServeOptions, recent_logs: RecentLogs, engine_start: Future[StartEngine]
) -> None:
    """Serve until told to stop. Raises ModelServerError if the model has failed."""
    problem = uvloop.run(_serve(resource, options, recent_logs, engine_start))
    if problem:
        raise ModelServerError(problem.reason, problem.message)


async def _serve(
    resource: ModelServer, options: ServeOptions, recent_logs: RecentLogs, engine_start: Future[StartEngine]
) -> Problem | None:
    model = _create_model(resource, options, engine_start)
    tracing = Tracing(service_name=model.id)
    server = _DrainingServer(model, tracing, _uvicorn_config(model, options, recent_logs, tracing))
    model_task = asyncio.create_task(_run_model(model, server, options, engine_start))
    # The event loop holds its tasks only weakly.
    background_tasks = [asyncio.create_task(_announce(model, options))]
    if options.in_pod and isinstance(model, LocalModel):
        background_tasks.append(asyncio.create_task(_exit_after_engine_oom(model, server)))
    if options.replaced:
        background_tasks.append(asyncio.create_task(server.stop_once_replaced(options.replaced)))

    await server.serve([options.listener])

    if model_task.done():
        model_task.result()  # Raises the error of a failed download or start.
    if options.in_pod and _engine_ran_out_of_memory(model):
        return OUT_OF_MEMORY
    return model.problem


def _create_model(resource: ModelServer, options: ServeOptions, engine_start: Future[StartEngine]) -> ServedModel:
    """Return the spec's backend. The remote ones are imported late, so that ours does not wait for an HTTP client."""
    spec = resource.spec
    if spec.remote:
        from modelserver_serving.backends.remote.model import RemoteModel

        return RemoteModel(resource, spec.remote, options.secrets)
    if spec.sidecar:
        from modelserver_serving.backends.remote.sidecar import SidecarModel

        return SidecarModel(resource, spec.sidecar)
    shard_group = None
    if spec.sharding and options.find_workers:
        shard_group = ShardGroup(options.find_workers, spec.sharding.workers)
    return LocalModel(resource, engine_start, shard_group, options.read_adapters)


def _uvicorn_config(
    model: ServedModel, options: ServeOptions, recent_logs: RecentLogs, tracing: Tracing
) -> uvicorn.Config:
    # In the Secret of `spec.auth`, any line of a list is a key, even one with spaces.
    keys = KeyStore(options.keys, allow_ambiguous_lines=True) if options.keys else None
    host = options.listener.getsockname()[0]
    loopback_only = is_loopback(host) and not options.behind_gateway
    write_timeout = model.spec.limits.stream_idle_seconds
    response_store = open_store(model.spec.responses, model.id, options.secrets)
    return uvicorn.Config(
        create_app(
            model,
            recent_logs,
            keys,
            loopback_only,
            response_store,
            tracing,
            options.scratch_folder,
            options.shared_weights,
        ),
        http=connections.with_write_timeout(connections.BoundedHttpProtocol, write_timeout),
        ws=connections.with_write_timeout(connections.BoundedWebSocketProtocol, write_timeout),
        ws_max_size=connections.MAX_WEBSOCKET_MESSAGE_BYTES,
        # A few compressed bytes could stand for many large messages.
        ws_per_message_deflate=False,
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=SERVER_KEEP_ALIVE_SECONDS,
        timeout_lame_duck=POD_LAME_DUCK_SECONDS if options.in_pod else 0,
        timeout_graceful_shutdown=model.spec.rollout.drain_seconds + _LAST_FRAMES_SECONDS,
    )


async def _run_model(
    model: ServedModel, server: uvicorn.Server, options: ServeOptions, engine_start: Future[StartEngine]
) -> None:
    """Run the model until it fails for good, and then stop the server."""
    try:
        await asyncio.wrap_future(engine_start)
        await model.run()
        assert model.problem is not None
        options.on_failure(model.problem)
    finally:
        # A pod that has served stays up with /livez failing, and the kubelet restarts it.
        waits_for_kubelet = options.in_pod and model.ready.is_set()
        if not waits_for_kubelet:
            server.config.timeout_lame_duck = 0
            server.should_exit = True


async def _exit_after_engine_oom(model: LocalModel, server: uvicorn.Server) -> None:
    """Stop the server at its first idle moment after the engine was OOM-killed.

    Where the kernel kills only the engine and not the container, our exit is how the operator learns to add memory.
    """
    await model.ready.wait()
    assert model.engine is not None
    await model.engine.ran_out_of_memory.wait()
    while not model.engine.is_idle:  # noqa: ASYNC110
        await asyncio.sleep(_IDLE_POLL_SECONDS)
    server.should_exit = True


def _engine_ran_out_of_memory(model: ServedModel) -> bool:
    return isinstance(model, LocalModel) and model.engine is not None and model.engine.ran_out_of_memory.is_set()


async def _announce(model: ServedModel, options: ServeOptions) -> None:
    """Log the address at once, and what is served there once the model is ready."""
    host, port = options.listener.getsockname()[:2]
    address = internal.url(host, port)
    # Behind a gateway, the address to use is the gateway's.
    level = logging.DEBUG if options.behind_gateway else logging.INFO
    log.log(level, "Listening on %s, and loading %s", address, model.name)
    await model.ready.wait()
    gc.freeze()  # What start-up allocated lives for ever, so garbage collections need not scan it.
    info = model.info()
    backend = info.backend
    if info.device:
        backend += f" on {info.device}, {info.threads} threads, context of {info.context_length} tokens"
    log.log(level, "Serving %s at %s/v1 (%s, %d at once)", model.name, address, backend, info.concurrency)
    options.on_ready(model.names)
