"""Each failure in the playground says what to do next, and goes when it no longer holds."""

import pytest
from playwright.sync_api import expect

from tests.support.scripted_engine import NAN, SLOW, script
from tests.support.scripted_server import scripted

pytest_plugins = ["tests.support.browser"]
pytestmark = pytest.mark.slow

CHAT = "**/v1/chat/completions"


def test_server_that_has_stopped_is_reported_as_unreachable_in_every_view(visit):
    with scripted() as server:
        playground = visit(server.url)
        playground.send(SLOW)
        expect(playground.answers).to_contain_text("tokens/s")
    expect(playground.answers.get_by_role("alert")).to_contain_text("The answer broke off. Check that the server")

    playground.ask("Hello")
    expect(playground.banner).to_contain_text("The server cannot be reached. Check that it is running")
    expect(playground.message).to_have_value("Hello")
    for view in ("Tokens", "Context"):
        playground.submit_in(view)
        expect(playground.banner).to_be_visible()
        expect(playground.banner).to_contain_text("The server cannot be reached.")


def test_full_conversation_says_so_and_offers_a_new_one(scripted_server, visit):
    playground = visit(scripted_server.url)
    answer = playground.ask("word " * 800)
    expect(answer.locator(".note")).to_contain_text("Cut off, because this conversation is full.")

    playground.ask(script("Hi"))
    expect(playground.banner).to_contain_text("This conversation is full")
    playground.save_screenshot("full")
    playground.banner.get_by_role("button", name="Start a new chat").click()
    expect(playground.banner).to_be_hidden()
    playground.message.press("Enter")
    expect(playground.answers.locator(".text")).to_have_text(["Hi"])


def test_text_that_is_too_long_by_itself_is_to_be_shortened_and_leaves_nothing_stale(scripted_server, visit):
    playground = visit(scripted_server.url)
    page = playground.page
    too_long = "word " * 1000
    advice = "The text is too long for the model's context. Shorten it."
    playground.ask(too_long)
    expect(playground.banner).to_have_text(advice)
    playground.button("New chat").click()
    expect(playground.banner).to_be_hidden()

    for view, results in (("Context", page.locator("#slices figure")), ("Tokens", page.locator(".token"))):
        playground.submit_in(view, script("Hi"))
        expect(results.first).to_be_visible()
        playground.submit_in(view, too_long)
        expect(playground.banner).to_be_visible()
        expect(playground.banner).to_have_text(advice)
        expect(results).to_have_count(0)
    playground.open_view("Chat")
    expect(playground.banner).to_be_hidden()


def error_response(status, message, code=None, **headers):
    return {"status": status, "json": {"error": {"message": message, "code": code}}, "headers": headers}


def test_each_kind_of_failed_response_comes_with_advice(scripted_server, visit):
    playground = visit(scripted_server.url)
    cases = [
        (error_response(400, "No images"), "No images. Change the text or Settings, or choose another model."),
        (error_response(403, "Not yours."), "Not yours. Choose another model, or ask whoever runs this server"),
        (error_response(404, "Gone.", "model_not_found"), "That model is no longer offered. Choose another"),
        (error_response(413, "Too large."), "Too large. Send less text or smaller pictures"),
        (error_response(429, "Busy. Try again shortly.", **{"retry-after": "7"}), "Busy. Try again in 7 s."),
        ({"status": 502, "body": "<h1>Bad Gateway</h1>"}, "status 502. Try again. If it keeps failing, look at"),
        ({"status": 200, "body": "data: {\n"}, "Reload the page, and try again."),
    ]
    for response, advice in cases:
        playground.page.route(CHAT, lambda route, _, response=response: route.fulfill(**response), times=1)
        playground.ask("Hello")
        expect(playground.banner).to_contain_text(advice)


def test_engines_failure_comes_with_advice(visit):
    with scripted() as server:
        playground = visit(server.url)
        playground.ask(NAN)
        expect(playground.banner).to_contain_text("Try again")


def test_invalid_setting_is_named_and_the_question_is_kept(scripted_server, visit):
    playground = visit(scripted_server.url, phone=True)
    cases = [
        ("Temperature", "3", "Correct Temperature in Settings."),
        ("Tools", "[{", "Tools is not valid JSON"),
        ("Tools", '{"name": "a"}', "Tools must be a list"),
        ("API key", "sk-“1”", "The key holds a character that is not ASCII."),
    ]
    for label, value, advice in cases:
        playground.set(label, value)
        playground.button("Settings").click()
        playground.ask("Hello")
        expect(playground.banner).to_contain_text(advice)
        expect(playground.page.get_by_label(label)).to_be_in_viewport()
        expect(playground.message).to_have_value("Hello")
        playground.set(label, "")


def test_page_without_a_chat_model_says_what_to_do_and_notices_when_one_comes(scripted_server, visit):
    models = []
    playground = visit(scripted_server.url, models=models)
    expect(playground.banner).to_have_text("No model is offered here yet. Deploy one, and it will appear.")
    models.append({"id": "bge", "task": "embed"})
    expect(playground.banner).to_contain_text("Call bge through /v1/embeddings, or serve a chat model.")
    models.append({"id": "chat", "task": "generate"})
    expect(playground.model).to_have_value("chat")
    expect(playground.banner).to_be_hidden()


def test_proxy_that_passes_no_websocket_is_named(scripted_server, visit):
    playground = visit(scripted_server.url)
    playground.page.route_web_socket("**/ws/generate", lambda socket: socket.close())
    playground.page.reload()
    playground.submit_in("Tokens")
    expect(playground.banner).to_contain_text("Let any proxy in front of the server pass WebSockets.")
