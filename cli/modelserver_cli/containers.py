"""The two containers of a model's pod. They have no API token, and report through termination messages."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from modelserver_cli.local import read_manifest
from modelserver_cli.progress import LoggedProgress
from modelserver_core.names import CACHE_FOLDER, KEYS_FOLDER, MANIFEST_FILE, PORT
from modelserver_core.status import Failure, Problem, Resolved
from modelserver_serving import logs
from modelserver_serving.startup import Hosting, serve
from modelserver_serving.weights.obtain import obtain


def _report(report: Problem | Resolved) -> None:
    Path("/dev/termination-log").write_text(report.model_dump_json(exclude_none=True), encoding="utf-8")


@contextlib.contextmanager
def _as_container() -> Iterator[None]:
    # Process 1 gets no default action for a signal, so without this it would sit out the grace period.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        yield
    except Failure as failure:
        _report(failure.problem)
        raise


def fetch_weights() -> None:
    with _as_container():
        spec = read_manifest(Path(MANIFEST_FILE)).spec
        logs.configure(spec.log_level, as_json=True)
        weights = obtain(spec, Path(CACHE_FOLDER), LoggedProgress())
        _report(Resolved(backend=weights.backend, commit=weights.commit))


def serve_model() -> None:
    with _as_container():
        resource = read_manifest(Path(MANIFEST_FILE))
        keys = Path(KEYS_FOLDER) if resource.spec.auth else None
        hosting = Hosting("", PORT, keys, in_pod=True, on_failure=_report)
        serve(resource, hosting, lambda: obtain(resource.spec, Path(CACHE_FOLDER), LoggedProgress()))
