"""Every chat template in llama.cpp's source package, with the histories and the tool schemas that agents send."""

# DeepSeek's tokens have full-width bars.
# ruff: noqa: RUF001

import itertools
import json
import random

import jsonschema
import pytest

from modelserver_serving.chat.request import Conversation, Message, Tool, ToolCall, ToolChoice
from tests.support.chat_templates import (
    END,
    PIECES,
    QUESTION,
    decode,
    parsed,
    parser_config,
    prompt_parts,
    prompter,
    random_reply,
    tokenize,
)
from tests.support.models import llama_cpp_models
from tests.support.tool_schemas import ENFORCEABLE_TOOLS, LOOSENED_TOOLS

# These speak, transcribe or translate one input, and hold no conversation.
NOT_FOR_CHAT = ("-tts", "-ASR", "translategemma")
NAMES = sorted(file.stem for file in (llama_cpp_models() / "templates").glob("*.jinja"))
TEMPLATES = [name for name in NAMES if not any(word in name for word in NOT_FOR_CHAT)]
# These models go on straight after a tool's result. For all others, a turn is opened as it is after a question.
ENDINGS_AFTER_A_RESULT = {
    **{name: "[/TOOL_RESULTS]" for name in TEMPLATES if "istral" in name},
    **{name: "<｜tool▁outputs▁end｜>" for name in TEMPLATES if "R1-Distill" in name},
    "deepseek-ai-DeepSeek-V3.1": "<｜tool▁output▁end｜>",
    "google-gemma-4-31B-it": ("<tool_response|>", "<|turn>model\n"),
}
TOOLS = ENFORCEABLE_TOOLS + LOOSENED_TOOLS
SEARCH = Tool("search", "Searches files.", {"type": "object", "properties": {"pattern": {"type": "string"}}})
CALLS = [
    ToolCall(
        "plan",
        {
            "stops": [{"town": "Tromsø", "nights": 2}, {"town": 'the "N"'}],
            "unit": "1.10",
            "start": "2028-02-29",
            "note": "Two\n  lines, it's <b>so</b>.\n",
            "pet": {"kind": "dog", "is_good": False},
            "position": [69.6, -1e-07],
        },
        "call_1",
    ),
    ToolCall("search_all", {}, "call_2"),
    ToolCall("search", {"pattern": "007", "-n": True, "limit": 5, "after": None, "env": {"A": "1"}}, "call_3"),
    ToolCall("fs.copy", {"from": "true", "to": "2"}, "call_4"),
]


def turn(kind, number):
    """Return the messages of one turn, each with words that no other has."""
    calls = [ToolCall("search", {"pattern": f"ARG-{number}-{index}"}, f"call_{number}_{index}") for index in range(2)]
    results = [Message("tool", f"RESULT-{call.id}", call_id=call.id) for call in calls]
    return {
        "system": [Message("system", f"SYSTEM-{number}")],
        "user": [Message("user", f"USER-{number}")],
        "answer": [Message("assistant", f"ANSWER-{number}")],
        "call": [Message("assistant", calls=calls[:1]), results[0]],
        "text with a call": [Message("assistant", f"SAID-{number}", "Hm.", calls[:1]), results[0]],
        "parallel calls": [Message("assistant", calls=calls), *results],
        "unanswered call": [Message("assistant", calls=calls[:1])],
    }[kind]


def histories():
    """Yield every order of up to three turns that ends with something for the model to answer."""
    last_kinds = ["system", "user", "call", "text with a call", "parallel calls"]
    kinds = [*last_kinds, "answer", "unanswered call"]
    for length in range(3):
        for order in itertools.product(*[kinds] * length, last_kinds):
            yield order, [message for number, kind in enumerate(order) for message in turn(kind, number)]


def test_source_package_has_its_templates():
    assert len(TEMPLATES) > 70
    assert len(NAMES) - len(TEMPLATES) < 8


