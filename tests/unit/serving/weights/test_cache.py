import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelserver_serving.weights.obtain import reopen
from tests.support.hub import COMMIT
from tests.support.models import GGUF, failure, spec_of


def test_cache_hit_makes_no_request(hub, get):
    first = get()
    hub.requests.clear()
    assert get() == first
    assert hub.requests == []


def test_cache_of_format_v1_opens(hub, cache_folder, get):
    """The layout is written out in full, since every later release must open it."""
    folder = f"hub/org/repo/{COMMIT}-0123abcd"
    gguf = f"{folder}/a.gguf"
    record = {
        "backend": "llama-cpp",
        "path": gguf,
        "source": None,
        "folders": [folder],
        "files": {gguf: {"size": 4, "sha256": hashlib.sha256(b"GGUF").hexdigest()}},
    }
    root = cache_folder / "v1"
    for name, content in {gguf: "GGUF", "records/7789ca6c5053d33b010e1ea25463ec80.json": json.dumps(record)}.items():
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text(content)

    assert get("hf://org/repo", COMMIT, quantization="q8_0").path == root / gguf


@pytest.mark.parametrize("damaged", [GGUF[:100], GGUF[:-1] + b"!"], ids=["truncated", "altered"])
@pytest.mark.parametrize("source", ["hub", "url"])
def test_damaged_file_is_rejected_by_a_server_and_downloaded_again(hub, get, cache_folder, damaged, source):
    model = "hf://org/repo" if source == "hub" else hub.file_url
    get(model).path.write_bytes(damaged)
    assert failure(reopen, spec_of(model), cache_folder, pin=None, verify=True).reason == "WeightsDamaged"
    assert get(model).path.read_bytes() == GGUF


def test_concurrent_starts_download_once(hub, get):
    with ThreadPoolExecutor() as pool:
        results = set(pool.map(get, ["hf://org/repo", "org/repo:q8_0"] * 2))
    assert len(results) == 1
    assert len(hub.downloads()) == 1


def test_pruning_keeps_only_recent_and_served_models(hub, get, cache_folder):
    for name in ("old", "served", "recent", "unfinished"):
        hub.add(f"org/{name}", {"a.gguf": GGUF})
    hub.faults = ["cut", 404]
    failure(get, "org/unfinished")
    for name in ("old", "served", "recent"):
        get(f"org/{name}")
    reopen(spec_of("org/served"), cache_folder, pin=None, verify=False)
    for path in cache_folder.rglob("*"):
        os.utime(path, (1, 1))
    get("org/recent")

    get("hf://org/repo", prunes=True)

    kept = {path.parent.name for path in cache_folder.rglob(f"{COMMIT}-*")}
    assert kept == {"served", "recent", "repo"}


def test_text_only_model_leaves_the_image_encoder_to_another_of_the_same_folder(get, cache_folder, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for name in ("a-Q8_0.gguf", "mmproj-f16.gguf"):
        (folder / name).write_bytes(GGUF)
    get(str(folder))
    get(str(folder), images={"enabled": False})

    assert reopen(spec_of(str(folder)), cache_folder, None, False).projector == folder / "mmproj-f16.gguf"
    assert reopen(spec_of(str(folder), images={"enabled": False}), cache_folder, None, False).projector is None


def test_server_rejects_weights_that_were_fetched_again_without_their_image_encoder(hub, get, cache_folder):
    hub.add("org/vision", {"a-Q8_0.gguf": GGUF, "mmproj-f16.gguf": GGUF})
    get("org/vision").path.unlink()
    get("org/vision", images={"enabled": False})

    assert failure(reopen, spec_of("org/vision"), cache_folder, pin=None, verify=False).reason == "WeightsDamaged"
    assert get("org/vision").projector.name == "mmproj-f16.gguf"
