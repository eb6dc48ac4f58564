"""A new pod takes its weights from a sibling, here the real routes over a cache of their own."""

import contextlib
import hashlib
import socket
import threading
from types import SimpleNamespace

import httpx2
import pytest
import uvicorn

from modelserver_core.process.logs import RecentLogs
from modelserver_core.process.tracing import Tracing
from modelserver_core.protocol.siblings import FILE_PATH, LISTING_PATH, TOKEN_HEADER, Siblings
from modelserver_core.spec.resource import ModelServer
from modelserver_serving.api.app import create_app
from modelserver_serving.backends.local import LocalModel
from modelserver_serving.weights.cache import Cache
from modelserver_serving.weights.obtain import obtain, offer_to_siblings
from tests.support.hub import COMMIT
from tests.support.manifests import manifest
from tests.support.models import GGUF, no_progress, spec_of
from tests.support.repositories import NEEDED_FILES, REPOSITORY, files_in

TOKEN = "only-ours"
MODEL = "hf://org/repo"


@contextlib.contextmanager
def serving(shared):
    """Yields the URL of a replica that offers these weights, and admits no API key."""
    model = LocalModel(ModelServer.model_validate(manifest()), None, None)
    no_keys = SimpleNamespace(find=lambda key: None)
    app = create_app(model, RecentLogs(), no_keys, False, None, Tracing("test"), shared_weights=shared)
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def offer(hub, tmp_path):
    """Fills the first pod's cache from the Hub, and returns what that pod offers."""

    def fill(model=MODEL, **fields):
        obtain(spec_of(model, **fields), tmp_path / "first", no_progress, COMMIT)
        hub.requests.clear()
        return offer_to_siblings(spec_of(model, **fields), tmp_path / "first", COMMIT, TOKEN)

    return fill


def take(url, folder, model=MODEL, token=TOKEN, **fields):
    return obtain(spec_of(model, **fields), folder, no_progress, COMMIT, siblings=Siblings(url, token))


def test_weights_pass_from_pod_to_pod_with_no_source_and_no_proxy(hub, offer, tmp_path, small_ranges, monkeypatch):
    hub.add("org/st", REPOSITORY)
    shared = offer("hf://org/st")
    monkeypatch.setenv("HTTP_PROXY", hub.url)
    for pod in ("second", "third"):
        with serving(shared) as url:
            weights = take(url, tmp_path / pod, "hf://org/st")
        assert (weights.backend, files_in(weights.path), hub.requests) == ("transformers", NEEDED_FILES, [])
        passed_on = offer_to_siblings(spec_of("hf://org/st"), tmp_path / pod, COMMIT, TOKEN)
        assert passed_on.listing == shared.listing
        shared = passed_on
    assert [entry.model for entry in Cache(tmp_path / "third").entries()] == ["hf://org/st@main"]


def test_large_file_comes_in_ranges(hub, offer, cache_folder, small_ranges):
    with serving(offer()) as url:
        assert (take(url, cache_folder).path.read_bytes(), hub.requests) == (GGUF, [])


def test_only_the_models_own_pods_get_a_listing_or_a_file(offer):
    shared = offer()
    [digest] = shared.paths_by_digest
    with serving(shared) as url:
        for path in (f"{LISTING_PATH}?key={shared.key}", f"{FILE_PATH}?sha256={digest}"):
            headers = [{}, {TOKEN_HEADER: ""}, {TOKEN_HEADER: "anothers"}, {TOKEN_HEADER: TOKEN}]
            assert [httpx2.get(url + path, headers=item).status_code for item in headers] == [404, 404, 404, 200]


@pytest.mark.parametrize("fault", ["damaged", "other weights", "other token", "escaping name", "gone", "lying"])
def test_source_is_used_when_the_sibling_will_not_do(hub, offer, cache_folder, tmp_path, fault):
    fields = {"download": {"sha256": hashlib.sha256(GGUF).hexdigest()}} if fault == "lying" else {}
    shared = offer(backend="llama-cpp") if fault == "other weights" else offer(**fields)
    [path] = shared.paths_by_digest.values()
    [listed] = shared.listing.files.values()
    if fault in ("damaged", "lying"):
        path.write_bytes(GGUF[:-1] + b"!")
    if fault == "lying":
        listed.sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
        shared.paths_by_digest[listed.sha256] = path
    if fault == "escaping name":
        shared.listing.files["../../../evil"] = listed
    with contextlib.ExitStack() as sibling:
        url = sibling.enter_context(serving(shared))
        if fault == "gone":
            sibling.close()
        weights = take(url, cache_folder, token="wrong" if fault == "other token" else TOKEN, **fields)
    assert weights.path.read_bytes() == GGUF
    assert hub.downloads()
    assert not list(tmp_path.rglob("evil"))
    assert not list(cache_folder.glob("v1/siblings/*"))
