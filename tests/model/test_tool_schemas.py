"""What a tool's schema means for the calls that are allowed, and for the types of their arguments."""

import json

import llama_cpp
import pytest

from modelserver_core.protocol.errors import RequestError
from modelserver_serving.api.openai.custom_tools import CustomFormat, custom_tool
from modelserver_serving.chat.request import Conversation, Tool
from modelserver_serving.chat.schemas.limits import check_tool_schemas
from modelserver_serving.engine.grammar import GrammarCompiler
from modelserver_serving.runners.llama import library
from modelserver_serving.runners.llama.tokenizer import LlamaTokenizer
from tests.support.chat_templates import QUESTION, allowed_part, parse, parser_config
from tests.support.models import llama_cpp_models
from tests.support.tool_schemas import LOOSENED_TOOLS

QWEN3 = "Qwen-Qwen3-0.6B"
CODER = "Qwen3-Coder"
GEMMA = "google-gemma-4-31B-it"
STRING = {"type": "string"}
PATCH_GRAMMAR = r"""
start: "*** Begin" LF line+ "*** End" LF?  // Each line has a sign.
line: ("+" | "-") /(.*)/ LF -> change
%import common.LF
"""
LINES_GRAMMAR = 'start: (LINE "\\n")+ END?\nLINE: /[^\\n<]+/\nEND: "a".."c" DIGIT\n%import common (DIGIT, WS)'
PATCH = '*** Begin\n+print("a\\tb")\t# é\n-\n*** End'


def tool_with(schema, **others):
    return Tool("f", "", {"type": "object", "properties": {"a": schema}, "required": ["a"], **others})


def json_call(arguments):
    return f'<tool_call>\n{{"name": "f", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


def xml_call(text, key="a"):
    return f"<tool_call>\n<function=f>\n<parameter={key}>\n{text}\n</parameter>\n</function>\n</tool_call>"


def is_allowed(template, tool, reply):
    return allowed_part(parser_config(template, [tool]), reply).endswith("<|eos|>")


@pytest.mark.parametrize("text", ["2", "1.10", "true", "null"])
@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/text"},
        {"oneOf": [STRING, {"type": "array"}]},
        {"allOf": [{"$ref": "#/$defs/text"}], "description": "d"},
        {"enum": ["2", "1.10", "true", "null"]},
        {"minLength": 1},
    ],
    ids=["$ref", "oneOf", "allOf", "enum", "minLength"],
)
def test_unquoted_value_is_a_string_however_the_schema_says_so(schema, text):
    tool = tool_with(schema, **{"$defs": {"text": STRING}})
    assert parse(CODER, xml_call(text), [tool]).calls == [("f", {"a": text})]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": [1, "1.10"]}, "1.10", "1.10"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "None at all", "None at all"),
        ({"type": ["string", "array"]}, '["</parameter>"]', ["</parameter>"]),
        ({"type": "boolean"}, "False", False),
        ({}, '{"b": 1}', {"b": 1}),
        ({}, "{b", "{b"),
    ],
)
def test_unquoted_value_gets_the_schemas_type(schema, text, value):
    assert parse(CODER, xml_call(text), [tool_with(schema)]).calls == [("f", {"a": value})]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string", "pattern": r"^(?!x)\w\d$"}, "a1", "aa"),
        ({"type": "string", "pattern": "b+|^c"}, "abba", "ac"),
        ({"type": "string", "format": "date"}, "2000-02-29", "1900-02-29"),
        ({"type": "string", "format": "made-up", "maxLength": 2}, "é😀", "abc"),
        ({"type": "integer", "minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1, 1], ["a"]),
        ({"type": "array", "items": [STRING], "additionalItems": False}, ["a"], ["a", "b"]),
        ({"type": "object", "propertyNames": {"enum": ["x", "y"]}}, {"y": 1}, {"z": 1}),
        ({"type": "object", "propertyNames": {"type": "string", "pattern": "^x"}}, {"xy": 1}, {"z": 1}),
    ],
)
def test_what_can_be_enforced_is(schema, valid, invalid):
    tool = tool_with(schema)
    assert is_allowed(QWEN3, tool, json_call({"a": valid}))
    assert not is_allowed(QWEN3, tool, json_call({"a": invalid}))
    unquoted = [value if isinstance(value, str) else json.dumps(value) for value in (valid, invalid)]
    assert [is_allowed(CODER, tool, xml_call(text)) for text in unquoted] == [True, False]


