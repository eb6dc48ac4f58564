"""The playground with keys and behind a proxy, and the requests that it copies."""

import contextlib
import json
import os
import socket
import socketserver
import subprocess
import sys
import threading

import pytest
from anyio.from_thread import start_blocking_portal
from playwright.sync_api import expect

from modelserver_core.protocol.credentials import DIGEST_VARIABLE, credential_for, digest_of
from tests.support.gateway import GatewayHarness, model_facts
from tests.support.gateway_clients import write_keys
from tests.support.manifests import manifest
from tests.support.scripted_engine import script
from tests.support.scripted_server import scripted
from tests.support.scripted_upstream import ScriptedUpstream

pytest_plugins = ["tests.support.browser"]
pytestmark = pytest.mark.slow

GATEWAY_KEY = "sk-team"
MODEL_KEY = "sk-(model)"
AWKWARD_TEXT = "it's \"true\" $(echo run) `echo run` $HOME \\n null!\nEOF\n'''日本 👩"


@contextlib.asynccontextmanager
async def gateway_with_a_key(folder):
    async with contextlib.AsyncExitStack() as stack:
        harness = GatewayHarness(stack)
        await harness.start_gateway(**write_keys(folder, team={}))
        yield harness


@pytest.fixture(scope="module")
def model_keys(tmp_path_factory):
    file = tmp_path_factory.mktemp("model") / "keys"
    file.write_text(MODEL_KEY)
    return file


@pytest.fixture(scope="module")
def both_keys(tmp_path_factory, model_keys):
    """A gateway with a key, and a pod with another. The gateway offers the pod as `guarded` and as `other`."""
    with (
        start_blocking_portal() as portal,  # Playwright has this thread's event loop.
        portal.wrap_async_context_manager(gateway_with_a_key(tmp_path_factory.mktemp("gateway"))) as harness,
    ):
        facts = model_facts("guarded", auth={})
        digest = digest_of(credential_for(harness.gateway.peer_secret, facts.id, facts.identity))
        with scripted("--api-keys", model_keys, env={DIGEST_VARIABLE: digest}) as pod:
            harness.replicas = {"pod": pod.url}
            portal.call(harness.add_ready_model, facts)
            portal.call(harness.add_ready_model, model_facts("other", auth={}))
            yield harness


def choose(playground, name):
    playground.model.select_option(playground.model.locator("option", has_text=name).first.get_attribute("value"))


def enter_both_keys(playground):
    playground.set("API key", GATEWAY_KEY)
    choose(playground, "guarded")
    playground.set("Model key for", MODEL_KEY)
    expect(playground.page.locator("#key-status")).to_have_text("Access granted.")


def test_pod_says_that_a_key_is_needed_refused_or_accepted(both_keys, visit):
    playground = visit(both_keys.replicas["pod"], phone=True)
    expect(playground.banner).to_have_text("This server needs an API key. Enter it in Settings.")
    expect(playground.page.get_by_label("API key")).to_be_in_viewport()
    playground.set("API key", "wrong")
    expect(playground.banner).to_have_text("The API key was refused. Correct it in Settings.")
    playground.set("API key", MODEL_KEY)
    expect(playground.banner).to_be_hidden()
    expect(playground.ask(script("Hi")).locator(".text")).to_have_text("Hi")
    expect(playground.page.get_by_label("Model key for")).to_have_count(0)


def test_gateway_key_and_model_key_are_told_apart_and_work_together_in_every_view(both_keys, visit):
    playground = visit(f"{both_keys.url}/ui", phone=True)
    playground.set("API key", "wrong")
    expect(playground.banner).to_have_text("The API key was refused. Correct it in Settings.")
    playground.set("API key", GATEWAY_KEY)
    expect(playground.banner).to_contain_text("needs a model key. Enter it in Settings.")
    choose(playground, "guarded")
    playground.set("Model key for", "wrong")
    refusal = f"The model key for {playground.model.input_value()} was refused. Correct it in Settings."
    expect(playground.banner).to_have_text(refusal)
    playground.save_screenshot("keys-phone")
    playground.submit_in("Tokens")
    expect(playground.banner).to_be_visible()
    expect(playground.banner).to_have_text(refusal)

    playground.set("Model key for", MODEL_KEY)
    expect(playground.banner).to_be_hidden()
    playground.submit_in("Tokens", script("Hi"))
    expect(playground.page.locator("#text")).to_contain_text(".Hi")
    playground.submit_in("Context")
    expect(playground.page.locator("#slices figure")).to_have_count(4)
    playground.open_view("Chat")
    expect(playground.ask(script("Hi")).locator(".text")).to_have_text("Hi")


