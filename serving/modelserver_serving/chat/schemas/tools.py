"""Decides how far each tool's schema is enforced."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from modelserver_serving.chat.request import Tool
from modelserver_serving.chat.schemas.alternatives import alternatives, extra_properties, listed_properties
from modelserver_serving.chat.schemas.simplify import Json, Schema, simplify

Loosening = Literal["types", "name"]
"""What is still enforced of a tool whose whole schema does not compile."""

_ANY_ARGUMENTS = Schema({"type": "object"}, {})


@dataclass(frozen=True)
class EnforcedTool:
    """A tool, with the schema that its arguments are held to."""

    tool: Tool
    schema: Schema

    @cached_property
    def objects(self) -> list[Json]:
        """The forms that the arguments may take."""
        return alternatives({"type": "object", "allOf": [self.schema.root]}, self.schema.definitions)

    def argument_options(self, key: str) -> list[Json]:
        """Return the alternatives of one argument."""
        schemas = [listed_properties(option).get(key) for option in self.objects]
        if all(schema is None for schema in schemas):
            schemas = [extra_properties(option) for option in self.objects]
            schemas += [schema for option in self.objects for schema in option.get("patternProperties", {}).values()]
        known = [schema for schema in schemas if schema is not None]
        return alternatives({"anyOf": known or [{}]}, self.schema.definitions)


def enforce(tool: Tool, loosening: Loosening | None = None) -> EnforcedTool:
    """Raises RequestError if the tool is strict, and its schema cannot be enforced in full."""
    if loosening == "name":
        return EnforcedTool(tool, _ANY_ARGUMENTS)
    document = tool.parameters or {"properties": {}}
    path = f"tools[{tool.name}].parameters"
    schema = simplify(document, path, strict=tool.strict, forgives_errors=True, types_only=loosening == "types")
    return EnforcedTool(tool, schema)
