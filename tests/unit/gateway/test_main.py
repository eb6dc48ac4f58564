import asyncio
import base64

from modelserver_core.kube.peer_secret import SECRET_NAME
from modelserver_core.protocol import internal
from modelserver_core.protocol.credentials import credential_for
from modelserver_gateway.discovery import peer_secret
from modelserver_gateway.main import follow_cluster
from modelserver_gateway.settings import Settings
from tests.support.api_server import FakeApiServer, in_background, make_object, until
from tests.support.gateway import CHAT, chat_body


def secret(value):
    return make_object("Secret", SECRET_NAME) | {"data": {"secret": base64.b64encode(value).decode()}}


async def test_gateway_waits_for_the_peer_secret_keeps_it_and_follows_its_replacement(harness, monkeypatch, caplog):
    monkeypatch.setattr(peer_secret, "_FIRST_READ_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(peer_secret, "_REREAD_SECONDS", 0.01)
    http = await harness.start_gateway()
    is_ready = asyncio.Event()

    async def credential_sent():
        await http.post(CHAT, json=chat_body())
        return harness.received[-1].headers[internal.CREDENTIAL_HEADER]

    async with (
        FakeApiServer() as api,
        in_background(follow_cluster(api.client, harness.gateway, Settings(namespace="ns"), is_ready)),
    ):
        await until(lambda: {("watch", "modelservers", ""), ("watch", "endpointslices", "")} <= set(api.requests))
        api.put(make_object("Secret", SECRET_NAME))
        await until(lambda: "it is malformed" in caplog.text)
        assert not is_ready.is_set()

        api.put(secret(b"first"))
        await until(is_ready.is_set)
        assert await credential_sent() == credential_for(b"first", "default/open", "open")

        api.start_outage()
        await until(lambda: f"{SECRET_NAME}: Not now" in caplog.text)
        assert await credential_sent() == credential_for(b"first", "default/open", "open")

        api.put(secret(b"second"))
        api.end_outage()
        await until(lambda: "has been replaced" in caplog.text)
        assert await credential_sent() == credential_for(b"second", "default/open", "open")
