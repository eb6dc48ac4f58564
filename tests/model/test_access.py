import json
from urllib.parse import quote

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.machine import eventually
from tests.support.scripted_server import scripted

KEY = "s3cret/+key="
OPEN = {"/", "/health", "/livez", "/readyz"}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    (folder / "..data").mkdir()
    (folder / "team").write_text(f"\ufeff{KEY}\r\n")
    (folder / "blank").write_text("\n")
    return folder


@pytest.fixture(scope="module")
def locked(keys):
    with scripted(
        "--api-keys", keys, auth={"secretRef": {"name": "keys"}}, corsOrigins=["https://App.example/"]
    ) as server:
        yield server
        assert "s3cret" not in server.log


def status(server, path="/v1/models", **headers):
    return server.http.get(path, headers={name.replace("_", "-"): value for name, value in headers.items()}).status_code


def socket(server, **options):
    return connect(server.url.replace("http", "ws") + "/ws/generate", **options)


def test_every_route_but_the_probes_and_pages_needs_a_key(locked):
    for method, path in (route.split() for route in locked.http.get("/").json()["routes"] if "WebSocket" not in route):
        assert locked.http.request(method, path).status_code == (200 if path in OPEN else 401), path
    assert status(locked, "/docs") == status(locked, "/openapi.json") == 200
    assert locked.http.post("/v1/messages").json()["error"]["type"] == "authentication_error"


def test_key_is_taken_from_either_header(locked):
    assert (
        status(locked, authorization=f"Bearer {KEY}")
        == status(locked, x_api_key=KEY, authorization="Bearer other")
        == 200
    )
    assert {status(locked, x_api_key=key) for key in ("", KEY[:-1], KEY + "x")} == {401}


def test_health_shows_details_only_with_a_key(locked):
    assert locked.health() == {"status": "ok"}
    assert "slots" in locked.http.get("/health", headers={"x-api-key": KEY}).json()


def test_websocket_takes_the_key_as_a_subprotocol(locked):
    with socket(locked, subprotocols=["bearer", quote(KEY, safe="")]) as connection:
        connection.send('{"prompt": "a", "max_tokens": 1}')
        assert (connection.subprotocol, "content" in json.loads(connection.recv())) == ("bearer", True)
    with pytest.raises(InvalidStatus, match="401"):
        socket(locked, subprotocols=["bearer", "wrong"])


def test_allowed_origin_gets_cors_headers_even_on_a_refusal(locked):
    origin = {"origin": "https://app.example"}
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    assert locked.http.options("/v1/chat/completions", headers=origin | asks).status_code == 200
    assert locked.http.get("/v1/models", headers=origin).headers["access-control-allow-origin"] == "https://app.example"
    assert status(locked, origin="https://app.example.evil", x_api_key=KEY) == 403


def test_changed_keys_take_effect_and_none_admits_nobody(locked, keys):
    (keys / "team").write_text("next")
    eventually(lambda: status(locked, x_api_key="next") == 200)
    assert status(locked, x_api_key=KEY) == 401
    (keys / "team").unlink()
    eventually(lambda: status(locked, x_api_key="next") == 401)
    assert status(locked) == 401


def test_foreign_origin_is_refused_on_every_route(puppet):
    assert {
        status(puppet, path, origin=origin) for path in ("/", "/livez", "/logs") for origin in ("http://evil", "null")
    } == {403}
    assert status(puppet, origin=puppet.url) == 200
    with pytest.raises(InvalidStatus, match="403"):
        socket(puppet, origin="http://evil")


def test_loopback_server_refuses_a_rebound_name(puppet):
    assert status(puppet, host="evil.example:8000", origin="http://evil.example:8000") == 403
    assert {status(puppet, host=host) for host in ("localhost:8000", "[::1]:8000", "127.0.0.1")} == {200}
