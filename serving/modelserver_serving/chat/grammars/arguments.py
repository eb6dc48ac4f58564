"""The rules for one tool's arguments, in each notation."""

import json
import re
from abc import ABC, abstractmethod
from typing import Any

from modelserver_serving.chat.formats.syntax import (
    COMPACT_OR_SPACED_JSON,
    Arguments,
    GemmaArguments,
    JsonArguments,
    PythonArguments,
    TaggedArguments,
    write_json,
)
from modelserver_serving.chat.grammars import custom_input
from modelserver_serving.chat.grammars.lark import NOTHING, Rules, lexeme, literal
from modelserver_serving.chat.grammars.members import Member, members_rule
from modelserver_serving.chat.grammars.raw_strings import is_any_string, raw_string
from modelserver_serving.chat.parsers.arguments import constant_words, container_starts
from modelserver_serving.chat.request import CUSTOM_INPUT
from modelserver_serving.chat.schemas.alternatives import (
    TooComplexError,
    alternatives,
    extra_properties,
    listed_properties,
    with_types,
)
from modelserver_serving.chat.schemas.formats import FORMAT_PATTERNS
from modelserver_serving.chat.schemas.patterns import for_whole_text
from modelserver_serving.chat.schemas.simplify import Json, unenforceable
from modelserver_serving.chat.schemas.tools import EnforcedTool

# A key that the schema does not list. It has none of the characters that end a key in any notation.
_UNLISTED_KEY = r"[\p{L}\p{N}_$@.-][\p{L}\p{N}_$@./ -]{0,99}"
_PLAIN_KEY = re.compile(r"[\w$@.-]+")
_CONSTANT_TYPES = ("boolean", "null")
# An apostrophe inside a word needs no escape.
_SINGLE_QUOTED = r"""'(?:[^'\\]|\\[nrt\\'"]|'[a-zA-Z])*'"""


def arguments_rule(rules: Rules, notation: Arguments, tool: EnforcedTool) -> str:
    """Return the rule for a tool's arguments. Raises TooComplexError if its schema cannot be expressed."""
    builder: _Builder
    match notation:
        case JsonArguments():
            builder = _JsonBuilder(rules, tool, notation)
        case PythonArguments():
            builder = _PythonBuilder(rules, tool)
        case GemmaArguments():
            builder = _GemmaBuilder(rules, tool, notation)
        case TaggedArguments():
            builder = _TaggedBuilder(rules, tool, notation)
    grammar = tool.tool.input_grammar
    if grammar and grammar.syntax == "lark":
        member = builder.custom_member(lexeme(builder.key(CUSTOM_INPUT)), grammar.definition)
        return rules.choice([f"{builder.opener} {member} {builder.closer}"])
    if not tool.objects:
        raise TooComplexError
    try:
        return rules.choice([builder.object(option) for option in tool.objects])
    except RecursionError:
        raise TooComplexError from None


class _Builder(ABC):
    """What all notations share: an object is an opener, its members with separators between them, and a closer."""

    opener = NOTHING
    separator = NOTHING
    closer = NOTHING

    def __init__(self, rules: Rules, tool: EnforcedTool) -> None:
        self._rules = rules
        self._tool = tool.tool
        self._definitions = tool.schema.definitions

    def object(self, option: Json) -> str:
        if "enum" in option:
            return self._rules.choice([self.object(_schema_of(value)) for value in option["enum"]])
        for keyword in ("minProperties", "maxProperties"):
            if keyword in option:
                self._skip(keyword)
        properties = self._as_written(listed_properties(option))
        required = set(option.get("required", ()))
        members = []
        for key, schema in properties.items():
            if self._options(schema):
                members.append(Member(self._member(lexeme(self.key(key)), schema), key in required))
            elif key in required:
                raise TooComplexError

        unlisted = [
            (for_whole_text(pattern), schema) for pattern, schema in option.get("patternProperties", {}).items()
        ]
        taken = [*map(re.escape, properties), *(pattern for pattern, _ in unlisted)]
        extras = [self._extra(pattern, list(map(re.escape, properties)), schema) for pattern, schema in unlisted]
        if (others := extra_properties(option)) is not None:
            extras.append(self._extra(_UNLISTED_KEY, taken, others))
        return f"{self.opener} {members_rule(self._rules, members, extras, self.separator)} {self.closer}"

    def key(self, key: str) -> str:
        """Return the pattern for a listed key."""
        if not key or "=" in key or "\n" in key:  # Without quotes, the parser could not tell where it ends.
            raise TooComplexError
        return re.escape(key)

    @abstractmethod
    def custom_member(self, key: str, definition: str) -> str:
        """Return the rule for a key with a string that follows a Lark grammar."""

    @abstractmethod
    def _member(self, key: str, schema: Json) -> str:
        """Return the rule for a key, which is a terminal, with its value."""

    def _extra(self, pattern: str, taken: list[str], schema: Json) -> str:
        parts = [lexeme(_UNLISTED_KEY), lexeme(pattern)]
        if taken:
            parts.append("~" + lexeme("|".join(taken)))
        return self._member(self._rules.terminal(" & ".join(dict.fromkeys(parts))), schema)

    def _as_written(self, properties: dict[str, Json]) -> dict[str, Json]:
        """Return an object's properties as this notation can write them."""
        return properties

    def _options(self, schema: Json) -> list[Json]:
        return alternatives(schema, self._definitions)

    def _json(self, schema: Json) -> str:
        return self._rules.json(schema, self._definitions, COMPACT_OR_SPACED_JSON)

    def _raw_string(self, option: Json, *arguments: Any) -> str:
        if "format" in option and option["format"] not in FORMAT_PATTERNS:
            self._skip(f"format: {option['format']}")
        return raw_string(self._rules, option, *arguments)

    def _skip(self, keyword: str) -> None:
        if self._tool.strict:
            raise unenforceable(f"In tools[{self._tool.name}].parameters, `{keyword}`", " in this model's format")


