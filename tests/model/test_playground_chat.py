"""The playground's Chat view: sending, how answers end, reasoning, tool calls and comparing."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.machine import eventually
from tests.support.manifests import manifest
from tests.support.models import real_template
from tests.support.scripted_engine import SLOW, script
from tests.support.scripted_server import scripted
from tests.support.server import user

pytest_plugins = ["tests.support.browser"]
pytestmark = pytest.mark.slow

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "%s"}}\n</tool_call>'


@pytest.fixture(scope="module")
def reasoning_model():
    with scripted(chatTemplate=real_template("Qwen-Qwen3-0.6B")) as server:
        yield server


@pytest.fixture(scope="module")
def two_models():
    """A gateway before `left` and `right`, each of which answers with its own name. `right` has a short context."""
    right = manifest("right", chatTemplate="chatml", contextLength=512, defaults={"system": script("I am right.")})
    with scripted(name="left", defaults={"system": script("I am left.")}, beside=[right]) as server:
        yield server


def model_id(server, name):
    return next(model.id for model in server.openai.models.list() if model.id.endswith(name))


def test_double_click_on_send_gives_one_whole_answer(scripted_server, visit):
    playground = visit(scripted_server.url)
    held = []
    playground.page.route("**/v1/chat/completions", lambda route: held.append(route))
    playground.message.fill(script("Hello."))
    playground.button("Send").dblclick()
    eventually(lambda: playground.button("Stop").is_visible() and held)
    [route] = held
    route.continue_()
    playground.wait_until_idle()
    expect(playground.answers.locator(".text")).to_have_text(["Hello."])
    expect(playground.answers.locator(".note")).to_have_count(0)


def test_answer_that_reaches_max_tokens_is_marked_and_can_be_retried(scripted_server, visit):
    playground = visit(scripted_server.url)
    playground.set("Max tokens", "5")
    answer = playground.ask(script("Hello there."))
    expect(answer.locator(".note")).to_have_text("Cut off at Max tokens (5). Raise that in Settings, and retry.")

    playground.set("Max tokens", "")
    playground.button("Retry").click()
    expect(playground.answers.locator(".text")).to_have_text(["Hello there."])
    expect(answer.locator(".note")).to_have_count(0)


def test_answer_that_is_stopped_is_marked_and_ends_at_the_server(scripted_server, visit):
    playground = visit(scripted_server.url)
    left_before = scripted_server.log.count("client_left")
    playground.send(SLOW)
    expect(playground.answers).to_contain_text("tokens/s")
    playground.button("Stop").click()
    expect(playground.answers.locator(".note")).to_have_text("Stopped before the end.")
    eventually(lambda: scripted_server.log.count("client_left") > left_before)


def test_new_chat_during_an_answer_starts_empty(scripted_server, visit):
    playground = visit(scripted_server.url)
    playground.send(SLOW)
    expect(playground.answers).to_contain_text("tokens/s")
    playground.button("New chat").click()
    playground.wait_until_idle()
    assert playground.request_sent_by(lambda: playground.send(script("Hi")))["messages"] == user(script("Hi"))
    expect(playground.answers).to_have_count(1)


def test_answer_can_be_read_on_a_phone_with_settings_open(scripted_server, visit):
    playground = visit(scripted_server.url, phone=True)
    answer = playground.ask(script("One.\n\nTwo.\n\nThree."))
    playground.open_settings()
    assert playground.page.get_by_role("log").bounding_box()["height"] > 250
    expect(answer.locator(".text")).to_be_in_viewport(ratio=1)
    expect(playground.button("Send")).to_be_in_viewport(ratio=1)
    playground.save_screenshot("settings-phone")


@pytest.mark.parametrize("phone", [False, True], ids=["desktop", "phone"])
def test_reasoning_is_open_while_it_comes_and_folds_when_the_answer_starts(reasoning_model, visit, phone):
    playground = visit(reasoning_model.url, phone=phone)
    question = script("<think>\nIs it <b>4</b>? *Yes*.\n</think>\n\nIt is 4.")
    playground.set("Max tokens", "28")
    answer = playground.ask(question)
    reasoning = answer.locator(".reasoning .markdown")
    expect(reasoning).to_be_visible()
    expect(answer.locator(".note")).to_contain_text("Cut off at Max tokens")

    playground.set("Max tokens", "")
    playground.button("Retry").click()
    expect(answer.locator(".text")).to_have_text("It is 4.")
    expect(reasoning).to_be_hidden()
    answer.get_by_text("Reasoning").click()
    expect(reasoning).to_be_visible()
    expect(reasoning).to_have_text("Is it <b>4</b>? Yes.")


def test_tool_calls_are_shown_and_their_typed_results_go_to_the_model(reasoning_model, visit):
    playground = visit(reasoning_model.url)
    playground.button("Use an example").click()
    answer = playground.ask(script(f"<think>\nTwo cities.\n</think>\n\n{CALL % 'Oslo'}\n{CALL % '<b>Lima'}"))
    expect(answer.locator(".tool-call pre")).to_have_text(['{"city": "Oslo"}', '{"city": "<b>Lima"}'])

    results = ["Snow", script("Take a coat.")]
    for field, result in zip(answer.get_by_label("Result of get_weather").all(), results, strict=True):
        field.fill(result)
    playground.save_screenshot("tool-calls")
    _, calling, *replies = playground.request_sent_by(playground.button("Send results").click)["messages"]
    assert calling["reasoning_content"] == "Two cities."
    assert [json.loads(call["function"]["arguments"])["city"] for call in calling["tool_calls"]] == ["Oslo", "<b>Lima"]
    assert [reply["tool_call_id"] for reply in replies] == [call["id"] for call in calling["tool_calls"]]
    assert [reply["content"] for reply in replies] == results
    expect(playground.answers.last.locator(".text")).to_have_text("Take a coat.")
    expect(playground.button("Send results")).to_have_count(0)


def test_conversation_goes_on_after_a_call_that_got_no_result_or_was_cut_off(reasoning_model, visit):
    playground = visit(reasoning_model.url)
    playground.button("Use an example").click()
    playground.ask(script(CALL % "Oslo"))
    playground.set("Max tokens", "60")
    expect(playground.ask(script(CALL % "Lima")).locator(".tool-call")).to_contain_text("get_weather")
    messages = playground.request_sent_by(lambda: playground.send(script("Fine.")))["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "user", "assistant", "user"]
    assert "tool_calls" not in messages[4]
    expect(playground.answers.last.locator(".text")).to_have_text("Fine.")


def test_each_answer_names_the_model_that_wrote_it(two_models, visit):
    playground = visit(two_models.url)
    ids = [model_id(two_models, "left"), model_id(two_models, "right")]
    for name in ids:
        playground.model.select_option(name)
        playground.ask("Who are you?")
    expect(playground.answers.locator(".author")).to_have_text(ids)
    expect(playground.answers.locator(".text")).to_have_text(["I am left.", "I am right."])


def compare(playground, server):
    playground.model.select_option(model_id(server, "left"))
    playground.page.get_by_label("Compare with").select_option(model_id(server, "right"))


def test_two_models_answer_side_by_side_and_each_sees_only_its_own_answers(two_models, visit):
    playground = visit(two_models.url)
    compare(playground, two_models)
    playground.ask("Who are you?")
    expect(playground.answers.locator(".text")).to_have_text(["I am left.", "I am right."])
    left, right = (answer.bounding_box() for answer in playground.answers.all())
    assert left["y"] == right["y"]
    assert left["x"] + left["width"] < right["x"]

    bodies = []
    playground.page.on("request", lambda request: bodies.append(request.post_data_json))
    playground.ask("Sure?")
    assert {body["model"]: body["messages"][1]["content"] for body in bodies} == {
        model_id(two_models, "left"): "I am left.",
        model_id(two_models, "right"): "I am right.",
    }


def test_failure_of_one_compared_model_leaves_the_others_answer(two_models, visit):
    playground = visit(two_models.url, phone=True)
    compare(playground, two_models)
    playground.ask("word " * 120)
    expect(playground.answers.first.locator(".text")).to_have_text("I am left.")
    expect(playground.answers.last.get_by_role("alert")).to_contain_text("too long for the model's context")


def test_model_that_cannot_generate_is_not_chosen(scripted_server, visit):
    models = [{"id": task, "task": task} for task in ("embed", "rerank", "transcribe")] + [{"id": "unknown-task"}]
    playground = visit(scripted_server.url, models=models)
    expect(playground.model).to_have_value("unknown-task")
    expect(playground.page.get_by_label("Compare with")).to_be_hidden()
