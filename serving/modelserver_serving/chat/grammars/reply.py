"""The grammar of a whole reply, made from its layout."""

import re
from collections.abc import Sequence

from modelserver_core.protocol.errors import RequestError
from modelserver_serving.chat.formats.format import Format
from modelserver_serving.chat.formats.syntax import SPACE, JsonArguments
from modelserver_serving.chat.grammars.arguments import arguments_rule
from modelserver_serving.chat.grammars.lark import NOTHING, Rules, lexeme, literal
from modelserver_serving.chat.layout import CallStart, Layout, State, StateName
from modelserver_serving.chat.schemas.alternatives import TooComplexError
from modelserver_serving.chat.schemas.limits import check_schemas
from modelserver_serving.chat.schemas.patterns import ANY_TEXT
from modelserver_serving.chat.schemas.simplify import IMPOSSIBLE, Json, Schema, simplify
from modelserver_serving.chat.schemas.tools import EnforcedTool

# A schema with one of these keywords may need keys that its `properties` do not list.
_EXTRA_KEY_KEYWORDS = {"additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "$ref"}


def reply_grammar(
    layout: Layout, first: StateName, reply_format: Format, tools: Sequence[EnforcedTool], answer: Schema | None
) -> str:
    """Return the grammar of a reply that begins in the state `first`. Raises RequestError for a tool's schema."""
    builder = _ReplyBuilder(layout, reply_format, tools, answer)
    return builder.rules.text(start=builder.state(first))


def tool_grammar(reply_format: Format, tool: EnforcedTool) -> str:
    """Return the grammar of one tool's arguments, by which to find out whether they compile."""
    rules = Rules()
    return rules.text(start=_arguments(rules, reply_format, tool))


def json_grammar(answer: Schema) -> str:
    """Return the grammar of a text that is only JSON."""
    rules = Rules()
    return rules.text(start=_answer(rules, answer))


def answer_schema(document: Json, strict: bool) -> Schema:
    """Return what is enforced of an answer's schema. Raises RequestError if it is malformed or past a limit."""
    check_schemas([document])
    return simplify(document, "schema", strict=strict)


class _ReplyBuilder:
    def __init__(
        self, layout: Layout, reply_format: Format, tools: Sequence[EnforcedTool], answer: Schema | None
    ) -> None:
        self.rules = Rules()
        self._layout = layout
        self._format = reply_format
        self._syntax = reply_format.calls
        self._answer = answer
        self._has_free_text = "text" in layout
        self._state_rules: dict[StateName, str] = {}
        self._rests_of_calls = {enforced.tool.name: self._rest_of_call(enforced) for enforced in tools}
        """For each tool, the rule for what follows its name."""

    def state(self, name: StateName) -> str:
        """Return the rule for the rest of the reply, from this state on."""
        if name not in self._state_rules:
            self._state_rules[name] = self.rules.new_name()
            self.rules.define(self._state_rules[name], self._options(self._layout[name]))
        return self._state_rules[name]

    def _options(self, state: State) -> list[str]:
        if state.content == "json":
            assert self._answer is not None
            return [_answer(self.rules, self._answer)]

        before = ANY_TEXT
        if state.content == "space":
            before = r"\s*" if self._has_free_text else self._space_in(state)
        options = [
            f"{self._up_to(before + re.escape(marker))} {self.state(target)}" for marker, target in state.transitions
        ]
        options += [f"{self._calls(before, start)} {self.state('called')}" for start in state.call_starts]
        if state.otherwise:
            space = NOTHING if self._has_free_text else lexeme(before)
            options.append(f"{space} {self.state(state.otherwise)}")
        elif state.may_end:
            options.append(lexeme(before))
        return options

    def _space_in(self, state: State) -> str:
        """A constrained reply starts without whitespace, unless the model may be about to reason."""
        may_reason = any(target == "reasoning" for _, target in state.transitions)
        return "" if state is self._layout["start"] and not may_reason else SPACE

    def _up_to(self, pattern: str) -> str:
        return self.rules.lazy(lexeme(pattern))

    def _calls(self, before: str, start: CallStart) -> str:
        """Return the rule for the text up to a tool call, for that call, and for the others in its section."""
        syntax = self._syntax
        any_call = self.rules.choice(
            f"{lexeme(re.escape(name) + syntax.name_closer)} {rest}" for name, rest in self._rests_of_calls.items()
        )
        if start.is_bare:
            first_call = self.rules.choice(
                f"{self._bare_name(before, start, name)} {rest}" for name, rest in self._rests_of_calls.items()
            )
        else:
            first_call = f"{self._up_to(before + start.trigger)} {lexeme(start.before_name)} {any_call}"
        more_calls = ""
        if syntax.separator is not None:
            more_calls = f"({lexeme(syntax.separator + syntax.before_name)} {any_call})*"
        return f"{first_call} {more_calls} {lexeme(syntax.closer)}"

    def _bare_name(self, before: str, start: CallStart, name: str) -> str:
        if self._format.bare_json and self._answer is not None:
            # The lexer never goes back, so the call must be cut into the same lexemes as an answer that starts alike.
            return " ".join([lexeme(before), *map(literal, ("{", '"name"', ": ", f'"{name}"'))])
        return self._up_to(before + start.trigger + re.escape(name) + self._syntax.name_closer)

    def _rest_of_call(self, tool: EnforcedTool) -> str:
        arguments = _arguments(self.rules, self._format, tool)
        return self.rules.choice(
            [f"{lexeme(self._syntax.before_arguments)} {arguments} {lexeme(self._syntax.after_arguments)}"]
        )


def _arguments(rules: Rules, reply_format: Format, tool: EnforcedTool) -> str:
    try:
        return arguments_rule(rules, reply_format.calls.arguments, tool)
    except TooComplexError:
        message = "The JSON schema cannot be enforced: it is contradictory, endless, or has too many alternatives."
        raise RequestError(message, "invalid_json_schema") from None


def _answer(rules: Rules, answer: Schema) -> str:
    root = answer.root
    if _lists_all_keys(root):
        # JSON Schema allows unlisted keys by default, but nobody who lists properties wants made-up ones.
        root = root | {"additionalProperties": IMPOSSIBLE}
    return rules.json(root, answer.definitions, JsonArguments())


def _lists_all_keys(schema: Json) -> bool:
    """Return whether the schema's `properties` include every key that an object may need."""
    if "properties" not in schema or _EXTRA_KEY_KEYWORDS & schema.keys():
        return False
    return all(key in schema["properties"] for key in schema.get("required", ()))
