"""The Google Cloud Storage source. Its XML API is S3's, so SeaweedFS stands in for a public bucket."""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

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


class _TokenHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"access_token": "granted", "expires_in": 3600}')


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


def test_service_accounts_key_is_traded_for_a_token(hub, get, monkeypatch):
    model = "gs://org/repo/resolve/main/a-Q8_0.gguf"
    hub.tokens["org/repo"] = "Bearer granted"
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", hub.url)
    assert KEY in failure(get, model).message
    monkeypatch.setenv(KEY, "hunter2")
    assert "hunter2" not in failure(get, model).message

    private_key = subprocess.run(["openssl", "genrsa", "2048"], capture_output=True, text=True, check=True).stdout
    with HTTPServer(("127.0.0.1", 0), _TokenHandler) as tokens:
        threading.Thread(target=tokens.handle_request, daemon=True).start()
        account = {"client_email": "a@example.com", "token_uri": f"http://127.0.0.1:{tokens.server_port}"}
        monkeypatch.setenv(KEY, json.dumps(account | {"private_key": private_key}))
        assert get(model).path.read_bytes() == GGUF