class _JsonBuilder(_Builder):
    opener = literal("{")
    closer = literal("}")

    def __init__(self, rules: Rules, tool: EnforcedTool, spacing: JsonArguments) -> None:
        super().__init__(rules, tool)
        self._spacing = spacing
        self.separator = lexeme(spacing.comma)

    def object(self, option: Json) -> str:
        if option.keys() & {"enum", "minProperties", "maxProperties"} or "properties" not in option:
            return self._json(option)
        return super().object(option)

    def key(self, key: str) -> str:
        return re.escape(write_json(key)[1:-1])

    def custom_member(self, key: str, definition: str) -> str:
        return f"{self._quoted(key)} {_quoted_custom_input(self._rules, definition)}"

    def _member(self, key: str, schema: Json) -> str:
        return self._rules.choice([f"{self._quoted(key)} {self._json(schema)}"])

    def _quoted(self, key: str) -> str:
        return self._rules.terminal(f"""{literal('"')} {key} {lexeme('"' + self._spacing.colon)}""")

    def _json(self, schema: Json) -> str:
        return self._rules.json(schema, self._definitions, self._spacing)


class _PythonBuilder(_Builder):
    opener = literal("(")
    separator = literal(", ")
    closer = literal(")")

    def custom_member(self, key: str, definition: str) -> str:
        return f'{key} "=" {_quoted_custom_input(self._rules, definition)}'

    def _member(self, key: str, schema: Json) -> str:
        options = with_types(self._options(schema))
        values = [self._json(schema), *map(literal, constant_words(options))]
        for option in options:
            if is_any_string(option) and "format" not in option:
                values.append(lexeme(_SINGLE_QUOTED))
            elif option["type"] == "string":
                values += [literal(f"'{text}'") for text in option.get("enum", ()) if _PLAIN_KEY.fullmatch(text)]
        name = self._rules.terminal(f'{key} "="')
        return self._rules.choice([f"{name} {self._rules.choice(values)}"])


class _GemmaBuilder(_Builder):
    opener = literal("{")
    separator = literal(",")
    closer = literal("}")

    def __init__(self, rules: Rules, tool: EnforcedTool, notation: GemmaArguments) -> None:
        super().__init__(rules, tool)
        self._quote = notation.quote
        self._rules_by_schema: dict[str, str] = {}

    def key(self, key: str) -> str:
        return re.escape(key if _PLAIN_KEY.fullmatch(key) else self._quote + key + self._quote)

    def custom_member(self, key: str, definition: str) -> str:
        text = self._rules.choice([custom_input.as_written(definition)])
        return f'{key} ":" {literal(self._quote)} {text} {literal(self._quote)}'

    def _as_written(self, properties: dict[str, Json]) -> dict[str, Json]:
        """The template sorts keys, so the model does too."""
        return {key: properties[key] for key in sorted(properties, key=str.lower)}

    def _member(self, key: str, schema: Json) -> str:
        name = self._rules.terminal(f'{key} ":"')
        return self._rules.choice([f"{name} {self._value(schema)}"])

    def _value(self, schema: Json) -> str:
        identity = json.dumps(schema)
        if identity not in self._rules_by_schema:
            # The name comes first, since the schema may refer to itself.
            name = self._rules_by_schema[identity] = self._rules.new_name()
            options = with_types(self._options(schema))
            if not options:
                raise TooComplexError
            self._rules.define(name, [self._option(option) for option in options])
        return self._rules_by_schema[identity]

    def _option(self, option: Json) -> str:
        match option["type"]:
            case "string":
                return f"{literal(self._quote)} {self._raw_string(option, self._quote)}"
            case "boolean" | "null":
                return self._rules.choice(map(literal, constant_words([option])))
            case "object":
                return self.object(option)
            case "array":
                return self._array(option)
        return self._json(option)

    def _array(self, option: Json) -> str:
        if "enum" in option:
            return self._rules.choice([self._array(_schema_of(value)) for value in option["enum"]])
        fewest = option.get("minItems", 0)
        most = option.get("maxItems")
        leading = option.get("prefixItems", [])[:most]
        items = option.get("items", {})

        # The rule is built from its end: first the items of one schema, then each leading item before those.
        rest = NOTHING
        if self._options(items) and most != len(leading):
            item = self._value(items)
            further = f"{max(0, fewest - len(leading) - 1)},{'' if most is None else most - len(leading) - 1}"
            rest = item if further == "0,0" else f'{item} ("," {item}){{{further}}}'
            rest = self._from_item(len(leading), rest, fewest)
        for index in reversed(range(len(leading))):
            rest = self._from_item(index, f"{self._value(leading[index])} {rest}", fewest)
        return f'"[" {rest} "]"'

    def _from_item(self, index: int, items: str, fewest: int) -> str:
        """Return the rule for an array's items from `index` on."""
        options = [f'"," {items}' if index else items]
        if index >= fewest:
            options.append(NOTHING)
        return self._rules.choice(options)


