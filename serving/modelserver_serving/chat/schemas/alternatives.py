"""Flattens a simplified schema into alternatives that each have one type, and no `$ref`, `anyOf` or `allOf`."""

from typing import Any

from modelserver_serving.chat.schemas.simplify import IMPOSSIBLE, REFERENCE_PREFIX, TYPES, Json

_MAX_ALTERNATIVES = 512
_MAX_STEPS = 20_000
_MAX_DEPTH = 32
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
# Schemas often leave out the type where another keyword makes it plain.
_TYPES_BY_KEYWORD = {
    **dict.fromkeys(("properties", "required", "additionalProperties", "patternProperties"), "object"),
    **dict.fromkeys(("items", "prefixItems", "minItems", "maxItems"), "array"),
    **dict.fromkeys(("pattern", "format", "minLength", "maxLength"), "string"),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), "number"),
}


class TooComplexError(Exception):
    """A schema has too many alternatives, or refers to itself without end."""


def alternatives(schema: Json, definitions: dict[str, Json]) -> list[Json]:
    """Return a schema for each kind of value that is allowed. One without a `type` allows every value."""
    flattened = _Flattener(definitions).flatten(schema, depth=0)
    return [typed for alternative in flattened for typed in _split_by_type(alternative)]


def with_types(options: list[Json]) -> list[Json]:
    """Replace an alternative that allows every value by one for each type."""
    if all(options):
        return options
    return [{"type": name} for name in TYPES if name != "integer"]


def extra_properties(option: Json) -> Json | None:
    """Return the schema of the properties that an object may have beyond those listed, or None if it may have none.

    JSON Schema allows any by default, but nobody who lists properties wants made-up ones.
    """
    lists_keys = "properties" in option or "patternProperties" in option
    extra: Json = option.get("additionalProperties", IMPOSSIBLE if lists_keys else {})
    return None if extra == IMPOSSIBLE else extra


def listed_properties(option: Json) -> dict[str, Json]:
    """Return an object's properties, with those that it requires and does not describe."""
    described = option.get("properties", {})
    undescribed = [key for key in option.get("required", ()) if key not in described]
    return {**described, **dict.fromkeys(undescribed, extra_properties(option) or {})}


class _Flattener:
    def __init__(self, definitions: dict[str, Json]) -> None:
        self._definitions = definitions
        self._steps = 0

    def flatten(self, schema: Json, depth: int) -> list[Json]:
        if depth > _MAX_DEPTH:
            raise TooComplexError
        factors = [self.flatten(part, depth + 1) for part in schema.get("allOf", ())]
        if "$ref" in schema:
            factors.append(self.flatten(self._definitions[schema["$ref"].removeprefix(REFERENCE_PREFIX)], depth + 1))
        if "anyOf" in schema:
            factors.append([option for part in schema["anyOf"] for option in self.flatten(part, depth + 1)])

        options = [{key: value for key, value in schema.items() if key not in ("allOf", "anyOf", "$ref")}]
        for factor in factors:
            self._steps += 1 + len(options) * len(factor)
            if len(options) * len(factor) > _MAX_ALTERNATIVES or self._steps > _MAX_STEPS:
                raise TooComplexError
            options = [_intersect(first, second) for first in options for second in factor]
        return options


def _intersect(first: Json, second: Json) -> Json:
    """Return a schema for the values that fit both."""
    both = first | second
    for keyword in first.keys() & second.keys():
        both[keyword] = _intersect_keyword(keyword, first[keyword], second[keyword])
    return both


def _intersect_keyword(keyword: str, first: Any, second: Any) -> Any:
    if first == second:
        return first
    match keyword:
        case "type":
            return [name for name in TYPES if _allows_type(first, name) and _allows_type(second, name)]
        case "enum":
            allowed = set(map(repr, second))
            return [value for value in first if repr(value) in allowed]
        case "required":
            return list(dict.fromkeys(first + second))
        case "properties":
            shared = {key: {"allOf": [first[key], second[key]]} for key in first if key in second}
            return first | second | shared
        case "items" | "additionalProperties":
            return IMPOSSIBLE if IMPOSSIBLE in (first, second) else {"allOf": [first, second]}
    if "min" in keyword.lower():
        return max(first, second)
    if "max" in keyword.lower():
        return min(first, second)
    raise TooComplexError


def _allows_type(declared: str | list[str], name: str) -> bool:
    names = [declared] if isinstance(declared, str) else declared
    return name in names or (name == "integer" and "number" in names)


def _split_by_type(schema: Json) -> list[Json]:
    if "enum" in schema:
        values_by_type: dict[str, list[Any]] = {}
        for value in schema["enum"]:
            values_by_type.setdefault(_TYPE_NAMES.get(type(value), "null"), []).append(value)
        declared = schema.get("type", list(TYPES))
        return [
            {"type": name, "enum": values} for name, values in values_by_type.items() if _allows_type(declared, name)
        ]
    if "type" in schema:
        names = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
    else:
        names = [_TYPES_BY_KEYWORD[keyword] for keyword in schema if keyword in _TYPES_BY_KEYWORD]
        if not names:
            return [{}]
    return [schema | {"type": name} for name in dict.fromkeys(names)]
