import contextlib
import hashlib
import os
import subprocess
import sys
import threading

import pytest

from modelserver_serving.weights import download, http, retry
from tests.support.machine import ROOT, eventually
from tests.support.models import GGUF, failure

DOWNLOAD_AND_PRINT_PROGRESS = """
import pathlib, sys
from modelserver_serving.weights.obtain import obtain
from tests.support.models import spec_of
obtain(spec_of("hf://org/repo"), pathlib.Path(sys.argv[1]), lambda _, done, total: print(done, flush=True))
"""


def requested_ranges(hub):
    return [headers["Range"] for headers in hub.downloads()]


def test_file_arrives_in_ranges_over_parallel_connections(hub, get, small_ranges):
    hub.allowance = 0
    downloading = threading.Thread(target=get)
    downloading.start()
    eventually(lambda: len(hub.downloads()) == download.CONNECTIONS)
    hub.allowance = None
    downloading.join()
    assert get().path.read_bytes() == GGUF
    assert sum(hub.sent) == len(GGUF)


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_interrupted_download_fetches_only_the_rest(hub, get, monkeypatch, fault):
    monkeypatch.setattr(http, "STALL_SECONDS", 2)
    hub.faults = [fault, 503]
    assert get().path.read_bytes() == GGUF
    assert len(hub.downloads()) == 3
    assert sum(hub.sent) == len(GGUF)


def test_download_that_keeps_advancing_is_never_abandoned(hub, get, small_ranges):
    hub.faults = ["cut"] * 12
    assert get().path.read_bytes() == GGUF


def test_killed_download_frees_its_lock_and_is_resumed(hub, get, cache_folder):
    content = GGUF * 8
    hub.add("org/repo", {"a-Q8_0.gguf": content})
    hub.allowance = len(content) // 2
    command = [sys.executable, "-c", DOWNLOAD_AND_PRINT_PROGRESS, cache_folder]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as process:
        reports_while_paused = (done for done in map(int, process.stdout) if done >= hub.allowance)
        arrived_bytes = next(reports_while_paused)
        next(reports_while_paused)  # The journal is written between two reports.
        process.kill()
    assert not list(cache_folder.rglob("*.gguf"))

    hub.requests.clear()
    hub.allowance = None
    assert get().path.read_bytes() == content
    assert requested_ranges(hub) == [f"bytes={arrived_bytes}-{len(content) - 1}"]


def test_failed_download_leaves_its_file_alone_when_other_ranges_arrive_late(hub, get, cache_folder, small_ranges):
    hub.allowance = 0
    hub.faults = [None] * (download.CONNECTIONS - 1) + [404]
    earlier_threads = set(threading.enumerate())
    assert failure(get).reason == "ModelNotFound"

    # Files that are opened now get the number of the descriptor that the download has closed.
    with contextlib.ExitStack() as stack:
        others = [stack.enter_context((cache_folder / f"{number}.other").open("wb")) for number in range(20)]
        hub.allowance = None
        eventually(lambda: set(threading.enumerate()) <= earlier_threads)
        assert not any(os.fstat(file.fileno()).st_size for file in others)
    [partial] = cache_folder.rglob("*.partial")
    assert partial.stat().st_size == 0


def test_damaged_partial_file_is_downloaded_again(hub, get, cache_folder):
    hub.faults = ["cut", 404]
    failure(get)
    [partial] = cache_folder.rglob("*.partial")
    partial.write_bytes(bytes(partial.stat().st_size))
    assert get().path.read_bytes() == GGUF


@pytest.mark.parametrize("missing_feature", ["supports_ranges", "sends_etags"])
def test_download_that_cannot_be_resumed_starts_over_in_one_stream(hub, get, small_ranges, missing_feature):
    setattr(hub, missing_feature, False)
    hub.faults = [None, "cut"]  # The first request only probes the file.
    assert get(hub.file_url).path.read_bytes() == GGUF
    assert requested_ranges(hub) == ["bytes=0-0", None, None]


def test_mirror_that_ignores_ranges_still_gives_the_right_file(hub, get, small_ranges):
    hub.supports_ranges = False
    assert get().path.read_bytes() == GGUF


def test_corrupt_file_is_never_kept(hub, get, cache_folder):
    hub.faults = ["corrupt"]
    assert failure(get).reason == "DigestMismatch"
    assert not list(cache_folder.rglob("*.gguf*"))
    assert get().path.read_bytes() == GGUF


def test_download_is_checked_against_the_digest_in_the_spec(hub, get):
    digest = hashlib.sha256(GGUF).hexdigest()
    assert get(hub.file_url, download={"sha256": digest.upper()}).path.read_bytes() == GGUF
    assert failure(get, hub.file_url, download={"sha256": "0" * 64}).reason == "DigestMismatch"


def test_file_that_changes_during_its_download_is_never_pieced_together(hub, get, monkeypatch):
    def change_the_file(*_):
        os.utime(hub.root / "org/repo/a-Q8_0.gguf", (1, 1))

    # The warning is logged just before the retry.
    monkeypatch.setattr(retry.log, "warning", change_the_file)
    hub.faults = [None, "cut"]
    assert failure(get, hub.file_url).reason == "SourceChanged"
