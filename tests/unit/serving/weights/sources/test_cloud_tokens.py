"""Each cloud's library trades an identity for a token, at a scripted service that only the chart's CA vouches for."""

import json
import os
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest

from tests.support.certificates import self_signed
from tests.support.models import GGUF

FILE = "org/repo/resolve/main/a-Q8_0.gguf"
OAUTH_TOKEN = b'{"access_token": "granted", "expires_in": 3600}'
AWS_TOKEN = b"""<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>
<AccessKeyId>id</AccessKeyId><SecretAccessKey>secret</SecretAccessKey><SessionToken>granted</SessionToken>
<Expiration>2100-01-01T00:00:00Z</Expiration>
</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"""


class _TokenHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.server.requests.append(request)
        token = AWS_TOKEN if "AssumeRoleWithWebIdentity" in request else OAUTH_TOKEN
        self.send_response(200)
        self.send_header("Content-Length", str(len(token)))
        self.end_headers()
        self.wfile.write(token)


@pytest.fixture
def tokens(hub, tmp_path):
    """The token service. The environment holds nothing but its CA, and is restored afterwards."""
    certificate, key = self_signed(tmp_path, "IP:127.0.0.1")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    environment = {"MODELSERVER_CA_BUNDLE": certificate.read_text(), "HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    with HTTPServer(("127.0.0.1", 0), _TokenHandler) as server, mock.patch.dict(os.environ, environment, clear=True):
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url = f"https://127.0.0.1:{server.server_port}"
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def identity_file(tmp_path):
    path = tmp_path / "identity"
    path.write_text("the-pods-identity")
    return str(path)


def test_google_service_account(hub, get, tokens):
    private_key = subprocess.run(["openssl", "genrsa", "2048"], capture_output=True, text=True, check=True).stdout
    account = {"client_email": "a@example.com", "token_uri": tokens.url, "private_key": private_key}
    os.environ.update(GOOGLE_APPLICATION_CREDENTIALS_JSON=json.dumps(account), STORAGE_EMULATOR_HOST=hub.url)
    hub.tokens["org/repo"] = "Bearer granted"
    assert get(f"gs://{FILE}").path.read_bytes() == GGUF


def test_azure_workload_identity(hub, get, tokens, identity_file):
    os.environ.update(
        # Keeps the library from asking the machine's metadata service.
        AZURE_TOKEN_CREDENTIALS="WorkloadIdentityCredential",
        AZURE_AUTHORITY_HOST=tokens.url,
        AZURE_TENANT_ID="tenant",
        AZURE_CLIENT_ID="client",
        AZURE_FEDERATED_TOKEN_FILE=identity_file,
        AZURE_STORAGE_CONNECTION_STRING=f"BlobEndpoint={hub.url}",
    )
    hub.tokens["org/repo"] = "Bearer granted"
    assert get(f"az://{FILE}").path.read_bytes() == GGUF
    assert "the-pods-identity" in tokens.requests[0]


def test_aws_web_identity(hub, get, tokens, identity_file):
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_REGION="eu-west-1",
        AWS_ROLE_ARN="arn:aws:iam::123456789012:role/reader",
        AWS_WEB_IDENTITY_TOKEN_FILE=identity_file,
        AWS_ENDPOINT_URL_STS=tokens.url,
        AWS_ENDPOINT_URL_S3=hub.url,
    )
    assert get(f"s3://{FILE}").path.read_bytes() == GGUF
    assert "the-pods-identity" in tokens.requests[0]
