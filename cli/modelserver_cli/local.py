"""`modelserver run`"""

import contextlib
import os
import socket
import sys
import threading
from pathlib import Path

from modelserver_cli.listening import listen
from modelserver_cli.progress import LoggedProgress, ProgressBar
from modelserver_core.manifest import MAX_MANIFEST_BYTES, parse_manifest, parse_manifests
from modelserver_core.resource import ModelServer
from modelserver_core.status import Failure
from modelserver_serving.startup import Hosting, serve
from modelserver_serving.weights.cache import default_cache_folder
from modelserver_serving.weights.obtain import obtain


def _read(file: Path) -> tuple[bytes, str]:
    from_input = str(file) == "-"
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if from_input else file.open("rb") as stream:
            return stream.read(MAX_MANIFEST_BYTES + 1), "standard input" if from_input else str(file)
    except OSError as error:
        raise Failure("InvalidSpec", f"Cannot read {file}: {error.strerror}.") from None


def read_manifest(file: Path) -> ModelServer:
    return parse_manifest(*_read(file))


def run_locally(files: list[Path], host: str, port: int, api_keys: Path | None) -> None:
    resources: dict[tuple[str, str], ModelServer] = {}
    for file in files:
        for resource in parse_manifests(*_read(file)):
            name = resource.metadata.name
            if resources.setdefault((resource.metadata.namespace or "default", name), resource) is not resource:
                raise Failure("InvalidSpec", f"{file}: there is already a ModelServer named {name}.")
            if resource.spec.auth and api_keys is None:
                message = f"{file} sets spec.auth, and there is no cluster to hold the Secret: pass --api-keys FILE."
                raise Failure("InvalidSpec", message)
    listener, (first, *others) = listen(host, port), resources.values()
    if others or (first.spec.autoscaling.min_replicas if first.spec.autoscaling else first.spec.replicas) > 1:
        from modelserver_cli.fleet import run_fleet

        run_fleet([first, *others], listener, api_keys)
    else:
        _serve(
            first, Hosting(listener, api_keys, in_pod=False), ProgressBar() if sys.stderr.isatty() else LoggedProgress()
        )


def run_replica(descriptor: int, api_keys: Path | None) -> None:
    """Lives until its standard input is closed, which the end of `run` does however it comes."""
    resource = ModelServer.model_validate_json(sys.stdin.buffer.readline())

    def end_with_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    threading.Thread(target=end_with_input, daemon=True).start()
    hosting = Hosting(socket.socket(fileno=descriptor), api_keys, in_pod=False, behind_gateway=True)
    _serve(resource, hosting, LoggedProgress())


def _serve(resource: ModelServer, hosting: Hosting, progress: ProgressBar | LoggedProgress) -> None:
    with contextlib.closing(progress):
        serve(resource, hosting, lambda: obtain(resource.spec, default_cache_folder(), progress))
