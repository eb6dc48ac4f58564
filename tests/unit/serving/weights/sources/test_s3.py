"""The S3 source, against a real SeaweedFS."""

import pytest

from modelserver_serving.weights import http
from modelserver_serving.weights.resolve import resolve
from modelserver_serving.weights.sources.s3 import _Bucket
from tests.support.models import GGUF, failure, spec_of
from tests.support.repositories import NEEDED_FILES, REPOSITORY, files_in
from tests.support.stores import SECRET_KEY, s3_server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def filled_s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        for name, content in REPOSITORY.items():
            server.put(f"my model/{name}", content)
        server.put("other/a b+c.gguf", GGUF)
        yield server


@pytest.fixture
def s3(filled_s3, hub, monkeypatch):
    """The server, with its credentials in the environment. Each ends in a line break, as a Secret's value may."""
    for name, value in filled_s3.environment.items():
        monkeypatch.setenv(name, value + "\n")
    return filled_s3


def test_folder_and_file_arrive(s3, get, small_ranges):
    assert files_in(get("s3://models/my model/").path) == NEEDED_FILES
    assert get("s3://models/other").path.read_bytes() == GGUF
    assert get("s3://models/other/a b+c.gguf").path.read_bytes() == GGUF


def test_object_that_was_replaced_since_it_was_pinned_is_rejected(s3, get):
    model = "s3://models/moving.gguf"
    s3.put("moving.gguf", GGUF)
    pin = resolve(spec_of(model)).resolved.pin
    assert get(model, pin).path.read_bytes() == GGUF
    s3.put("moving.gguf", GGUF[:-1] + b"!")
    # Naming the backend changes the cache key, so this is a cache miss.
    assert failure(get, model, pin, backend="llama-cpp").reason == "SourceChanged"


@pytest.mark.parametrize("model", ["s3://models/absent", "s3://models/absent.gguf", "s3://no-bucket"])
def test_missing_folder_file_or_bucket_is_not_found(s3, get, model):
    assert failure(get, model).reason == "ModelNotFound"


def test_wrong_secret_key_is_explained_and_not_quoted(s3, get, monkeypatch, caplog):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY + "-wrong")
    problem = failure(get, "s3://models/other")
    assert problem.reason == "AccessDenied"
    assert "AWS_SECRET_ACCESS_KEY" in problem.message
    assert "Signature" not in problem.message + caplog.text
    assert SECRET_KEY not in problem.message + caplog.text


def test_missing_secret_key_is_denied(s3, get, monkeypatch):
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert failure(get, "s3://models/other").reason == "AccessDenied"


def test_each_request_is_signed_with_the_credentials_of_its_time(s3):
    bucket = _Bucket("models")
    address = bucket.object_address("other/a b+c.gguf")
    credentials = bucket._client._get_credentials()
    credentials.secret_key = "expired"
    assert failure(http.get_document, address).reason == "AccessDenied"
    credentials.secret_key = SECRET_KEY
    assert http.get_document(address).body == GGUF
