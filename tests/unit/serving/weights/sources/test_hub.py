import pytest

from modelserver_serving.weights import http
from modelserver_serving.weights.resolve import resolve
from modelserver_serving.weights.retry import with_retries
from tests.support.hub import COMMIT, Hub
from tests.support.models import GGUF, failure, spec_of
from tests.support.repositories import NEEDED_FILES, REPOSITORY, SPLIT_GGUF, files_in


def test_only_what_the_backend_needs_is_downloaded(hub, get):
    hub.add("org/full", REPOSITORY)
    weights = get("org/full")
    assert weights.backend == "transformers"
    assert files_in(weights.path) == NEEDED_FILES


def test_all_parts_of_a_split_gguf_arrive(hub, get):
    hub.add("org/split", SPLIT_GGUF)
    path = get("org/split").path
    assert path.name == "big-00001-of-00002.gguf"
    assert files_in(path.parent) == SPLIT_GGUF


def test_model_that_exists_both_whole_and_split_can_be_had_either_way(hub, get):
    hub.add("org/both", SPLIT_GGUF | {"big.gguf": GGUF, "big-imatrix.gguf": b"no model"})
    assert list(files_in(get("org/both").path.parent)) == ["big.gguf"]
    assert files_in(get("hf://org/both/big-00001-of-00002.gguf").path.parent) == SPLIT_GGUF


def test_missing_part_is_reported(hub, get):
    hub.add("org/split", {"big-00001-of-00002.gguf": GGUF})
    assert "1 of the 2 parts" in failure(get, "org/split").message


def test_digest_that_the_listing_contradicts_costs_no_download_and_no_cached_file(hub, get):
    path = get().path
    assert failure(get, download={"sha256": "0" * 64}).reason == "DigestMismatch"
    assert path.exists()
    assert len(hub.downloads()) == 1


def test_pin_gives_the_same_bytes_after_a_new_commit(hub, get):
    pin = resolve(spec_of("org/repo")).resolved.pin
    assert pin == COMMIT
    hub.add("org/later", {"a-Q8_0.gguf": GGUF + b"more"})
    hub.moved["org/repo"] = ("1" * 40, "org/later")
    assert get(pin=pin).path.read_bytes() == GGUF
    assert get().path.read_bytes() == GGUF + b"more"


@pytest.mark.parametrize("model", ["org/absent", "hf://org/repo@v9", "hf://org/repo/b.gguf"])
def test_missing_model_is_named(hub, get, model):
    problem = failure(get, model)
    assert problem.reason == "ModelNotFound"
    assert "org/" in problem.message


@pytest.mark.parametrize("entry", [{"path": "../../../../q4_0.gguf"}, {"path": "/tmp/q4_0.gguf"}, {"path": 7}, {}])
def test_listing_cannot_lead_outside_the_cache(hub, get, entry):
    hub.extra_entries = [{"type": "file", "size": 1, "oid": "0", **entry}]
    assert failure(get, "org/repo:q4_0").reason == "NotAModel"


def test_wrong_token_is_explained_and_not_quoted(hub, get, monkeypatch):
    hub.tokens["org/repo"] = "Bearer hf_secret"
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    problem = failure(get)
    assert problem.reason == "AccessDenied"
    assert "HF_TOKEN" in problem.message
    assert "hf_wrong" not in problem.message


def test_token_opens_a_gated_repository_and_does_not_follow_a_redirect(hub, get, monkeypatch):
    hub.tokens["org/repo"] = "Bearer hf_secret"
    monkeypatch.setenv("HF_TOKEN", "hf_secret\n")
    with Hub(hub.root) as storage:
        hub.faults = [hub.file_url.replace(hub.url, storage.url)]
        assert get().path.read_bytes() == GGUF
    assert [headers["Authorization"] for headers in storage.downloads()] == [None]


def test_rate_limit_is_waited_out_for_as_long_as_the_hub_says(hub):
    hub.faults = ["rate limit"]
    address, waits = http.Address(hub.file_url), []

    def attempt():
        with http.open_stream(address) as stream:
            return stream.read()

    assert with_retries(address, attempt, sleep=waits.append) == GGUF
    assert waits == [56]


def test_rate_limit_that_lasts_asks_for_a_token_and_not_for_a_proxy(hub, get, monkeypatch):
    monkeypatch.setattr(http, "_MAX_RETRY_AFTER_SECONDS", 0)
    hub.faults = ["rate limit"] * 9
    problem = failure(get)
    assert (problem.reason, "HF_TOKEN" in problem.message, "proxy" in problem.message) == ("RateLimited", True, False)


def test_header_of_a_huge_file_is_asked_for_as_a_range(hub, monkeypatch):
    monkeypatch.setattr("modelserver_serving.weights.sources.remote_files.MAX_HEADER_BYTES", 1000)
    resolve(spec_of("hf://org/repo"))
    assert {headers["Range"] for headers in hub.downloads()} == {"bytes=0-999"}
