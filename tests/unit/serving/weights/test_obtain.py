import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelserver_core.status import Failure
from modelserver_serving.weights import download
from modelserver_serving.weights.obtain import obtain
from tests.support.hub import COMMIT, Hub
from tests.support.models import no_progress, spec_of

GGUF = b"GGUF" + bytes(range(256)) * 4000


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "RETRY_DELAYS", (0, 0))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    with Hub(tmp_path / "hub") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.add("org/repo", {"a-Q8_0.gguf": GGUF})
        hub.file_url = f"{hub.url}/org/repo/resolve/main/a-Q8_0.gguf"
        yield hub


@pytest.fixture
def get(tmp_path):
    return lambda model="hf://org/repo", **fields: obtain(spec_of(model, **fields), tmp_path / "cache", no_progress)


def failure(get, *arguments, **fields):
    with pytest.raises(Failure) as caught:
        get(*arguments, **fields)
    return caught.value.problem


def downloads(hub):
    return [headers for path, headers in hub.requests if "/resolve/" in path]


def test_hub_file_arrives_at_a_pinned_commit(hub, get):
    weights = get()
    assert (weights.backend, weights.commit, weights.path.read_bytes()) == ("llama-cpp", COMMIT, GGUF)
    assert f"/resolve/{COMMIT}/" in hub.requests[-1][0]


def test_address_is_downloaded_and_checked(hub, get):
    assert get(hub.file_url, download={"sha256": hashlib.sha256(GGUF).hexdigest().upper()}).path.read_bytes() == GGUF
    assert failure(get, hub.file_url, download={"sha256": "0" * 64}).reason == "DigestMismatch"


def test_only_what_the_backend_needs_is_fetched(hub, get):
    needed = {"config.json": b"{}", "model.safetensors": b"weights", "tokenizer.json": b"{}"}
    hub.add("org/full", needed | dict.fromkeys(["pytorch_model.bin", "model.py", "onnx/model.onnx", "README.md"], b"x"))
    weights = get("org/full")
    assert (weights.backend, set(os.listdir(weights.path))) == ("transformers", set(needed))


def test_warm_start_asks_nothing(hub, get):
    first = get()
    hub.requests.clear()
    assert (get(), hub.requests) == (first, [])


def test_cache_of_format_v1_opens(hub, tmp_path, get):
    """Written out in full, since every later release must open what this one stores."""
    root, path = tmp_path / "cache/v1", f"hub/org/repo/{COMMIT}/a.gguf"
    record = {"backend": "llama-cpp", "path": path, "source": None, "commit": COMMIT, "sizes": {path: 4}}
    for name, content in ((path, "GGUF"), ("records/7810180fdb2f3164bbae3d3e9175b7ef.json", json.dumps(record))):
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text(content)
    assert get("hf://org/repo", quantization="q8_0").path == root / path


def test_truncated_file_in_the_cache_is_fetched_again(hub, get):
    get().path.write_bytes(GGUF[:100])
    assert get().path.read_bytes() == GGUF


def test_cut_download_fetches_only_the_rest(hub, get):
    hub.faults = ["cut", 503]
    assert get().path.read_bytes() == GGUF
    assert [headers["Range"] for headers in downloads(hub)] == [None, *[f"bytes={len(GGUF) // 2}-"] * 2]


def test_corrupt_file_is_never_kept(hub, get, tmp_path):
    hub.faults = ["corrupt"]
    assert failure(get).reason == "DigestMismatch"
    assert not list((tmp_path / "cache").rglob("*.gguf*"))
    assert get().path.read_bytes() == GGUF


def test_two_starts_at_once_download_once(hub, get):
    with ThreadPoolExecutor() as pool:
        assert len(set(pool.map(get, ["hf://org/repo"] * 4))) == 1
    assert len(downloads(hub)) == 1


def test_token_opens_a_gated_repository_and_stays_with_the_hub(hub, get, monkeypatch):
    hub.token = "hf_secret"
    assert failure(get).reason == "AccessDenied"
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    with Hub(hub.root) as storage:
        hub.faults = [hub.file_url.replace(hub.url, storage.url)]
        assert get().path.read_bytes() == GGUF
    assert [headers["Authorization"] for headers in downloads(storage)] == [None]


@pytest.mark.parametrize(
    ("model", "reason"),
    [("org/absent", "ModelNotFound"), ("hf://org/repo@v9", "ModelNotFound"), ("hf://org/repo/b.gguf", "ModelNotFound")],
)
def test_missing_model_is_named(hub, get, model, reason):
    problem = failure(get, model)
    assert problem.reason == reason
    assert "org/" in problem.message


@pytest.mark.parametrize(
    ("faults", "reason"), [([404], "ModelNotFound"), ([403], "AccessDenied"), ([500] * 9, "Unreachable")]
)
def test_failure_never_shows_the_credentials_in_an_address(hub, get, caplog, faults, reason):
    hub.faults = faults
    problem = failure(get, hub.file_url.replace("//", "//me:hunter2@") + "?sig=hunter2")
    assert problem.reason == reason
    assert "hunter2" not in problem.message + caplog.text


def test_web_page_in_place_of_a_model_is_refused(hub, get):
    hub.add("org/repo", {"page": b"<html>"})
    assert failure(get, hub.file_url.replace("a-Q8_0.gguf", "page")).reason == "NotAModel"


def test_file_name_cannot_leave_the_cache(hub, get):
    hub.extra_entries = [{"type": "file", "path": "../../../../evil.gguf", "size": 1, "oid": "0"}]
    assert failure(get).reason == "NotAModel"


def test_unwritable_cache_is_explained(hub, get, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert failure(get).reason == "StorageFailed"
