import contextlib
import json
import socket

import pytest
from websockets.exceptions import ConnectionClosedError

from modelserver_core.protocol import internal
from modelserver_gateway.http.server import Server
from modelserver_gateway.routing import catalog
from tests.support.gateway import CHAT, chat_body, model_facts, until
from tests.support.gateway_clients import RawClients, post_head, status_of, websocket, write_keys
from tests.support.llama_server import free_port


@pytest.fixture
def port(monkeypatch):
    monkeypatch.setattr(catalog, "WAKE_PORT_GRACE_SECONDS", 0)
    return free_port()


def waking(port):
    return model_facts("sleeper", "unlisted", {"autoscaling": {"wakePort": port}}, autoscaling={})


def awake(port):
    status = {"readyReplicas": 1, "autoscaling": {"wakePort": port, "replicas": 1}}
    return model_facts("sleeper", "unlisted", status, autoscaling={})


def no_longer_autoscaled(_):
    return model_facts("sleeper", "unlisted", {"readyReplicas": 1})


@pytest.mark.parametrize("later", [awake, no_longer_autoscaled])
async def test_websocket_on_a_wake_port_ends_when_the_port_is_no_longer_needed(harness, tmp_path, port, later):
    harness.add_ready_model(waking(port))
    await harness.start_gateway(**write_keys(tmp_path, team={}))
    async with websocket(f"http://127.0.0.1:{port}") as socket:
        await socket.send(json.dumps({"prompt": "a"}))
        await socket.recv()
        assert len(harness.received) == 1

        harness.catalog.put(later(port))
        await socket.send(json.dumps({"prompt": "a"}))
        assert "call its Service" in await socket.recv()
        with pytest.raises(ConnectionClosedError, match="service restart"):
            await socket.recv()
    assert len(harness.received) == 1


async def test_upload_that_outlasts_the_waking_is_refused(harness, port):
    harness.add_ready_model(waking(port))
    await harness.start_gateway()
    with RawClients(f"http://127.0.0.1:{port}") as raw:
        reader, writer = await raw.send(post_head(2).replace(b"\r\n\r\n", b"\r\nexpect: 100-continue\r\n\r\n"))
        assert b" 100 " in await reader.readuntil(b"\r\n\r\n")
        harness.catalog.put(awake(port))
        writer.write(b"{}")
        assert await status_of(reader) == 503
    assert harness.received == []


async def test_wake_port_leads_to_no_other_model_and_no_other_route(harness, port):
    harness.add_ready_model(waking(port))
    http = await harness.start_gateway()
    url = f"http://127.0.0.1:{port}"

    await http.post(url + CHAT, json=chat_body("default/open"))
    async with websocket(url) as socket:
        await socket.send(json.dumps({"model": "default/open", "prompt": "a"}))
        await until(lambda: len(harness.received) == 2)
    assert {request.headers[internal.TOKEN_HEADER] for request in harness.received} == {waking(port).peer_token}

    for path in (f"/models/default/open{CHAT}", internal.GENERATE_PATH):
        assert (await http.post(url + path, json=chat_body())).status_code == 404
    for path in ("/metrics", "/logs", internal.LOAD_PATH, internal.WAITING_REQUESTS_PATH):
        assert (await http.get(url + path)).status_code == 404
    forged = await http.post(url + CHAT, json={}, headers={internal.PRIORITY_HEADER: "1000"})
    assert forged.status_code == 403

    harness.catalog.models["unlisted/sleeper"].set_replicas({})
    assert [model["id"] for model in (await http.get(f"{url}/v1/models")).json()["data"]] == ["sleeper"]


async def test_wake_port_takes_one_socket_for_both_address_families(harness):
    port = free_port()
    await harness.start_gateway()
    server = Server(harness.gateway)
    await server._open_wake_port(port)
    with contextlib.closing(server._listeners[port]) as listener:
        assert len(listener.sockets) == 1
        socket.create_connection(("127.0.0.1", port)).close()
