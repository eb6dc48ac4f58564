import asyncio
import contextlib
import json

import aiohttp
import anthropic
import openai
import pytest
from aiohttp import web

from modelserver_core.protocol import internal
from modelserver_gateway.proxy import attempt, failover, freeze_detector, replica_monitor
from modelserver_gateway.proxy.suspicion import MAX_LOSSES
from tests.support.fleet import answers, events_of, streams
from tests.support.gateway import CHAT, chat_body, dies, gives_up, hangs, model_facts, streams_one_frame, until

RETRY = {internal.RETRY_HEADER: "1"}


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(replica_monitor, "_PROBE_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(failover, "_FULL_REPLICA_RETRY_SECONDS", 0.01)


@pytest.fixture
def model(harness):
    return harness.catalog.find("open")


def post(http):
    return asyncio.create_task(http.post(CHAT, json=chat_body()))


async def stays_down(request, replica):
    replica.is_ready = False
    return await dies(request)


async def is_another_revision(_):
    return web.Response(status=internal.OTHER_REVISION)


async def is_full(_):
    return web.Response(status=429)


async def test_unstreamed_request_is_retried_twice_at_most(harness):
    harness.script = [dies] * 5
    http = await harness.start_gateway()
    lost_three_replicas = await http.post(CHAT, json=chat_body())
    lost_two_replicas = await http.post(CHAT, json=chat_body())
    assert lost_three_replicas.status_code == 502
    assert lost_two_replicas.status_code == 200
    assert len(harness.received) == 6


async def test_client_gets_a_429_only_when_every_replica_is_full(harness):
    url = harness.replicas["pod"]
    harness.catalog.find("open").set_replicas({"first": url, "second": url})
    http = await harness.start_gateway()
    harness.script = [is_full]
    assert (await http.post(CHAT, json=chat_body())).status_code == 200
    harness.script = [is_full, is_full]
    assert (await http.post(CHAT, json=chat_body())).status_code == 429


async def test_stream_is_resumed_after_what_was_delivered_however_its_replica_fails(harness, monkeypatch):
    monkeypatch.setattr(attempt, "STREAM_SILENCE_SECONDS", 0.3)
    harness.script = [streams_one_frame(then=hangs), streams_one_frame(then=gives_up), streams_one_frame(then=dies)]
    http = await harness.start_gateway()
    response = await http.post(CHAT, json=chat_body())
    assert "3 replicas were lost" in response.text

    third_attempt = harness.received[2]
    envelope_length = int(third_attempt.headers[internal.RESUME_HEADER])
    envelope = json.loads(third_attempt.body[:envelope_length])
    assert envelope["frames"] == 2
    assert envelope["events"] == [1, 1]


async def test_only_another_revision_left_gives_each_apis_error(harness):
    await harness.start_gateway()
    openai_client = openai.AsyncOpenAI(base_url=f"{harness.url}/v1", api_key="none", max_retries=0)
    anthropic_client = anthropic.AsyncAnthropic(base_url=harness.url, api_key="none", max_retries=0)
    for start_stream in (
        lambda: openai_client.chat.completions.create(**chat_body(), stream=True),
        lambda: openai_client.responses.create(model="open", input="Hello", stream=True),
        lambda: anthropic_client.messages.create(**chat_body(), max_tokens=9, stream=True),
    ):
        harness.script = [streams_one_frame(then=dies), is_another_revision]
        with pytest.raises((openai.APIError, anthropic.APIError), match="another revision"):
            async for _ in await start_stream():
                pass


async def test_request_leaves_a_replica_that_is_frozen_before_its_headers(harness, fleet, model, monkeypatch):
    monkeypatch.setattr(freeze_detector, "PROBE_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(freeze_detector, "PROBE_TIMEOUT_SECONDS", 0.5)
    await fleet.serve(model, "frozen")
    fleet["frozen"].is_frozen = True
    http = await harness.start_gateway()
    requests = [post(http) for _ in range(3)]
    await until(lambda: len(fleet.arrivals) == 3)
    await fleet.serve(model, "frozen", "healthy")
    assert [response.json() for response in await asyncio.gather(*requests)] == [{"replica": "healthy"}] * 3


async def test_long_unstreamed_answer_is_not_cut_even_while_its_replica_drains(harness, fleet, model, monkeypatch):
    monkeypatch.setattr(freeze_detector, "PROBE_INTERVAL_SECONDS", 0.01)
    await fleet.serve(model, "busy")
    http = await harness.start_gateway()
    refused_probes = []

    def refuse(url, **_):
        refused_probes.append(url)
        raise ConnectionRefusedError

    async def takes_long(_):
        await until(lambda: fleet["busy"].liveness_probes >= 5)
        monkeypatch.setattr(harness.gateway.session, "get", refuse)
        await until(lambda: len(refused_probes) >= 5)
        return web.json_response("done")

    fleet["busy"].script = [takes_long]
    assert (await post(http)).json() == "done"
    assert fleet.arrivals == ["busy"]


async def test_stream_that_keeps_making_progress_outlives_any_number_of_replicas(harness):
    numbers = list(range(1, 2 * MAX_LOSSES))
    for number in numbers:
        harness.script += [streams(number, then=dies), streams(then=dies)]
    harness.script.append(streams())
    assert events_of(await post(await harness.start_gateway())) == numbers


async def test_poison_request_is_kept_off_the_last_healthy_replica(harness, fleet, model):
    await fleet.serve(model, "a", "b", "c")
    for name in "abc":
        fleet[name].script = [lambda request, name=name: stays_down(request, fleet[name])]
    response = await post(await harness.start_gateway(hold_seconds=0.2))
    assert response.status_code == 502
    assert "none could be spared" in response.text
    assert len(fleet.arrivals) == 2


async def test_requests_that_lose_replicas_beside_a_poison_one_are_answered_and_it_is_not(harness):
    """The poison request kills the replica three times with both requests on it. After that they take turns."""
    both_have_arrived = asyncio.Barrier(2)

    async def answer(request):
        is_poison = b"poison" in harness.received[-1].body
        if len(harness.received) <= 6:
            await both_have_arrived.wait()
            return await dies(request)
        assert harness.catalog.find("open").replicas["pod"].in_flight == 1
        return await dies(request) if is_poison else web.json_response({})

    harness.script = [answer] * 20
    http = await harness.start_gateway()
    poison, innocent = await asyncio.gather(http.post(CHAT, json=chat_body() | {"user": "poison"}), post(http))
    assert innocent.status_code == 200
    assert "6 replicas were lost" in poison.text


async def test_poison_request_ends_even_if_it_is_never_alone(harness, model):
    model.replicas["pod"].other_requests = 1
    harness.script = [dies] * 20
    response = await post(await harness.start_gateway())
    assert f"{MAX_LOSSES} replicas were lost" in response.text
    assert len(harness.received) == MAX_LOSSES


@pytest.mark.parametrize("fault", [answers(500, **RETRY), streams(then=gives_up), answers(503), answers(429)])
async def test_request_that_one_replica_gives_up_goes_to_another_and_the_first_stays_in_use(
    harness, fleet, model, fault
):
    await fleet.serve(model, "a", "b")
    fleet["a"].script = fleet["b"].script = [fault, streams(1)]
    fleet["a"].is_ready = fleet["b"].is_ready = False  # An ejection would last.
    assert events_of(await post(await harness.start_gateway())) == [1]
    assert sorted(fleet.arrivals) == ["a", "b"]
    assert not any(replica.is_ejected for replica in model.replicas.values())


async def test_request_that_is_given_up_every_time_gets_the_replicas_message(harness):
    harness.script = [answers(500, "The logits are not finite.", **RETRY)] * 9
    response = await post(await harness.start_gateway())
    assert response.status_code == 502
    assert response.json()["error"]["message"] == "This request failed 3 times. The logits are not finite."


async def sends_only_headers(request):
    await web.StreamResponse(headers={"content-type": "text/event-stream"}).prepare(request)
    return await dies(request)


@pytest.mark.parametrize("fault", [sends_only_headers, streams(then=dies)])
async def test_stream_of_which_the_client_has_only_the_headers_starts_afresh_on_any_revision(harness, fault):
    harness.script = [fault, streams(1, 2)]
    assert events_of(await post(await harness.start_gateway())) == [1, 2]
    assert internal.RESUME_HEADER not in harness.received[1].headers


async def streams_without_checkpoints(request):
    stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await stream.prepare(request)
    await stream.write(b"data: 1\n\n")
    await dies(request)
    return stream


async def test_stream_without_checkpoints_is_never_repeated(harness):
    harness.script = [streams_without_checkpoints] * 2
    events = events_of(await post(await harness.start_gateway()))
    assert events == [1, "The replica was lost, and this answer cannot go on elsewhere."]


@pytest.mark.parametrize(
    ("refusal", "reason"),
    [
        (answers(403), "do not accept the gateway's credential"),
        (answers(400), "cannot read the record of this answer"),
        (answers(internal.OTHER_REVISION), "run another revision"),
        (answers(404), "answer with status 404"),
        (streams_without_checkpoints, "cannot resume an answer"),
    ],
)
async def test_refused_stream_tries_every_replica_before_its_error_names_the_cause(
    harness, fleet, model, refusal, reason
):
    await fleet.serve(model, "a", "b")
    http = await harness.start_gateway()
    fleet["a"].script = fleet["b"].script = [streams(1, then=dies), refusal, streams(2)]
    assert events_of(await post(http)) == [1, 2]
    fleet["a"].script = fleet["b"].script = [streams(1, then=dies), refusal, refusal]
    assert events_of(await post(http)) == [1, f"The replica was lost, and those that are left {reason}."]


@pytest.mark.parametrize("status", [429, 500, 503])
async def test_stream_outlasts_a_passing_error_of_the_replica_that_should_resume_it(harness, status):
    harness.script = [streams(1, then=dies), answers(status), streams(2)]
    assert events_of(await post(await harness.start_gateway())) == [1, 2]


@pytest.mark.parametrize("is_still_listed", [True, False])
async def test_stream_waits_for_its_own_revision_to_restart_beside_another(harness, fleet, model, is_still_listed):
    async def restarts(request):
        model.has_unready_pods = not is_still_listed
        await fleet.serve(model, "new", *["old"] if is_still_listed else [])
        await stays_down(request, fleet["old"])

    await fleet.serve(model, "new")
    await fleet.serve(model, "old")
    fleet["old"].script = [streams(1, then=restarts), streams(2)]
    fleet["new"].script = [is_another_revision]
    request = post(await harness.start_gateway())
    await until(lambda: request.done() or (fleet.arrivals == ["old", "new"] and harness.waiting_models()))
    fleet["old"].is_ready = True
    await fleet.serve(model, "new", "old")
    assert events_of(await request) == [1, 2]


async def test_request_that_has_lost_its_replica_may_wait_however_full_the_queue_is(harness):
    harness.script = [dies]
    assert (await post(await harness.start_gateway(max_held=0))).status_code == 200


async def test_frames_that_came_with_a_malformed_checkpoint_leave_no_gap(harness):
    async def garbles(request):
        request.transport.write(b"%x\r\n%s\r\n" % (len(garbled), garbled))

    garbled = bytes(internal.Checkpoint("frame", 9, 2, b"2")) + b"data: 2\n\nnonsense\n\n"
    harness.script = [streams(1, then=garbles), streams(3)]
    events = events_of(await post(await harness.start_gateway()))
    assert events[-1] == "The replica was lost, and this answer cannot go on elsewhere."


@pytest.mark.parametrize("responds_to_others", [True, False])
async def test_connect_timeout_ejects_only_a_replica_that_responds_to_nobody(harness, monkeypatch, responds_to_others):
    http = await harness.start_gateway(max_held=0)
    session = harness.gateway.session
    real_request = session.request

    @contextlib.asynccontextmanager
    async def times_out(*_, **__):
        monkeypatch.setattr(session, "request", real_request)
        if responds_to_others:
            await post(http)
        raise aiohttp.ConnectionTimeoutError
        yield

    monkeypatch.setattr(session, "request", times_out)
    assert (await post(http)).status_code == (200 if responds_to_others else 503)


async def test_upload_is_sent_again_whole(harness):
    harness.script = [dies]
    http = await harness.start_gateway()
    audio = bytes(range(256)) * 2000
    reply = await http.post("/v1/audio/transcriptions", files={"file": audio}, data={"model": "open"})
    first, second = harness.received
    assert (reply.status_code, audio in second.body, first.body) == (200, True, second.body)


async def test_replica_that_ignores_the_adapter_does_not_get_to_answer_as_the_base(harness):
    async def confirms(request):
        return web.json_response({}, headers={internal.ADAPTER_HEADER: request.headers[internal.ADAPTER_HEADER]})

    harness.add_ready_model(model_facts("tuned", adapters=[{"name": "sql"}, {"name": "tuned"}]))
    harness.script = [confirms]
    http = await harness.start_gateway(hold_seconds=0.1)
    confirmed, ignored, base = [await http.post(CHAT, json=chat_body(name)) for name in ("sql", "sql", "tuned")]
    assert (confirmed.status_code, ignored.status_code, base.status_code) == (200, 502, 200)
    assert "without adapters" in ignored.text


@pytest.mark.parametrize("content_type", ["application/json", "text/event-stream"])
async def test_audio_is_charged_by_the_pods_count_whatever_the_files_size(harness, content_type):
    async def transcribes(_):
        return web.Response(text="data: {}\n\n", content_type=content_type, headers={internal.USED_TOKENS_HEADER: "60"})

    harness.script = [transcribes]
    http = await harness.start_gateway()
    await http.post("/v1/audio/transcriptions", files={"file": bytes(900_000)}, data={"model": "open"})
    labels = {"key": "", "model": "default/open"}

    def charged():
        return harness.gateway.metrics.registry.get_sample_value("modelserver_gateway_usage_tokens_total", labels)

    await until(charged)
    assert charged() == 60
