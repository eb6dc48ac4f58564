"""`modelserver run`"""

import contextlib
import sys
from pathlib import Path

from modelserver_cli.progress import LoggedProgress, ProgressBar
from modelserver_core.manifest import MAX_MANIFEST_BYTES, parse_manifest
from modelserver_core.resource import ModelServer
from modelserver_core.status import Failure
from modelserver_serving.startup import Hosting, serve
from modelserver_serving.weights.cache import default_cache_folder
from modelserver_serving.weights.obtain import obtain


def read_manifest(file: Path) -> ModelServer:
    from_input = str(file) == "-"
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if from_input else file.open("rb") as stream:
            content = stream.read(MAX_MANIFEST_BYTES + 1)
    except OSError as error:
        raise Failure("InvalidSpec", f"Cannot read {file}: {error.strerror}.") from None
    return parse_manifest(content, "standard input" if from_input else str(file))


def run_locally(file: Path, host: str, port: int, api_keys: Path | None) -> None:
    resource = read_manifest(file)
    if resource.spec.auth and api_keys is None:
        raise Failure(
            "InvalidSpec",
            f"{file} sets spec.auth, and there is no cluster to hold the Secret: pass --api-keys FILE.",
        )
    progress = ProgressBar() if sys.stderr.isatty() else LoggedProgress()
    hosting = Hosting(host, port, api_keys, in_pod=False)
    try:
        serve(resource, hosting, lambda: obtain(resource.spec, default_cache_folder(), progress))
    finally:
        progress.close()
