"""One replica's server under `run`: in the process of `run` itself, or in a child behind the gateway.

Sidecars and shard workers are imported only if the spec has them. They load asyncio, and any import here delays the
start of the engine.
"""

import contextlib
import os
import socket
import sys
from pathlib import Path

from modelserver_cli.local.parent_pipe import exit_with_parent
from modelserver_cli.local.substitutes import ClusterSubstitutes
from modelserver_cli.terminal.progress import LoggedProgress, ProgressBar
from modelserver_core.protocol import internal
from modelserver_core.spec.resource import ModelServer
from modelserver_serving.serve_options import ServeOptions
from modelserver_serving.startup import serve
from modelserver_serving.weights.cache import Weights, default_cache_folder
from modelserver_serving.weights.obtain import obtain


def run_replica(descriptor: int, substitutes: ClusterSubstitutes) -> None:
    """In a child: serve one replica on the inherited socket `descriptor`. Its manifest comes on standard input."""
    resource = ModelServer.model_validate_json(sys.stdin.buffer.readline())
    exit_with_parent()
    serve_in_this_process(resource, socket.socket(fileno=descriptor), substitutes, behind_gateway=True)


def serve_in_this_process(
    resource: ModelServer, listener: socket.socket, substitutes: ClusterSubstitutes, behind_gateway: bool
) -> None:
    """Do what a model's pod does: fetch the weights, start any other containers, and serve."""
    spec = resource.spec
    host, port = listener.getsockname()[:2]

    def start_sidecar_if_any(weights: Weights) -> None:
        if spec.sidecar and substitutes.engine:
            from modelserver_cli.local.sidecar import start_sidecar

            server_url = internal.url(host.replace("0.0.0.0", "127.0.0.1"), port)
            start_sidecar(substitutes.engine, spec.sidecar, weights.path, server_url)

    find_workers = None
    if spec.sharding:
        from modelserver_cli.local.shard_workers import start_workers

        find_workers = start_workers(spec.sharding.workers, spec.engine.kernels)

    read_adapters = None
    if spec.adapters:
        from modelserver_cli.local.adapters import start_fetching

        read_adapters = start_fetching(spec.adapters)
    options = ServeOptions(
        listener,
        substitutes.api_keys,
        in_pod=False,
        behind_gateway=behind_gateway,
        secrets=substitutes.secrets,
        # A laptop's /tmp is often in memory.
        scratch_folder=Path("/var/tmp") if "TMPDIR" not in os.environ else None,
        find_workers=find_workers,
        read_adapters=read_adapters,
        on_weights=start_sidecar_if_any,
    )
    # Replicas share the terminal, so their progress bars would overwrite each other.
    progress = ProgressBar() if sys.stderr.isatty() and not behind_gateway else LoggedProgress()
    with contextlib.closing(progress):
        cache = default_cache_folder()
        serve(resource, options, lambda: obtain(spec.for_weights, cache, progress, holds=True, preflight=True))
