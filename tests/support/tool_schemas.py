"""Tool schemas as Pydantic and Zod emit them."""

import datetime
import enum
import uuid
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from modelserver_serving.chat.request import Tool


class Unit(enum.StrEnum):
    CELSIUS = "celsius"
    VERSION = "1.10"


class Stop(BaseModel):
    model_config = ConfigDict(extra="forbid")
    town: str = Field(min_length=1, max_length=12)
    nights: int = Field(1, ge=0, le=30)


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]
    is_good: bool = True


class Plan(BaseModel):
    """Plans a trip."""

    stops: list[Stop] = Field(min_length=1, max_length=3)
    unit: Unit = Unit.CELSIUS
    start: datetime.date
    note: str | None = None
    pet: Annotated[Cat | Dog, Field(discriminator="kind")] | None = None
    position: tuple[float, float] | None = None


class Record(BaseModel):
    """Stores a record."""

    id: uuid.UUID
    level: Literal[1, 2, "top"]
    labels: dict[str, int] = {}
    by_unit: dict[Unit, bool] = {}
    code: str = Field("AB-1", pattern=r"^[A-Z]{2}-\d{1,3}$")
    paths: str | list[str] = ""
    anything: Any = None


class Tree(BaseModel):
    """Draws a tree."""

    name: str
    children: list["Tree"] = Field([], max_length=2)


class Order(BaseModel):
    """Places an order."""

    price: Decimal
    tags: set[str] = set()


_SAFE_INTEGER = 2**53 - 1
_ZOD_SEARCH = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "pattern": {"type": "string", "description": "What to look for."},
        "-n": {"default": False, "type": "boolean"},
        "limit": {"type": "integer", "exclusiveMinimum": 0, "maximum": _SAFE_INTEGER},
        "mode": {"type": "string", "enum": ["content", "count"]},
        "env": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "string"}},
        "after": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "version": {"type": "number", "const": 2},
    },
    "required": ["pattern"],
    "additionalProperties": False,
}
_ZOD_3_COPY = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "from": {"type": "string", "maxLength": 8},
        "to": {"$ref": "#/properties/from"},
        "retries": {"anyOf": [{"not": {}}, {"type": ["integer", "null"]}]},
    },
    "required": ["from", "to"],
    "additionalProperties": False,
}
_ZOD_UNION = {
    "anyOf": [
        {"type": "object", "properties": {"id": {"type": "integer"}}, "required": ["id"]},
        {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
    ]
}
_ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
_ZOD_MAIL = {
    "type": "object",
    "properties": {"to": {"type": "string", "format": "email", "pattern": _ZOD_EMAIL}},
    "required": ["to"],
}


def _pydantic_tool(model):
    return Tool(model.__name__.lower(), model.__doc__, model.model_json_schema())


ENFORCEABLE_TOOLS = [
    *map(_pydantic_tool, (Plan, Record, Tree)),
    Tool("search", "Searches files.", _ZOD_SEARCH),
    Tool("search_all", "Has a name that starts with another's."),
    Tool("fs.copy", "Copies a file.", _ZOD_3_COPY),
    Tool("find-user", "Finds a user.", _ZOD_UNION),
]
LOOSENED_TOOLS = [_pydantic_tool(Order), Tool("mail", "Sends mail.", _ZOD_MAIL)]
"""These have `uniqueItems` and look-aheads."""
