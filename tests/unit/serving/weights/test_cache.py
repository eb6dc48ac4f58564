import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelserver_serving.weights.obtain import reopen
from tests.support.hub import COMMIT
from tests.support.machine import unavailable
from tests.support.manifests import manifest
from tests.support.models import GGUF, failure, spec_of


def test_warm_start_asks_nothing(hub, get):
    first = get()
    hub.requests.clear()
    assert (get(), hub.requests) == (first, [])


def test_cache_of_format_v1_opens(hub, tmp_path, get):
    """Written out in full, since every later release must open what this one stores."""
    root, folder = tmp_path / "cache/v1", f"hub/org/repo/{COMMIT}-0123abcd"
    files = {f"{folder}/a.gguf": {"size": 4, "sha256": hashlib.sha256(b"GGUF").hexdigest()}}
    record = {"backend": "llama-cpp", "path": f"{folder}/a.gguf", "source": None, "folders": [folder], "files": files}
    for name, content in (
        (record["path"], "GGUF"),
        ("records/7789ca6c5053d33b010e1ea25463ec80.json", json.dumps(record)),
    ):
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text(content)
    assert get("hf://org/repo", COMMIT, quantization="q8_0").path == root / record["path"]


@pytest.mark.parametrize("damaged", [GGUF[:100], GGUF[:-1] + b"!"], ids=["cut", "flipped"])
@pytest.mark.parametrize("source", ["hub", "address"])
def test_file_found_damaged_is_refused_by_a_server_and_fetched_again(hub, get, tmp_path, damaged, source):
    model = "hf://org/repo" if source == "hub" else hub.file_url
    get(model).path.write_bytes(damaged)
    assert failure(reopen, spec_of(model), tmp_path / "cache", None, True).reason == "WeightsDamaged"
    assert get(model).path.read_bytes() == GGUF


def test_starts_at_once_download_once(hub, get):
    with ThreadPoolExecutor() as pool:
        assert len(set(pool.map(get, ["hf://org/repo", "org/repo:q8_0"] * 2))) == 1
    assert len(hub.downloads()) == 1


def test_only_what_is_neither_recent_nor_served_is_pruned(hub, get, tmp_path):
    for name in ("old", "served", "recent", "broken"):
        hub.add(f"org/{name}", {"a.gguf": GGUF})
    hub.faults = ["cut", 404]
    failure(get, "org/broken")
    get("org/old"), get("org/served"), get("org/recent")
    reopen(spec_of("org/served"), tmp_path / "cache", None, False)
    for path in (tmp_path / "cache").rglob("*"):
        os.utime(path, (1, 1))
    get("org/recent")
    get(prunes=True)
    assert {path.parent.name for path in (tmp_path / "cache").rglob(f"{COMMIT}-*")} == {"served", "recent", "repo"}


def run_on_volume(tmp_path, options, model):
    """`modelserver run`, with its cache on a real file system of the test's own."""
    if sys.platform != "linux" or subprocess.run(["unshare", "-rm", "true"]).returncode:
        unavailable("This machine cannot mount a volume for a test.")
    (tmp_path / "volume").mkdir()
    script = f'mount -t tmpfs -o {options} tmpfs volume; exec "$0" -m modelserver_cli run - --port 0'
    settings = {"cwd": tmp_path, "env": os.environ | {"MODELSERVER_CACHE": "volume"}, "capture_output": True}
    command = ["unshare", "-rm", "sh", "-ec", script, sys.executable]
    return subprocess.run(command, input=json.dumps(manifest(model=model)), text=True, **settings).stderr


def test_full_disk_is_found_before_the_download(hub, tmp_path):
    assert "need 1Mi more space" in run_on_volume(tmp_path, "size=512k", "org/repo")
    assert not hub.downloads()


def test_disk_that_fills_up_is_explained(hub, tmp_path):
    assert "No space is left" in run_on_volume(tmp_path, "nr_inodes=5", "org/repo")


def test_read_only_volume_is_explained(hub, tmp_path):
    assert "make the volume writable" in run_on_volume(tmp_path, "ro", "org/repo")
