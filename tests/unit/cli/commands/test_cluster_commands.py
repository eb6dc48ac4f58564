"""`rollout`, `status`, `deploy` and `chat`, against a kubectl that prints what the test has scripted."""

import http.server
import json
import os
import threading

import pytest
import yaml
from typer.testing import CliRunner

from modelserver_cli.commands import deploy
from modelserver_cli.main import app
from modelserver_core import names
from modelserver_core.spec.status import RolloutStatus
from tests.support.vision import image_part

# Each call records its arguments, and prints the next line of `replies`. The last line is repeated.
KUBECTL = """#!/bin/sh
cd "$(dirname "$0")"
printf '%s\\n' "$*" >> calls
sed -n "$(wc -l < calls){p;q};\\$p" replies
"""
OPEN = {"reason": "AuthNotEnforced", "message": "The model is open."}


class ScriptedKubectl:
    def __init__(self, folder):
        self._folder = folder
        (folder / "kubectl").write_text(KUBECTL)
        (folder / "kubectl").chmod(0o755)

    def replies(self, *values):
        (self._folder / "replies").write_text("".join(json.dumps(value) + "\n" for value in values))

    @property
    def calls(self):
        return (self._folder / "calls").read_text().splitlines()


@pytest.fixture
def kubectl(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(deploy, "_POLL_SECONDS", 0)
    return ScriptedKubectl(tmp_path)


def serving(progress="Complete", degraded=None, annotations=None, **status):
    conditions = [
        {"type": "Ready", "status": "True", "reason": "Serving", "message": ""},
        {"type": "Progressing", "status": "True", "reason": progress, "message": "The operator's words."},
        {"type": "Degraded", "status": str(bool(degraded)), "reason": degraded, "message": "It failed."},
    ]
    metadata = {"namespace": "ns", "name": "chat", "generation": 2, "annotations": annotations or {}}
    defaults = {"observedGeneration": 2, "url": "http://chat", "readyReplicas": 1, "serviceName": "chat"}
    return {"metadata": metadata, "status": {**defaults, "currentRevision": "old", "conditions": conditions, **status}}


def rollout(state, **fields):
    return RolloutStatus.model_validate({"id": "r1", "revision": "new", "state": state, **fields}).model_dump(
        exclude_none=True
    )


def canary(step=1, weight=10, **status):
    return serving("Canary", rollout=rollout("Canary", step=step, steps=2, weight=weight), **status)


PAUSED = serving("CanaryPaused", rollout=rollout("Paused", step=1, steps=2, weight=10))
SOAKING = serving("Soaking", rollout=rollout("Soaking"))
FAILED_CHECK = {"name": "capital", "message": "It lacks Paris.", "answer": "Lyon\nFor more: \x1b[2J"}
ROLLED_BACK = serving(degraded="RolledBack", rollout=rollout("RolledBack", failedCheck=FAILED_CHECK))


@pytest.mark.parametrize(
    ("action", "resource", "annotations"),
    [
        ("pause", canary(), {names.PAUSE_ROLLOUT_ANNOTATION: "r1"}),
        ("resume", PAUSED, {names.PAUSE_ROLLOUT_ANNOTATION: None}),
        ("promote", PAUSED, {names.PROMOTE_ROLLOUT_ANNOTATION: "r1"}),
        ("abort", SOAKING, {names.ABORT_ROLLOUT_ANNOTATION: "r1"}),
    ],
)
def test_rollout_action_names_the_present_rollout_in_its_annotation(
    modelserver, kubectl, action, resource, annotations
):
    kubectl.replies(resource)
    assert "ns/chat: rollout r1 will" in modelserver("-n", "ns", "rollout", action, "chat")
    _get, patch = kubectl.calls
    assert patch.startswith("--namespace=ns patch")
    assert patch.endswith(
        json.dumps({"metadata": {"annotations": annotations}}) + " modelservers.modelserver.dev -- chat"
    )


@pytest.mark.parametrize(
    ("action", "resource", "words"),
    [
        ("abort", serving(), "none is under way"),
        ("promote", ROLLED_BACK, "none is under way"),
        ("pause", SOAKING, "can only be aborted"),
        ("abort", canary(currentRevision=None), "no good revision"),
        ("abort", canary(observedGeneration=1), "has not looked at its latest change"),
        ("abort", canary(annotations={names.PAUSED_ANNOTATION: "true"}), "changes nothing until"),
    ],
)
def test_rollout_action_that_would_have_no_effect_says_why(modelserver, kubectl, action, resource, words):
    kubectl.replies(resource)
    assert words in modelserver("rollout", action, "chat", exit_code=1)
    assert len(kubectl.calls) == 1


@pytest.mark.parametrize(
    ("resource", "exit_code", "line_number", "words"),
    [
        (canary(), 3, 0, "has a canary at step 1 of 2, with 10% of the traffic"),
        (PAUSED, 3, 1, "modelserver rollout resume -n ns chat"),
        (SOAKING, 3, 0, "is soaking a new revision"),
        (ROLLED_BACK, 1, 2, "The check capital failed: It lacks Paris."),
        (ROLLED_BACK, 1, 3, r'What came back: "Lyon\nFor more: \u001b[2J"'),
        (canary(warnings=[OPEN]), 3, 1, "Warning: The model is open."),
        (serving("Paused", warnings=[OPEN]), 1, 1, "Warning: The model is open."),
    ],
)
def test_status_explains_a_rollout(kubectl, resource, exit_code, line_number, words):
    kubectl.replies(resource)
    result = CliRunner().invoke(app, ["status", "chat"], catch_exceptions=False)
    assert result.exit_code == exit_code
    assert words in result.stdout.splitlines()[line_number]


def test_deploy_reports_each_step_and_succeeds_only_after_the_soak(kubectl):
    kubectl.replies(canary(), canary(), canary(step=2, weight=50), SOAKING, serving())
    result = CliRunner().invoke(app, ["deploy", "org/model", "-o", "yaml"], catch_exceptions=False)
    assert [line.partition(", and ")[2] for line in result.stderr.splitlines()] == [
        "has a canary at step 1 of 2, with 10% of the traffic.",
        "has a canary at step 2 of 2, with 50% of the traffic.",
        "is soaking a new revision.",
    ]
    assert result.exit_code == 0
    assert "\nstate: well\n" in result.stdout


def test_deploy_does_not_wait_for_a_paused_canary(modelserver, kubectl):
    kubectl.replies(canary(), PAUSED, serving())
    modelserver("deploy", "org/model", exit_code=3)


def test_status_prints_the_same_data_as_yaml_and_as_json(modelserver, kubectl):
    kubectl.replies({"items": [serving()]})
    as_yaml = modelserver("status", "-o", "yaml")
    assert as_yaml.startswith("- namespace: ns\n")
    assert yaml.safe_load(as_yaml) == json.loads(modelserver("status", "-o", "json"))


class SaysYes(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.last_body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.wfile.write(b'HTTP/1.0 200 OK\r\n\r\ndata: {"choices": [{"delta": {"content": "yes"}}]}\ndata: [DONE]\n')


@pytest.fixture
def forwarded():
    """A model behind a port-forward."""
    with http.server.HTTPServer(("127.0.0.1", 0), SaysYes) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        server.announcement = f"Forwarding from 127.0.0.1:{server.server_port}"
        yield server
        server.shutdown()


def test_chat_prints_a_yaml_document_for_each_answer(modelserver, kubectl, forwarded):
    kubectl.replies(serving(), serving(), forwarded.announcement, serving(), forwarded.announcement)
    output = modelserver("chat", "chat", "-o", "yaml", stdin="One?\nTwo?\n")
    assert list(yaml.safe_load_all(output)) == [{"role": "assistant", "content": "yes"}] * 2


def test_chat_sends_pictures_to_the_adapter(modelserver, kubectl, forwarded, tmp_path):
    first, dropped = tmp_path / "first.png", tmp_path / "my photo.png"
    first.write_bytes(b"one")
    dropped.write_bytes(b"two")
    resource = serving(adapters=[{"name": "sql", "state": "Ready"}])
    kubectl.replies(resource, resource, resource, forwarded.announcement)
    modelserver("chat", "chat", "--adapter", "sql", "--image", first, stdin=f"/image '{dropped}' \nWhat?\n")
    [question] = forwarded.last_body["messages"]
    assert question["content"] == [image_part(b"one"), image_part(b"two"), {"type": "text", "text": "What?"}]
    assert forwarded.last_body["model"] == "sql"


def test_chat_refuses_a_mistyped_adapter_or_picture(modelserver, kubectl):
    kubectl.replies(serving(adapters=[{"name": "sql", "state": "Ready"}]))
    assert "It has: sql" in modelserver("chat", "chat", "--adapter", "sqll", exit_code=1)
    assert "absent.png" in modelserver("chat", "chat", stdin="/image absent.png\n", exit_code=1)
