import json
from dataclasses import replace

import pytest
from aiohttp import web

from modelserver_gateway.http import connections, forwarding
from tests.support.gateway import CHAT, bearer, chat_body, hangs, streams_one_frame, until
from tests.support.gateway_clients import RawClients, is_dropped, post_head, status_of, websocket, write_keys

OTHER_ADDRESS = "127.0.0.2"
BODY = json.dumps(chat_body()).encode()
WEBSOCKET_HANDSHAKE = (
    b"GET /ws/generate HTTP/1.1\r\nhost: gateway\r\nconnection: upgrade\r\nupgrade: websocket\r\n"
    b"sec-websocket-version: 13\r\nsec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


@pytest.fixture
def small_buffers(monkeypatch):
    """Room for 2 MiB of each caller's."""
    limits = replace(connections.BUFFER_LIMITS, total=6 * 2**20, share=2 * 2**20, reserve=2**20)
    monkeypatch.setattr(connections, "BUFFER_LIMITS", limits)


def count_open(clients):
    return sum(not is_dropped(reader) for reader, _ in clients)


async def test_idle_connections_of_one_address_give_way_to_others(harness, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 10)
    http = await harness.start_gateway()
    with RawClients(harness.url) as raw:
        older_reader, older_writer = await raw.send()
        idle = [await raw.send(address=OTHER_ADDRESS) for _ in range(30)]
        await until(lambda: count_open(idle) <= 9)
        older_writer.write(post_head(len(BODY)) + BODY)
        assert await status_of(older_reader) == 200
        assert (await http.post(CHAT, json=chat_body())).status_code == 200


async def test_busy_connections_of_one_key_give_way_to_another_at_the_same_address(harness, monkeypatch, tmp_path):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 5)
    await harness.start_gateway(**write_keys(tmp_path, greedy={}, quiet={}))
    harness.script = [hangs] * 4
    with RawClients(harness.url) as raw:
        greedy = [await raw.send(post_head(len(BODY), "sk-greedy") + BODY) for _ in range(4)]
        await until(lambda: len(harness.received) == 4)
        reader, _ = await raw.send(post_head(len(BODY), "sk-quiet") + BODY)
        assert await status_of(reader) == 200
        await until(lambda: count_open(greedy) == 3)


UNFINISHED = {
    "headers": b"POST / HTTP/1.1\r\n" + b"".join(b"x-%d: %s\r\n" % (n, b"a" * 8000) for n in range(100)),
    "pipelined requests": post_head(len(BODY)) + BODY + (post_head(200_000) + bytes(200_000)) * 4,
}


@pytest.mark.parametrize("data", UNFINISHED.values(), ids=UNFINISHED)
async def test_bytes_that_no_handler_has_read_count_against_their_sender(harness, small_buffers, data):
    http = await harness.start_gateway()
    harness.script = [hangs] * 6
    with RawClients(harness.url) as raw:
        clients = [await raw.send(data, OTHER_ADDRESS) for _ in range(6)]
        await until(lambda: count_open(clients) <= 3)
        assert (await http.get("/v1/models")).status_code == 200


async def test_unfinished_websocket_messages_count_against_their_sender(harness, small_buffers):
    await harness.start_gateway()
    start_of_frame = b"\x82\xff" + (10**6).to_bytes(8) + bytes(4 + 900_000)
    with RawClients(harness.url) as raw:
        clients = []
        for _ in range(6):
            reader, writer = await raw.send(WEBSOCKET_HANDSHAKE, OTHER_ADDRESS)
            assert b" 101 " in await reader.readuntil(b"\r\n\r\n")
            writer.write(start_of_frame)
            clients.append((reader, writer))
        await until(lambda: count_open(clients) <= 2)

        # More in all than a share, but each is released when it is answered.
        async with websocket(harness.url) as socket:
            for _ in range(4):
                await socket.send(json.dumps({"model": "none", "prompt": "a" * 900_000}))
                assert "no model" in await socket.recv()


async def test_one_connection_carries_more_than_a_share_over_time(harness, small_buffers):
    await harness.start_gateway()
    body = json.dumps(chat_body() | {"padding": "a" * 900_000}).encode()
    with RawClients(harness.url) as raw:
        reader, writer = await raw.send()
        for _ in range(4):
            writer.write(post_head(len(body)) + body)
            assert await status_of(reader) == 200
            await reader.readuntil(b"{}")


async def large_response(_):
    return web.json_response("a" * 20 * 2**20)


async def test_response_counts_against_its_caller_until_it_has_been_read(harness, tmp_path):
    http = await harness.start_gateway(**write_keys(tmp_path, slow={}, quiet={}))
    harness.script = [large_response] * 6
    with RawClients(harness.url) as raw:
        statuses = []
        for _ in range(5):
            reader, _ = await raw.send(post_head(len(BODY), "sk-slow") + BODY)
            statuses.append(await status_of(reader))
        assert statuses == [200, 200, 200, 200, 429]
        response = await http.post(CHAT, json=chat_body(), headers=bearer("sk-quiet"))
        assert len(response.json()) == 20 * 2**20


async def test_client_that_never_reads_its_response_is_dropped(harness, monkeypatch):
    monkeypatch.setattr(forwarding, "CLIENT_STALL_SECONDS", 0.1)
    await harness.start_gateway()
    harness.script = [large_response]
    with RawClients(harness.url) as raw:
        reader, _ = await raw.send(post_head(len(BODY)) + BODY)
        assert await status_of(reader) == 200
        await until(lambda: harness.gateway.memory_budget.by_caller.total_bytes == 0)
        assert len(await reader.read()) < 20 * 2**20


async def test_streams_that_are_not_read_count_against_their_caller(harness, small_buffers):
    open_streams = set()

    async def floods(request):
        stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await stream.prepare(request)
        open_streams.add(stream)
        try:
            for _ in range(500):
                await stream.write(bytes(2**16))
        finally:
            open_streams.remove(stream)

    http = await harness.start_gateway()
    harness.script = [*[floods] * 4, streams_one_frame(then=hangs)]
    with RawClients(harness.url) as raw:
        for _ in range(4):
            reader, _ = await raw.send(post_head(len(BODY)) + BODY, OTHER_ADDRESS)
            assert await status_of(reader) == 200
        await until(lambda: len(open_streams) == 1)
        async with http.stream("POST", CHAT, json=chat_body()) as response:
            assert await anext(response.aiter_raw()) == b":\n\n"


def test_connections_leave_room_for_the_wake_ports_of_a_large_fleet(monkeypatch):
    monkeypatch.setattr(connections, "_raise_open_file_limit", lambda: 20_000)
    limited = connections.Connections()
    assert limited.max_count == connections.MAX_CONNECTIONS
    limited.listener_count = 10_000
    assert 4000 < limited.max_count < 4500
