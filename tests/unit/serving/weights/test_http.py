import ssl

import pytest

from modelserver_serving.weights import http
from modelserver_serving.weights.retry import with_retries
from tests.support.certificates import self_signed
from tests.support.hub import Hub
from tests.support.models import GGUF, failure


def test_retry_waits_as_long_as_the_server_asks(hub):
    hub.faults = [429, 503]
    address = http.Address(hub.file_url)
    pauses = []

    def attempt():
        with http.get(address) as response:
            return response.status_code

    assert with_retries(address, attempt, sleep=pauses.append) == 200
    assert pauses == [7, 0]


@pytest.mark.parametrize("token", ["hunter2\0", "hunter2é"])
def test_token_that_http_cannot_carry_is_not_quoted(hub, caplog, token):
    address = http.Address(hub.file_url, lambda: {"Authorization": token})
    assert "hunter2" not in failure(http.get_document, address).message + caplog.text


@pytest.mark.parametrize(
    ("faults", "reason"), [([404], "ModelNotFound"), ([403], "AccessDenied"), ([500] * 9, "Unreachable")]
)
def test_error_never_shows_the_credentials_in_a_url(hub, get, caplog, faults, reason):
    hub.faults = faults
    problem = failure(get, hub.file_url.replace("//", "//me:hunter2@") + "?sig=hunter2")
    assert problem.reason == reason
    assert "hunter2" not in problem.message + caplog.text


def test_certificate_is_trusted_only_with_its_ca_bundle(hub, get, tmp_path, monkeypatch):
    certificate, key = self_signed(tmp_path, "IP:127.0.0.1")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with Hub(hub.root, tls=tls) as https_hub:
        monkeypatch.setenv("HF_ENDPOINT", https_hub.url)
        assert failure(get).reason == "UntrustedCertificate"

        monkeypatch.setenv("MODELSERVER_CA_BUNDLE", certificate.read_text())
        http._client.cache_clear()
        assert get().path.read_bytes() == GGUF


def test_proxy_is_used(hub, get, monkeypatch):
    for name in ("http_proxy", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTP_PROXY", hub.url)
    monkeypatch.setenv("HF_ENDPOINT", "http://hub.invalid")
    assert get().path.read_bytes() == GGUF
    assert {headers["Host"] for _, headers in hub.requests} == {"hub.invalid"}
