"""The main functions of a model's containers. They have no API token, so they report through termination messages."""

import contextlib
import os
import re
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from modelserver_cli.entrypoints.pod_adapters import read_adapters
from modelserver_cli.local.sockets import listen
from modelserver_cli.manifests import read_manifest
from modelserver_cli.terminal.progress import LoggedProgress
from modelserver_core import names
from modelserver_core.process.logs import configure_logging
from modelserver_core.protocol.siblings import Siblings
from modelserver_core.sizing.resolution import Resolution
from modelserver_core.spec.resource import ModelServer
from modelserver_core.spec.status import ModelServerError, Problem, Resolved
from modelserver_serving.serve_options import ServeOptions
from modelserver_serving.startup import serve
from modelserver_serving.weights.obtain import obtain, offer_to_siblings, reopen

_MANIFEST = Path(names.MANIFEST_FILE)
_CACHE = Path(names.CACHE_FOLDER)
_TERMINATION_LOG = Path("/dev/termination-log")
# /tmp survives a container's restart but not the pod's deletion, so this file marks a restart.
_STARTED_MARKER = Path("/tmp/modelserver-has-started")
_SPLIT_GGUF_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<parts>\d{5})\.gguf")


def resolve_model() -> None:
    """Pin the model's revision and read its headers. The result is the termination message."""
    with _running_as_container():
        from modelserver_serving.weights.resolve import resolve

        spec = read_manifest(_MANIFEST).spec
        configure_logging(spec.log_level, json_by_default=True)
        _write_termination_message(resolve(spec, for_sidecar=names.FOR_SIDECAR_VARIABLE in os.environ))


def fetch_weights() -> None:
    """Put the pinned revision of the weights into the cache."""
    with _running_as_container():
        resource = _read_resource()
        configure_logging(resource.spec.log_level, json_by_default=True)
        os.umask(0)  # Pods that share a cache may run as different users.
        progress = LoggedProgress(for_operator=True)
        siblings = None
        if token := os.environ.get(names.SIBLING_TOKEN_VARIABLE):
            service = f"{names.child_name(resource.metadata.name)}.{resource.metadata.namespace}.svc"
            siblings = Siblings(f"http://{service}", token)
        pin = pinned_version(resource)
        weights = obtain(resource.spec.for_weights, _CACHE, progress, pin, prunes=True, siblings=siblings)
        if resource.spec.sidecar:
            _link_weights_for_sidecar(weights.path)


def serve_model() -> None:
    """Serve the weights that `fetch_weights` has cached."""
    with _running_as_container():
        resource = _read_resource()
        spec = resource.spec
        # The init container verifies the weights, but does not run again when this container restarts.
        must_verify = _STARTED_MARKER.exists()
        _STARTED_MARKER.touch()
        listener = listen("", names.PORT)
        find_workers = None
        if spec.sharding:
            from modelserver_serving.engine import shard_group

            worker_service = names.group_name(resource.metadata.name, os.environ[names.POD_UID_VARIABLE])
            find_workers = shard_group.by_name(worker_service)
        shared_weights = None
        if token := os.environ.pop(names.SIBLING_TOKEN_VARIABLE, None):  # The engine has no use for it.
            shared_weights = offer_to_siblings(spec.for_weights, _CACHE, pinned_version(resource), token)
        options = ServeOptions(
            listener,
            Path(names.KEYS_FOLDER) if spec.auth else None,
            in_pod=True,
            secrets=Path(names.SECRETS_FOLDER),
            find_workers=find_workers,
            read_adapters=read_adapters if Path(names.ADAPTER_SYNC_FOLDER).exists() else None,
            shared_weights=shared_weights,
            on_failure=_write_termination_message,
        )
        serve(resource, options, lambda: reopen(spec.for_weights, _CACHE, pinned_version(resource), must_verify))


def serve_layers() -> None:
    """Serve a worker's layers of a sharded model to its head."""
    with _running_as_container():
        from modelserver_serving.runners.machine import measure
        from modelserver_serving.sharding.rpc_proxy import RpcProxy

        spec = read_manifest(_MANIFEST).spec
        configure_logging(spec.log_level, json_by_default=True)
        proxy = RpcProxy(os.environ[names.HEAD_VARIABLE], measure(spec), names.CACHE_FOLDER, spec.engine.kernels)
        proxy.run(listen("", names.WORKER_PORT))


@contextlib.contextmanager
def _running_as_container() -> Iterator[None]:
    """Exit on SIGTERM, and write a ModelServerError to the termination message."""
    # PID 1 has no default action for a signal, so without a handler it would run on through the grace period.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        yield
    except ModelServerError as error:
        _write_termination_message(error.problem)
        raise


def _write_termination_message(report: Problem | Resolution) -> None:
    _TERMINATION_LOG.write_text(report.model_dump_json(exclude_none=True), encoding="utf-8")


def _read_resource() -> ModelServer:
    """Read the pod's manifest. An image encoder is loaded only if the pod has been sized for one."""
    resource = read_manifest(_MANIFEST)
    spec = resource.spec
    if spec.remote or spec.sidecar or not resource.status:
        return resource
    if Resolved.model_validate(resource.status["resolved"]).reads_images:
        return resource
    return resource.model_copy(update={"spec": spec.without_images()})


def pinned_version(resource: ModelServer) -> str | None:
    """Return the commit or digest that the operator has put into the pod's manifest."""
    if not resource.status:
        return None
    return Resolved.model_validate(resource.status["resolved"]).pin


def _link_weights_for_sidecar(weights_path: Path) -> None:
    """Link the weights to a fixed path, since a sidecar's arguments are set before the path in the cache is known."""
    files = _all_parts(weights_path)
    for link_name, file in zip(names.link_names(weights_path.is_file(), len(files)), files, strict=True):
        link = Path(names.LINKS_FOLDER, link_name)
        link.unlink(missing_ok=True)
        link.symlink_to(file)


def _all_parts(weights_path: Path) -> list[Path]:
    """Return every part of a split GGUF file, given one part. Any other path is its own only part."""
    split = _SPLIT_GGUF_NAME.fullmatch(weights_path.name)
    if split is None:
        return [weights_path]
    part_numbers = range(1, max(1, int(split["parts"])) + 1)
    return [weights_path.with_name(f"{split['stem']}-{number:05}-of-{split['parts']}.gguf") for number in part_numbers]
