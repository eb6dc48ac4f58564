"""Reduces a client's JSON schema to the keywords that a grammar can enforce."""

import math
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from modelserver_core.protocol.errors import RequestError
from modelserver_serving.chat.schemas.formats import FORMAT_PATTERNS
from modelserver_serving.chat.schemas.patterns import without_assertions

Json = dict[str, Any]

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
IMPOSSIBLE: Json = {"enum": []}
REFERENCE_PREFIX = "#/$defs/"

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_LIMITS_ON_VALUES = (*_BOUNDS, *_COUNTS, "pattern", "format", "patternProperties", "propertyNames")
_FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_UNENFORCEABLE = (
    *("uniqueItems", "contains", "not", "if", "$dynamicRef"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
)
_MAX_PATH_CHARACTERS = 300


@dataclass(frozen=True)
class Schema:
    """A schema without annotations. Every part of it is an object, and every `$ref` names one of `definitions`."""

    root: Json
    definitions: dict[str, Json]


def simplify(
    document: Json, path: str, *, strict: bool, forgives_errors: bool = False, types_only: bool = False
) -> Schema:
    """Return what can be enforced of a schema. Errors name the field at fault, starting from `path`.

    With `strict`, a keyword that cannot be enforced is an error, and otherwise it is dropped. `forgives_errors` also
    drops keywords that are malformed, and `types_only` all limits on values, such as patterns and ranges.
    """
    simplifier = _Simplifier(document, path, strict, forgives_errors, types_only)
    root = simplifier.simplify(document, path)
    return Schema(root, simplifier.simplify_definitions())


def unenforceable(path: str, cause: str = "") -> RequestError:
    """Return the error for a part of a strict schema."""
    message = f"{path[:_MAX_PATH_CHARACTERS]} cannot be enforced{cause}: remove it, or set `strict` to false."
    return RequestError(message, "invalid_json_schema")


class _Simplifier:
    def __init__(self, document: Json, path: str, strict: bool, forgives_errors: bool, types_only: bool) -> None:
        self._document = document
        self._path = path
        self._strict = strict
        self._forgives_errors = forgives_errors
        self._types_only = types_only
        self._names_by_pointer: dict[str, str] = {}
        self._unvisited_pointers: list[str] = []

    def simplify(self, schema: Any, path: str) -> Json:
        if schema is False or (isinstance(schema, dict) and schema.get("not") in ({}, True)):
            return IMPOSSIBLE
        if not isinstance(schema, dict):
            return {} if schema is True else self._malformed(path, "a schema")
        simplified: Json = {}
        for keyword, value in _in_current_draft(schema).items():
            if not (self._types_only and keyword in _LIMITS_ON_VALUES):
                simplified |= self._keyword(keyword, value, f"{path}.{keyword}")
        if "propertyNames" in schema and not self._types_only:
            simplified |= self._property_names(schema["propertyNames"], simplified, f"{path}.propertyNames")
        if simplified.get("format") in ("date", "date-time") and "pattern" not in simplified:
            # llguidance's own dates have a 29 February in every year.
            simplified["pattern"] = f"^{FORMAT_PATTERNS[simplified.pop('format')]}$"
        has_optional_properties = simplified.get("properties", {}).keys() - set(simplified.get("required", ()))
        for keyword in ("minProperties", "maxProperties"):
            if has_optional_properties and simplified.pop(keyword, None):
                self._unenforceable(f"{path}.{keyword}", " beside optional properties")
        return simplified

    def simplify_definitions(self) -> dict[str, Json]:
        """Simplify whatever has been referred to, and what that refers to in turn."""
        definitions = {}
        while self._unvisited_pointers:
            pointer = self._unvisited_pointers.pop()
            path = self._path + pointer.removeprefix("#").replace("/", ".")
            definitions[self._names_by_pointer[pointer]] = self.simplify(self._follow(pointer), path)
        return definitions

    def _keyword(self, keyword: str, value: Any, path: str) -> Json:
        """Return what stands for one keyword in the simplified schema."""
        if keyword in _UNENFORCEABLE:
            is_no_limit = value is (keyword != "uniqueItems")
            return {} if is_no_limit else self._unenforceable(path)
        if expected := _expected_form(keyword, value):
            return self._malformed(path, expected)
        match keyword:
            case "properties" | "patternProperties":
                return {keyword: {key: self.simplify(item, f"{path}.{key}") for key, item in value.items()}}
            case "items" | "additionalProperties":
                return {keyword: self.simplify(value, path)}
            case "anyOf" | "allOf" | "prefixItems":
                return {keyword: [self.simplify(item, f"{path}.{index}") for index, item in enumerate(value)]}
            case "$ref":
                return self._reference(value, path)
            case "pattern":
                if without_assertions(value) != value:
                    self._unenforceable(path, ", since it has a look-around, a word boundary or a backreference")
                return {keyword: without_assertions(value)}
            case "format":
                return {keyword: value} if value in _FORMATS else {}
            case "const":
                return {"enum": [value]}
        if keyword in _COUNTS:
            return {keyword: int(value)}
        return {keyword: value} if keyword in ("type", "enum", "required", *_BOUNDS) else {}

    def _reference(self, pointer: str, path: str) -> Json:
        if self._follow(pointer) is None:
            return self._malformed(path, "a pointer into the same schema, such as #/$defs/Name")
        if pointer not in self._names_by_pointer:
            self._names_by_pointer[pointer] = f"d{len(self._names_by_pointer)}"
            self._unvisited_pointers.append(pointer)
        return {"$ref": REFERENCE_PREFIX + self._names_by_pointer[pointer]}

    def _follow(self, pointer: str) -> Any:
        """Return what a JSON pointer leads to, or None."""
        start, *steps = unquote(pointer).split("/")
        target: Any = self._document if start == "#" else None
        for step in steps:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            if not isinstance(target, dict):
                return None
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        return target

    def _property_names(self, names: Any, simplified: Json, path: str) -> Json:
        """Express the limits on a map's keys, as Zod and Pydantic write them, by keywords that can be enforced."""
        if isinstance(names, dict) and isinstance(names.get("$ref"), str):
            names = self._follow(names["$ref"])
        if isinstance(names, dict):
            names = {keyword: value for keyword, value in names.items() if keyword not in ("type", "propertyNames")}
        limits = self.simplify(names, path)
        if not limits:
            return {}
        values = simplified.get("additionalProperties", {})
        is_map = not simplified.keys() & {"properties", "patternProperties"}
        if is_map and limits.keys() == {"enum"}:
            keys = [key for key in limits["enum"] if isinstance(key, str)]
            return {"properties": dict.fromkeys(keys, values), "additionalProperties": IMPOSSIBLE}
        if is_map and limits.keys() == {"pattern"}:
            return {"patternProperties": {limits["pattern"]: values}, "additionalProperties": IMPOSSIBLE}
        return self._unenforceable(path)

    def _unenforceable(self, path: str, cause: str = "") -> Json:
        if self._strict:
            raise unenforceable(path, cause)
        return {}

    def _malformed(self, path: str, expected: str) -> Json:
        if self._strict or not self._forgives_errors:
            raise RequestError(f"{path[:_MAX_PATH_CHARACTERS]} must be {expected}.", "invalid_json_schema")
        return {}


def _in_current_draft(schema: Json) -> Json:
    """Respell the keywords of older drafts, and take `oneOf` as `anyOf`: a grammar cannot count matches."""
    schema = dict(schema)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if "oneOf" in schema and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("oneOf")
    elif "oneOf" in schema and isinstance(schema.get("allOf", []), list):
        schema["allOf"] = [*schema.get("allOf", []), {"anyOf": schema.pop("oneOf")}]
    return schema


def _expected_form(keyword: str, value: Any) -> str | None:
    """Return what the keyword's value must be, if it is something else."""
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    if keyword in _BOUNDS and not is_number:
        return "a finite number"
    if keyword in _COUNTS and not (is_number and value >= 0):
        return "a count"
    if keyword in ("pattern", "$ref") and not isinstance(value, str):
        return "a string"
    if keyword in ("properties", "patternProperties") and not isinstance(value, dict):
        return "an object"
    if keyword in ("anyOf", "allOf", "prefixItems", "enum", "required") and not isinstance(value, list):
        return "an array"
    if keyword == "required" and not all(isinstance(key, str) for key in value):
        return "an array of strings"
    if keyword == "type" and not all(name in TYPES for name in (value if isinstance(value, list) else [value])):
        return "one of " + ", ".join(TYPES)
    return None
