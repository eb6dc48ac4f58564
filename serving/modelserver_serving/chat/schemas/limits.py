"""Refuses JSON schemas that would take too much time or memory to compile into a grammar."""

from collections.abc import Iterable
from typing import Any

from modelserver_core.protocol.errors import RequestError
from modelserver_serving.chat.request import Conversation

# llguidance's JSON parser goes no deeper.
MAX_DEPTH = 127
# The time to compile an object grows with the square of its optional properties.
MAX_PROPERTIES_OF_ONE_OBJECT = 1000
MAX_PROPERTIES = 10_000
MAX_CHARACTERS = 500_000


def check_tool_schemas(conversation: Conversation) -> bool:
    """Return whether all schemas fit in one grammar. Raises RequestError if those that must be enforced do not."""
    tools = conversation.callable_tools
    answer_schemas = [] if conversation.answer_schema is None else [conversation.answer_schema]
    try:
        check_schemas([*answer_schemas, *(tool.parameters for tool in tools)])
    except RequestError:
        if conversation.tool_choice.mode == "required":
            raise
        check_schemas([*answer_schemas, *(tool.parameters for tool in tools if tool.strict)])
        return False
    return True


def check_schemas(schemas: Iterable[dict[str, Any]]) -> None:
    """Raise RequestError, which names the limit, if the schemas of one grammar pass one between them."""
    properties = 0
    characters = 0
    pending: list[tuple[str, Any, int]] = [("", schema, 1) for schema in schemas]
    while pending:
        key, value, depth = pending.pop()
        if isinstance(value, dict | list):
            if depth > MAX_DEPTH:
                raise _past_limit(f"{MAX_DEPTH} levels of nesting, of which an object with `properties` takes two")
            characters += len(value)
        elif isinstance(value, str) and key != "description":
            characters += len(value)
        characters += len(key)
        if characters > MAX_CHARACTERS:
            raise _past_limit(f"{MAX_CHARACTERS} characters, not counting descriptions")

        if isinstance(value, list):
            pending += [("", item, depth + 1) for item in value]
        elif isinstance(value, dict):
            pending += [(name, item, depth + 1) for name, item in value.items()]
            if key == "properties":
                properties += len(value)
                _check_properties(len(value), properties)


def _check_properties(of_one_object: int, in_all: int) -> None:
    if of_one_object > MAX_PROPERTIES_OF_ONE_OBJECT:
        raise _past_limit(f"{MAX_PROPERTIES_OF_ONE_OBJECT} properties in one object")
    if in_all > MAX_PROPERTIES:
        raise _past_limit(f"{MAX_PROPERTIES} properties in all")


def _past_limit(limit: str) -> RequestError:
    return RequestError(f"A JSON schema that is enforced may have at most {limit}.", "invalid_json_schema")