@pytest.mark.parametrize("template", TEMPLATES)
def test_every_history_renders_whole_and_ends_in_the_models_turn(template):
    def render(history, tools=(SEARCH,)):
        return "".join(prompt_parts(template, Conversation(history, tools)))

    after_question = render(QUESTION).partition(QUESTION[0].content)[2]
    assert after_question.strip()
    assert render(QUESTION, TOOLS).endswith(after_question)
    for order, history in histories():
        prompt = render(history)
        arguments = [call.arguments["pattern"] for message in history for call in message.calls]
        inputs = [message.content for message in history if message.role != "assistant"]
        assert [word for word in [*inputs, *arguments, SEARCH.description] if word not in prompt] == [], order
        ending = after_question[-14:]
        if history[-1].role == "tool":
            ending = ENDINGS_AFTER_A_RESULT.get(template, ending)
        assert prompt.endswith(ending), (order, prompt[-200:])


def rendered_calls(template, calls):
    """Return the reply in which the model makes these calls, as the next turn's prompt shows it."""
    _, plan = prompter(template).prompt(Conversation(QUESTION, TOOLS))
    reply_format = plan.template.reply_format
    results = [Message("tool", "RESULT", call_id=call.id) for call in calls]
    history = [*QUESTION, Message("assistant", calls=calls), *results]
    prompt = "".join(prompt_parts(template, Conversation(history, TOOLS)))
    turn_text = prompt.partition(QUESTION[0].content)[2].partition("RESULT")[0]
    start = '{"name"' if reply_format.bare_json else " to=" if reply_format.headers else reply_format.opener
    closed_reasoning = reply_format.reasoning_closer if plan.first_state == "reasoning" else ""
    return closed_reasoning + turn_text[turn_text.index(start) :]


@pytest.mark.parametrize("template", TEMPLATES)
def test_call_as_the_template_renders_it_parses_back_however_it_is_cut(template):
    _, plan = prompter(template).prompt(Conversation(QUESTION, TOOLS))
    config = plan.parser_config({})
    groups = [[call] for call in CALLS] + [CALLS] * plan.template.supports_parallel_calls
    cuts = random.Random(0)
    for calls in groups:
        reply = rendered_calls(template, calls)
        expected = [(call.name, call.arguments) for call in calls]
        assert parsed(decode(config, tokenize(reply))).calls == expected
        assert parsed(decode(config, reply.encode())).calls == expected
        for longest in (3, 10, len(reply)):
            splitter = config.new_splitter()
            pieces = []
            rest = reply
            while rest:
                length = cuts.randint(1, longest)
                pieces += splitter.push(rest[:length])
                rest = rest[length:]
            arguments = "".join(piece.text for piece in pieces + splitter.finish() if piece.kind == "arguments")
            assert arguments == "".join(
                piece.text for piece in decode(config, reply.encode()).pieces if piece.kind == "arguments"
            )


def one_template_of_each_format():
    by_format = {}
    for template in TEMPLATES:
        _, plan = prompter(template).prompt(Conversation(QUESTION, [SEARCH]))
        by_format.setdefault(plan.template.reply_format.name, template)
    return by_format


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_every_call_that_a_grammar_allows_is_valid(mode):
    """The model is noise, so only the grammar stands between it and an invalid call."""
    schemas = {tool.name: tool.parameters for tool in ENFORCEABLE_TOOLS}
    for format_name, template in one_template_of_each_format().items():
        options = {"tool_choice": ToolChoice(mode), "effort": "none"}
        config = parser_config(template, ENFORCEABLE_TOOLS, **options)
        opener = prompter(template).prompt(Conversation(QUESTION, TOOLS))[1].template.reply_format.opener
        called = set()
        for seed in range(60):
            tokens = random_reply(config, opener, seed)
            reply = b"".join(PIECES[token] for token in tokens).decode(errors="replace")
            is_cut_off = tokens[-1] != END
            calls = decode(config, tokens, ran_out=is_cut_off).calls()
            assert calls, (format_name, reply)
            if is_cut_off:
                calls.pop()
            for call in calls:
                validator = jsonschema.Draft202012Validator(
                    schemas[call.name], format_checker=jsonschema.FormatChecker()
                )
                assert validator.is_valid(json.loads(call.arguments)), (format_name, reply, call.arguments)
                called.add(call.name)
        assert len(called) >= 5, format_name
