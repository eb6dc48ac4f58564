"""The Azure Blob source, against Azurite."""

import base64
from datetime import UTC, datetime, timedelta

import pytest
from azure.storage.blob import BlobServiceClient, generate_container_sas

from modelserver_serving.weights.resolve import resolve
from tests.support.models import GGUF, failure, spec_of
from tests.support.repositories import NEEDED_FILES, REPOSITORY, files_in
from tests.support.stores import AZURE_ACCOUNT, AZURE_KEY, azure_server

pytestmark = pytest.mark.slow
CONNECTION = "AZURE_STORAGE_CONNECTION_STRING"


@pytest.fixture(scope="module")
def connection_string(tmp_path_factory):
    with azure_server(tmp_path_factory.mktemp("azure")) as text:
        container = BlobServiceClient.from_connection_string(text).create_container("models")
        for name, content in REPOSITORY.items():
            container.upload_blob(f"my model/{name}", content)
        container.upload_blob("other/a b+c.gguf", GGUF)
        yield text


@pytest.fixture
def azure(connection_string, hub, monkeypatch):
    monkeypatch.setenv(CONNECTION, connection_string + "\n")
    # Keeps the library from asking the machine's metadata service.
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")
    return BlobServiceClient.from_connection_string(connection_string).get_container_client("models")


def test_folder_and_file_arrive(azure, get, small_ranges):
    assert files_in(get("az://models/my model/").path) == NEEDED_FILES
    assert get("az://models/other").path.read_bytes() == GGUF
    assert get("az://models/other/a b+c.gguf").path.read_bytes() == GGUF


def test_shared_access_signature_is_enough(azure, connection_string, get, monkeypatch):
    expiry = datetime.now(UTC) + timedelta(hours=1)
    signature = generate_container_sas(AZURE_ACCOUNT, "models", AZURE_KEY, permission="rl", expiry=expiry)
    monkeypatch.setenv(CONNECTION, f"SharedAccessSignature={signature};{connection_string.rpartition(';')[2]}")
    assert get("az://models/other").path.read_bytes() == GGUF


def test_blob_that_was_replaced_since_it_was_pinned_is_rejected(azure, get):
    azure.upload_blob("moving/a.gguf", GGUF)
    pin = resolve(spec_of("az://models/moving")).resolved.pin
    azure.upload_blob("moving/a.gguf", GGUF[:-1] + b"!", overwrite=True)
    assert failure(get, "az://models/moving", pin).reason == "SourceChanged"


@pytest.mark.parametrize("model", ["az://models/absent", "az://models/absent.gguf", "az://nowhere"])
def test_missing_folder_file_or_container_is_not_found(azure, get, model):
    assert failure(get, model).reason == "ModelNotFound"


@pytest.mark.parametrize("key", [base64.b64encode(b"hunter2").decode(), "hunter2"])
def test_wrong_key_is_explained_and_not_quoted(azure, connection_string, get, monkeypatch, caplog, key):
    monkeypatch.setenv(CONNECTION, connection_string.replace(AZURE_KEY, key))
    problem = failure(get, "az://models/other")
    assert (problem.reason, "AZURE_STORAGE_KEY" in problem.message) == ("AccessDenied", True)
    assert key not in problem.message + caplog.text
    assert "sig=" not in problem.message + caplog.text


def test_missing_account_is_named(azure, get, monkeypatch):
    monkeypatch.delenv(CONNECTION)
    assert "AZURE_STORAGE_ACCOUNT" in failure(get, "az://models/other").message