@pytest.mark.parametrize(
    ("tool", "path"),
    [*zip(LOOSENED_TOOLS, ["order].parameters.properties.tags.uniqueItems", "properties.to.pattern"], strict=True)],
)
def test_strict_tool_that_cannot_be_enforced_is_refused_with_the_fields_path(tool, path):
    parser_config(QWEN3, [tool])
    with pytest.raises(RequestError, match="cannot be enforced") as caught:
        parser_config(QWEN3, [Tool(tool.name, "", tool.parameters, strict=True)])
    assert path in str(caught.value)


@pytest.mark.parametrize("width", [3, 150])
def test_optional_arguments_may_come_in_any_order_and_required_ones_must_come(width):
    properties = {f"p{number}": {"type": "integer"} for number in range(width)}
    last = f"p{width - 1}"
    tool = Tool("f", "", {"properties": properties, "required": [last]})
    assert is_allowed(QWEN3, tool, json_call({"p1": 1, "p0": 0, last: 2}))
    assert is_allowed(QWEN3, tool, json_call({last: 2}))
    assert not is_allowed(QWEN3, tool, json_call({"p1": 1, "p0": 0}))


@pytest.mark.parametrize(
    ("template", "write"),
    [
        (QWEN3, lambda text: json_call({"input": text}).replace(r"\u00e9", "é")),
        (CODER, lambda text: xml_call(text, "input")),
        (GEMMA, lambda text: f'<|tool_call>call:f{{input:<|"|>{text}<|"|>}}<tool_call|>'),
        (
            "LFM2-8B-A1B",
            lambda text: f"<|tool_call_start|>[f(input={json.dumps(text, ensure_ascii=False)})]<|tool_call_end|>",
        ),
    ],
)
@pytest.mark.parametrize(
    ("syntax", "definition", "valid", "invalid"),
    [
        ("lark", PATCH_GRAMMAR, PATCH, PATCH.replace("+", "")),
        ("lark", LINES_GRAMMAR, 'a "b"\nc\n', "a"),
        ("regex", r'\d+ "\w+"', '12 "ab"', "12 ab"),
    ],
    ids=["lark", "lark with terminals", "regex"],
)
def test_custom_tools_input_follows_its_grammar(template, write, syntax, definition, valid, invalid):
    tool = custom_tool("f", "", CustomFormat(type="grammar", syntax=syntax, definition=definition))
    assert parse(template, write(valid), [tool]).calls == [("f", {"input": valid})]
    assert not is_allowed(template, tool, write(invalid))


@pytest.mark.parametrize(
    ("text", "fits"),
    [("a <b></b> </param", True), ("<</parameter", True), ("a</parameter>b", False), ("<</parameter>", False)],
)
def test_limited_string_may_hold_anything_but_its_closing_tag(text, fits):
    assert is_allowed(CODER, tool_with({"type": "string", "maxLength": 99}), xml_call(text)) == fits


def test_argument_whose_type_depends_on_another_is_valid_json_or_refused():
    forms = [{"properties": {"a": schema}, "required": ["a"]} for schema in (STRING, {"type": "array"})]
    tool = Tool("f", "", {"anyOf": forms})
    assert parse(CODER, xml_call("[1]"), [tool]).calls == [("f", {"a": [1]})]
    assert not is_allowed(CODER, tool, xml_call("[WIP] fix"))
    with pytest.raises(RequestError, match="several types for a"):
        parser_config(CODER, [Tool("f", "", tool.parameters, strict=True)])


def test_loose_tool_past_the_size_limits_does_not_stop_a_json_answer():
    wide = Tool("f", "", {"properties": {f"p{number}": STRING for number in range(1001)}})
    assert not check_tool_schemas(Conversation(QUESTION, [wide], json_schema={"type": "object"}))


@pytest.fixture(scope="module")
def real_tokenizer():
    library.start()
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(bytes(llama_cpp_models() / "ggml-vocab-qwen2.gguf"), params)
    tokenizer = LlamaTokenizer(model)
    return tokenizer, GrammarCompiler(tokenizer)


# llguidance's lexer has a budget for each token, which only a vocabulary of real size uses up.
@pytest.mark.parametrize(
    "properties",
    [
        {"a": STRING | {"minLength": 1, "maxLength": 5000}},
        {"a": STRING | {"pattern": r"\S", "maxLength": 500}},
        {"a": STRING} | {f"p{number}": STRING for number in range(900)},
    ],
    ids=["length", "pattern and length", "many optional"],
)
def test_unquoted_arguments_can_be_enforced_on_a_real_vocabulary(real_tokenizer, properties):
    tokenizer, grammars = real_tokenizer
    constraint = grammars.constraint(parser_config(CODER, [Tool("f", "", {"properties": properties})]).grammar, "")
    for token in tokenizer.encode(xml_call("The quick brown fox jumps over the lazy dog. " * 4), False):
        assert constraint.allowed_tokens().any()
        assert constraint.accept(token)
