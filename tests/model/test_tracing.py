"""Traces from `run`, as an OTLP receiver gets them. tests/cluster/test_gateway.py has a wake-up's."""

import json
import secrets
import subprocess
import sys

import pytest

from tests.support.machine import eventually
from tests.support.otlp import Receiver
from tests.support.scripted_engine import SLOW, script
from tests.support.scripted_server import scripted
from tests.support.server import streamed_text, user

CALLER = "00f067aa0ba902b7"
ANSWER = "A private answer that is long enough for a replica to die in the middle of it."
ROOT = "POST /v1/chat/completions"
QUICK = {"OTEL_BSP_SCHEDULE_DELAY": "20"}


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as started:
        yield started


@pytest.fixture(scope="module")
def fuse(tmp_path_factory):
    return tmp_path_factory.mktemp("tracing") / "fuse"


@pytest.fixture(scope="module")
def gateway(receiver, fuse):
    variables = QUICK | {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.http_url, "FUSE": str(fuse)}
    with scripted(replicas=2, env=variables) as server:
        yield server


def new_trace(is_sampled=True):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{CALLER}-{'01' if is_sampled else '00'}"}


def ask(server, headers, **options):
    create = server.openai.chat.completions.with_raw_response.create
    return create(model="test", messages=user(SLOW + script(ANSWER)), extra_headers=headers, **options)


def test_one_trace_and_one_id_lead_from_the_caller_through_the_gateway_to_each_stage(gateway, receiver):
    trace_id, headers = new_trace()
    reply = ask(gateway, headers, temperature=0, max_tokens=200)
    root, attempt, chat, queue, prefill, decode = spans = receiver.trace(trace_id, ROOT, "chat test")
    assert [span.name for span in spans] == [ROOT, "attempt", "chat test", "queue", "prefill", "decode"]
    assert [span.parent for span in spans] == [CALLER, root.id, attempt.id, chat.id, chat.id, chat.id]
    assert (root.service, chat.service) == ("modelserver-gateway", "default/test")
    assert queue.end == prefill.start < prefill.end == decode.start < decode.end <= chat.end

    usage, request_id = reply.parse().usage, reply.headers["x-request-id"]
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "test",
        "gen_ai.request.temperature": 0,
        "gen_ai.request.max_tokens": 200,
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "modelserver.request_id": request_id,
    }
    assert {name: chat.attributes.get(name) for name in expected} == expected
    assert root.attributes["modelserver.request_id"] == request_id
    assert "private" not in repr(spans)
    eventually(lambda: sum(request_id in line and trace_id in line for line in gateway.log.splitlines()) == 2)


def test_caller_that_does_not_sample_gets_no_spans_and_a_refused_one_gets_no_error(gateway, receiver):
    unsampled, headers = new_trace(is_sampled=False)
    ask(gateway, headers)
    refused, headers = new_trace()
    assert gateway.http.post("/v1/chat/completions", json={"model": "test"}, headers=headers).status_code == 400
    root, attempt, chat = receiver.trace(refused, ROOT, "chat test")
    assert [span.attributes["http.response.status_code"] for span in (root, chat)] == [400, 400]
    assert [span.has_failed for span in (root, attempt, chat)] == [False] * 3
    assert unsampled not in {span.trace for span in receiver.spans}


def test_websocket_message_is_traced(gateway, receiver):
    trace_id, headers = new_trace()
    with gateway.websocket(additional_headers=headers) as socket:
        socket.send(json.dumps({"model": "test", "prompt": "a", "max_tokens": 2}))
        assert receiver.trace(trace_id, "WebSocket /ws/generate", "text_completion test", "decode")


def test_failover_stays_in_the_trace_and_keeps_the_requests_id(gateway, receiver, fuse):
    trace_id, headers = new_trace()
    fuse.touch()
    reply = ask(gateway, headers, stream=True)
    assert streamed_text(reply.parse()) == ANSWER
    spans = receiver.trace(trace_id, ROOT, "chat test")
    lost, resumed = [span for span in spans if span.name == "attempt"]
    [chat] = [span for span in spans if span.name == "chat test"]
    assert (lost.has_failed, resumed.has_failed, spans[0].has_failed) == (True, False, False)
    assert (resumed.attributes["modelserver.resumes"], chat.parent) == (True, resumed.id)
    assert chat.attributes["modelserver.request_id"] == reply.headers["x-request-id"]
    [warning] = [line for line in gateway.log.splitlines() if "lost its replica" in line]
    assert reply.headers["x-request-id"] in warning


def test_text_is_captured_when_asked_for_and_the_last_spans_are_sent_on_exit_over_grpc(receiver):
    variables = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": receiver.grpc_url,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        "OTEL_BSP_SCHEDULE_DELAY": "3600000",
        "OTEL_SERVICE_NAME": "mine",
        "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true",
    }
    trace_id, headers = new_trace()
    with scripted(env=variables) as server:
        ask(server, headers)
        server.process.terminate()
        server.process.wait()
    chat = receiver.trace(trace_id, "chat test")[0]
    assert (chat.service, chat.parent) == ("mine", CALLER)
    [question], [answer] = (json.loads(chat.attributes[f"gen_ai.{side}.messages"]) for side in ("input", "output"))
    assert question == {"role": "user", "parts": [{"type": "text", "content": SLOW + script(ANSWER)}]}
    assert answer == {"role": "assistant", "parts": [{"type": "text", "content": ANSWER}], "finish_reason": "stop"}


@pytest.mark.parametrize(
    ("variables", "is_loaded"),
    [
        ({}, False),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "OTEL_SDK_DISABLED": "true"}, False),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "OTEL_TRACES_EXPORTER": "none"}, False),
        ({"OTEL_TRACES_EXPORTER": "console"}, True),
    ],
)
def test_sdk_is_loaded_only_when_tracing_is_on(variables, is_loaded):
    program = (
        "import sys, modelserver_gateway.gateway, modelserver_serving.server as server; server.Tracing('a'); "
        "print('opentelemetry.sdk' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], env=variables, text=True).strip() == str(is_loaded)
