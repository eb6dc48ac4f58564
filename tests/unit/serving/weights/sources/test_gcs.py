"""The Google Cloud Storage source. Its XML API is S3's, so SeaweedFS stands in for a public bucket."""

import pytest

from tests.support.models import GGUF, failure
from tests.support.repositories import NEEDED_FILES, REPOSITORY, files_in
from tests.support.stores import s3_server

KEY = "GOOGLE_APPLICATION_CREDENTIALS_JSON"


@pytest.fixture(autouse=True)
def no_credentials(monkeypatch, tmp_path):
    # Keeps the library from asking the machine's metadata service, and from finding the user's own login.
    monkeypatch.setattr("google.auth._default._get_gce_credentials", lambda *_, **__: (None, None))
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)


@pytest.mark.slow
def test_folder_and_file_arrive_from_a_public_bucket(hub, get, small_ranges, tmp_path, monkeypatch):
    with s3_server(tmp_path, is_public=True) as server:
        for name, content in REPOSITORY.items():
            server.put(f"my model/{name}", content)
        server.put("a b+c.gguf", GGUF)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.environment["AWS_ENDPOINT_URL"])
        assert files_in(get("gs://models/my model/").path) == NEEDED_FILES
        assert get("gs://models/a b+c.gguf").path.read_bytes() == GGUF
        assert failure(get, "gs://models/absent").reason == "ModelNotFound"


def test_missing_or_malformed_key_is_explained_but_not_quoted(hub, get, monkeypatch):
    model = "gs://org/repo/resolve/main/a-Q8_0.gguf"
    hub.tokens["org/repo"] = "Bearer granted"
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", hub.url)
    assert KEY in failure(get, model).message
    monkeypatch.setenv(KEY, "hunter2")
    assert "hunter2" not in failure(get, model).message