def test_models_key_is_not_sent_to_another_model(both_keys, visit):
    playground = visit(both_keys.url)
    enter_both_keys(playground)
    choose(playground, "other")
    with playground.page.expect_request("**/v1/chat/completions") as sent:
        playground.ask("Hello")
    assert MODEL_KEY not in str(sent.value.headers)
    expect(playground.banner).to_contain_text("needs a model key. Enter it in Settings.")


def test_wrong_key_is_refused_at_a_gateway_whose_list_of_models_needs_none(model_keys, visit):
    with scripted("--api-keys", model_keys, beside=[manifest("other", chatTemplate="chatml")]) as server:
        playground = visit(server.url)
        playground.set("API key", "wrong")
        expect(playground.banner).to_contain_text("The API key was refused")
        playground.set("API key", MODEL_KEY)
        expect(playground.banner).to_be_hidden()
        expect(playground.ask(script("Hi")).locator(".text")).to_have_text("Hi")


def run_snippet(language, snippet, **variables):
    """Run copied code as a user would paste it, and return what it prints."""
    program = {"curl": ["sh"], "Python": [sys.executable, "-"]}[language]
    environment = {"PATH": os.environ["PATH"], **variables}
    return subprocess.check_output(program, input=snippet, env=environment, encoding="utf-8")


def test_copied_requests_hold_no_key_and_run_with_both_in_the_environment(both_keys, visit):
    playground = visit(both_keys.url)
    enter_both_keys(playground)
    playground.ask(script("Hello."))
    snippets = {language: playground.copy_request(language) for language in ("curl", "Python")}
    assert [key for key in (GATEWAY_KEY, MODEL_KEY) if key in str(snippets)] == []
    keys = {"MODELSERVER_API_KEY": GATEWAY_KEY, "MODELSERVER_MODEL_KEY": MODEL_KEY}
    assert json.loads(run_snippet("curl", snippets["curl"], **keys))["choices"][0]["message"]["content"] == "Hello."
    assert run_snippet("Python", snippets["Python"], **keys) == "Hello.\n"


def test_copied_requests_send_what_the_page_sent_whatever_the_text(visit):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"additionalProperties": False}}}
    with (
        ScriptedUpstream("provider") as upstream,
        scripted(
            model="theirs", backend="remote", remote={"upstreams": [{"url": upstream.url}]}, chatTemplate=None
        ) as pod,
    ):
        playground = visit(pod.url)
        settings = {"System prompt": AWKWARD_TEXT, "Temperature": "0.5", "Top k": "7", "Tools": json.dumps([tool])}
        for label, value in settings.items():
            playground.set(label, value)
        playground.page.get_by_label("Reasoning effort").select_option("low")
        playground.ask("Hello")
        playground.ask(AWKWARD_TEXT)
        for language in ("curl", "Python"):
            assert "provider" in run_snippet(language, playground.copy_request(language))
        _, from_page, from_curl, from_python = (request.body for request in upstream.requests)
        assert from_page["messages"][-1]["content"] == AWKWARD_TEXT
        assert (from_page["top_k"], from_page["reasoning_effort"]) == (7, "low")
        assert from_page == from_curl == from_python


class PrefixProxy(socketserver.BaseRequestHandler):
    """Relays `playground.test/team/llm` to the root of the server at `server.target`."""

    def handle(self):
        with socket.create_connection(self.server.target) as target, contextlib.suppress(OSError):
            threading.Thread(target=self._relay_responses, args=(target,), daemon=True).start()
            while data := self.request.recv(2**16):
                data = data.replace(b" /team/llm/", b" /", 1).replace(b" /team/llm ", b" / ", 1)
                target.sendall(data.replace(b"playground.test:", b"localhost:"))

    def _relay_responses(self, target):
        with contextlib.suppress(OSError):
            while data := target.recv(2**16):
                self.request.sendall(data)
            self.request.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def prefixed_url(scripted_server):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), PrefixProxy) as proxy:
        proxy.daemon_threads = True
        proxy.target = (scripted_server.http.base_url.host, scripted_server.http.base_url.port)
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://playground.test:{proxy.server_address[1]}/team/llm"
        proxy.shutdown()


@pytest.mark.parametrize("path", ["", "/", "/ui"])
def test_it_works_and_copies_behind_a_prefix_on_plain_http(prefixed_url, visit, path):
    playground = visit(prefixed_url + path)
    page = playground.page
    assert page.evaluate("navigator.clipboard") is None
    with page.expect_request(f"{prefixed_url}/v1/chat/completions"):
        answer = playground.ask(script("Hi"))
    assert playground.copy(answer) == "Hi"
    assert playground.copy_request("curl").startswith(f"curl '{prefixed_url}/v1/chat/completions'")
    with page.expect_websocket() as opened:
        playground.submit_in("Tokens", script("Hi"))
    assert opened.value.url == f"{prefixed_url.replace('http', 'ws')}/ws/generate"
    expect(page.locator("#text")).to_contain_text(".Hi")