class _TaggedBuilder(_Builder):
    def __init__(self, rules: Rules, tool: EnforcedTool, tags: TaggedArguments) -> None:
        super().__init__(rules, tool)
        self._tags = tags
        self._enforced = tool
        self._value_closer = lexeme(f"(?:{re.escape(tags.line_break)})?{re.escape(tags.value_closer)}")

    def custom_member(self, key: str, definition: str) -> str:
        text = self._rules.choice([custom_input.as_written(definition)])
        closer = literal(self._tags.line_break + self._tags.value_closer)
        return f"{self._opening_tag(key, 'string')} {text} {closer}"

    def _as_written(self, properties: dict[str, Json]) -> dict[str, Json]:
        """The parser types a value by its key alone, even if the arguments' alternatives disagree about that key."""
        if self._tags.type_labels or len(self._enforced.objects) == 1:
            return properties
        written = dict(properties)
        for key, schema in properties.items():
            options = self._enforced.argument_options(key)
            types = {option.get("type") for option in options}
            own_types = {option.get("type") for option in self._options(schema)}
            if own_types and own_types != types and types & {"string", None}:
                self._skip(f"anyOf, with several types for {key}")
                written[key] = {"anyOf": options}
        return written

    def _member(self, key: str, schema: Json) -> str:
        options = self._options(schema)
        if self._tags.type_labels:
            elements = [f"{self._opening_tag(key, one['type'])} {self._value([one])}" for one in with_types(options)]
            return self._rules.choice(elements)
        value = self._value(options if all(options) else [{"type": "string"}])
        return self._rules.choice([f"{self._opening_tag(key, '')} {value}"])

    def _opening_tag(self, key: str, type_name: str) -> str:
        tags = self._tags
        after_key = tags.after_key.replace("TYPE", tags.type_labels.get(type_name, ""))
        # All keys share the first lexeme, or else hundreds of them would exhaust llguidance's lexer.
        return f"{lexeme(tags.before_key)} {self._rules.terminal(f'{key} {lexeme(after_key)}')}"

    def _value(self, options: list[Json]) -> str:
        """Return the rule for a value and its closer. It offers only what the parser will give the right type."""
        tags = self._tags
        has_free_string = any(option["type"] == "string" and "enum" not in option for option in options)
        values = [self._rules.terminal(f"{literal(word)} {self._value_closer}") for word in constant_words(options)]
        for option in options:
            is_hidden_by_string = has_free_string and option["type"] in ("integer", "number")
            if option["type"] == "string":
                values.append(self._raw_string(option, tags.value_closer, tags.line_break, container_starts(options)))
            elif option["type"] not in _CONSTANT_TYPES and not is_hidden_by_string:
                values.append(f"{self._json(option)} {self._value_closer}")
        return self._rules.choice(values)


def _quoted_custom_input(rules: Rules, definition: str) -> str:
    quote = literal('"')
    return f"{quote} {rules.choice([custom_input.in_json_string(definition)])} {quote}"


def _schema_of(value: list[Any] | Json) -> Json:
    """Return a schema that only this array or object fits."""
    if isinstance(value, list):
        return {"prefixItems": [{"enum": [item]} for item in value], "minItems": len(value), "maxItems": len(value)}
    return {"properties": {key: {"enum": [item]} for key, item in value.items()}, "required": list(value)}
