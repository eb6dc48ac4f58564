"""One replica's server under `run`: in the process of `run` itself, or in a child behind the gateway.

Sidecars, shard workers and adapters are imported only if the spec has them. Any import here delays the engine's start.
"""

import contextlib
import gc
import importlib
import json
import os
import socket
import sys
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from modelserver_cli.local.adapters import AdapterFetcher
from modelserver_cli.local.announcer import local_url
from modelserver_cli.local.parent_pipe import exit_with_parent, read_line_from_parent
from modelserver_cli.local.run_options import RunOptions
from modelserver_cli.local.substitutes import ClusterSubstitutes
from modelserver_cli.terminal.progress import progress_for_terminal
from modelserver_core.protocol.adapters import AdapterList, WantedAdapter
from modelserver_core.spec.resource import ModelServer, Spec
from modelserver_serving.serve_options import ServeOptions
from modelserver_serving.startup import fork_engine, serve
from modelserver_serving.weights.cache import Weights, default_cache_folder
from modelserver_serving.weights.obtain import obtain, reopen


def serve_alone(resource: ModelServer, options: RunOptions, replaced: Future[None]) -> None:
    """Do what a model's pod does: fetch the weights, start any other containers, and serve."""
    spec = resource.spec
    serve_options = replace(
        _serve_options(spec, options.listener, options.substitutes),
        read_adapters=AdapterFetcher(adapter_list(spec)).read if spec.adapters else None,
        on_ready=options.announcer.ready,
        replaced=replaced,
    )
    with contextlib.closing(progress_for_terminal()) as progress:
        cache = default_cache_folder()
        serve(resource, serve_options, lambda: obtain(spec.for_weights, cache, progress, holds=True, preflight=True))


def run_replica(descriptor: int, substitutes: ClusterSubstitutes, is_standby: bool) -> None:
    """In a child: serve on the inherited socket `descriptor`, from weights that have been fetched and verified.

    The parent sends three lines: variables for the environment, the manifest, and the adapters. It sends the last again
    whenever they change. A standby imports the server while it waits for them.
    """
    if is_standby:
        _import_server_and_engine()
    lines = [read_line_from_parent() for _ in range(3)]
    if not all(lines):
        return
    os.environ.update(json.loads(lines[0]))
    resource = ModelServer.model_validate_json(lines[1])
    spec = resource.spec

    def find_weights() -> Weights:
        return reopen(spec.for_weights, default_cache_folder(), None, verify=False)

    engine = None
    if is_standby and sys.platform == "linux" and not (spec.remote or spec.sidecar or spec.sharding):
        engine = fork_engine(spec, find_weights(), _scratch_folder())
    adapters = AdapterFetcher(AdapterList.model_validate_json(lines[2]))
    exit_with_parent(on_line=lambda line: adapters.want(AdapterList.model_validate_json(line)))
    options = replace(
        _serve_options(spec, socket.socket(fileno=descriptor), substitutes),
        behind_gateway=True,
        read_adapters=adapters.read if spec.allows_adapters else None,
        started_engine=engine,
    )
    serve(resource, options, find_weights)


def _import_server_and_engine() -> None:
    for module in ("modelserver_serving.server", "modelserver_serving.engine.loop"):
        importlib.import_module(module)
    gc.freeze()  # A collection would write to these objects, and so undo their sharing with the forked engine.


def _scratch_folder() -> Path | None:
    """A laptop's /tmp is often in memory."""
    return None if "TMPDIR" in os.environ else Path("/var/tmp")


def adapter_list(spec: Spec) -> AdapterList:
    return AdapterList(adapters=[WantedAdapter.of(adapter) for adapter in spec.adapters])


def _serve_options(spec: Spec, listener: socket.socket, substitutes: ClusterSubstitutes) -> ServeOptions:
    server_url = local_url(listener)

    def start_sidecar_if_any(weights: Weights) -> None:
        if spec.sidecar and substitutes.engine:
            from modelserver_cli.local.sidecar import start_sidecar

            start_sidecar(substitutes.engine, spec.sidecar, weights.path, server_url)

    find_workers = None
    if spec.sharding:
        from modelserver_cli.local.shard_workers import start_workers

        find_workers = start_workers(spec.sharding.workers, spec.engine.kernels)

    return ServeOptions(
        listener,
        substitutes.api_keys,
        in_pod=False,
        secrets=substitutes.secrets,
        scratch_folder=_scratch_folder(),
        find_workers=find_workers,
        on_weights=start_sidecar_if_any,
    )
