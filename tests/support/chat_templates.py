"""Renders prompts with real chat templates, and decodes replies a byte or a control token at a time."""

# DeepSeek's tokens have full-width bars.
# ruff: noqa: RUF001

import functools
import json
import re
from typing import NamedTuple

import numpy as np

from modelserver_serving.chat.decoding import Decoder, TokenBytes
from modelserver_serving.chat.prompting import Prompter
from modelserver_serving.chat.reply import Answer
from modelserver_serving.chat.request import Conversation, Message, Tool
from modelserver_serving.engine.grammar import GrammarCompiler
from modelserver_serving.runners.vocabulary import Vocabulary
from tests.support.models import real_template, spec_of

# The tests' vocabulary has a token for each byte, and then these.
FIRST_CONTROL_TOKEN = 256
CONTROL_TOKENS = [
    *("<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "<|im_end|>", "<|im_start|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    *("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|tool_call_start|>", "<|tool_call_end|>"),
    *("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"),
    *("<｜tool▁calls▁end｜>", "｜DSML｜"),
    *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|tool_call_begin|>", "<|tool_call_end|>"),
    *("<|tool_call_argument_begin|>", "<|tool_call|>", "<seed:think>", "</seed:think>"),
    *("<|START_THINKING|>", "<|END_THINKING|>", "<|inner_prefix|>", "<|inner_suffix|>"),
    *("<|open|>", "<|close|>", "<|sep|>", "<|eos|>"),
]
END = FIRST_CONTROL_TOKEN + CONTROL_TOKENS.index("<|eos|>")
# Ordinary tokens that straddle the borders between markers, names and values, as real ones do.
WORDS = ['"}', '", "', '": "', "}}", "'s", ">\n", "\n<", "><", "\\n", "é", "</parameter>", "\n</parameter>\n"]
WORDS += ["</ifm|arg_value>", "</｜DSML｜parameter>", "<|close|>argument<|sep|>", "</think>", "null", "True", "12"]
PIECES = [bytes([byte]) for byte in range(FIRST_CONTROL_TOKEN)] + [text.encode() for text in CONTROL_TOKENS + WORDS]
_CONTROL_TOKEN = re.compile("(" + "|".join(map(re.escape, CONTROL_TOKENS)) + ")")

QUESTION = [Message("user", "Weather?")]
SCHEMA = {"properties": {"city": {"type": "string"}, "zip": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [Tool("weather", "Forecast.", SCHEMA), Tool("now")]
ARGUMENTS = {"city": 'Tromsø, "N"', "zip": "9008", "days": 2}
WEATHER = ("weather", ARGUMENTS)
NOW = ("now", {})


class Parsed(NamedTuple):
    reasoning: str
    text: str
    calls: list[tuple[str, dict]]


def vocabulary(template=None):
    control = list(range(FIRST_CONTROL_TOKEN, FIRST_CONTROL_TOKEN + len(CONTROL_TOKENS)))
    special_tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    templates = {"default": real_template(template)} if template else {}
    return Vocabulary(PIECES, control, [], [END], None, False, templates, special_tokens)


def tokenize(text):
    tokens = []
    for part in _CONTROL_TOKEN.split(text):
        tokens += [PIECES.index(part.encode())] if part in CONTROL_TOKENS else part.encode()
    return tokens


class _Tokenizer:
    def encode(self, text, add_special):
        return tokenize(text)

    def table(self):
        return vocabulary()


GRAMMARS = GrammarCompiler(_Tokenizer())


@functools.cache
def prompter(template):
    return Prompter(vocabulary(template), spec_of())


def prompt_parts(template, conversation):
    parts, _ = prompter(template).prompt(conversation)
    return parts


def parser_config(template, tools=TOOLS, **options):
    """Return the config of a reply to `QUESTION`. `options` are fields of the conversation."""
    _, plan = prompter(template).prompt(Conversation(QUESTION, tools, **options))
    return plan.parser_config({})


def decode(config, tokens, ran_out=False):
    decoder = Decoder(TokenBytes(vocabulary()), config, stops=())
    answer = Answer()
    for token in tokens:
        if decoder.ending is None:
            answer.pieces += decoder.push(token)
    if decoder.ending is None:
        answer.pieces += decoder.finish(ran_out)
    answer.ending = decoder.ending
    return answer


def parsed(answer):
    calls = [(call.name, json.loads(call.arguments)) for call in answer.calls()]
    assert answer.ending.reason == ("tool_calls" if calls else "stop")
    return Parsed(answer.joined("reasoning"), answer.joined("text"), calls)


def parse(template, reply, tools=TOOLS, tokenize=tokenize, **options):
    """Decode a reply to `QUESTION` token by token, after checking that its grammar allows it."""
    config = parser_config(template, tools, **options)
    assert allowed_part(config, reply) == reply + "<|eos|>"
    return parsed(decode(config, tokenize(reply)))


def allowed_part(config, reply):
    """Return as much of the reply, and of the end token after it, as the grammar allows."""
    constraint = config.grammar and GRAMMARS.constraint(config.grammar, "")
    allowed = b""
    for token in [*tokenize(reply), END]:
        if constraint and not constraint.accept(token):
            break
        allowed += PIECES[token]
    return allowed.decode(errors="ignore")


def random_reply(config, start, seed, max_tokens=500):
    """Return the tokens of a model that writes `start` and then noise, up to its end token or the limit."""
    random = np.random.default_rng(seed)
    weights = np.full(len(PIECES), 30.0)
    weights[:FIRST_CONTROL_TOKEN] = 1
    weights[0x80:FIRST_CONTROL_TOKEN] = 0.1
    weights[list(b"\"'{}[](),:<\\\n ")] = 15
    weights[END] = 3000
    constraint = GRAMMARS.constraint(config.grammar, "")
    tokens = tokenize(start)
    assert all(constraint.accept(token) for token in tokens)
    while tokens[-1:] != [END] and len(tokens) < max_tokens:
        new_tokens = constraint.forced_tokens()
        if not new_tokens:
            allowed = weights * constraint.allowed_tokens()
            new_tokens = [int(random.choice(len(PIECES), p=allowed / allowed.sum()))]
        assert all(constraint.accept(token) for token in new_tokens)
        tokens += new_tokens
    return tokens
