"""Twenty tools as Pydantic emits them, modelled on common APIs, with ten prompts for each."""

import datetime
import enum
import ipaddress
import uuid
from collections.abc import Iterator
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AnyUrl, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_snake


class Case(NamedTuple):
    prompt: str
    tools: list[dict[str, Any]]


class GetWeather(BaseModel):
    """Gets the forecast for a city."""

    city: str
    unit: Literal["celsius", "fahrenheit"] = "celsius"
    days: int = Field(1, ge=1, le=14)


class CreateEvent(BaseModel):
    """Adds an event to the calendar."""

    title: str = Field(max_length=40)
    start: datetime.datetime
    minutes: int = Field(30, gt=0, multiple_of=15)


class Grep(BaseModel):
    """Searches files for a pattern."""

    pattern: str
    path: str | None = None
    ignore_case: bool = Field(False, alias="-i")
    mode: Literal["content", "files", "count"] = "files"


class EditFile(BaseModel):
    """Replaces text in a file."""

    model_config = ConfigDict(extra="forbid")
    path: str
    old: str = Field(min_length=1)
    new: str


class Priority(enum.IntEnum):
    LOW = 1
    NORMAL = 2
    URGENT = 3


class OpenTicket(BaseModel):
    """Opens a ticket in the tracker."""

    project: str = Field(pattern=r"^[A-Z]{2,5}$")
    summary: str
    priority: Priority


class SendMail(BaseModel):
    """Sends an email."""

    to: list[Annotated[str, Field(json_schema_extra={"format": "email"})]] = Field(min_length=1, max_length=3)
    subject: str
    body: str = Field("", max_length=100)


class Line(BaseModel):
    product: str
    quantity: int = Field(ge=1)


class PlaceOrder(BaseModel):
    """Orders products."""

    lines: list[Line] = Field(min_length=1)
    deliver_on: datetime.date | None = None


class Refund(BaseModel):
    """Refunds a payment."""

    payment: uuid.UUID
    amount: Decimal
    currency: Literal["EUR", "USD"]


class ScaleDeployment(BaseModel):
    """Sets the replicas of a Kubernetes Deployment."""

    name: str = Field(pattern=r"^[a-z0-9]([-a-z0-9]{0,30}[a-z0-9])?$")
    replicas: int = Field(ge=0, le=100)
    labels: dict[str, str] = {}


class AllowTraffic(BaseModel):
    """Adds a firewall rule."""

    address: ipaddress.IPv4Address
    port: int = Field(ge=1, le=65535)
    protocol: Literal["tcp", "udp"]


class Circle(BaseModel):
    kind: Literal["circle"]
    radius: float = Field(gt=0)


class Square(BaseModel):
    kind: Literal["square"]
    side: float = Field(gt=0)


class DrawShape(BaseModel):
    """Draws a shape."""

    shape: Circle | Square = Field(discriminator="kind")
    colour: str = Field("#000000", pattern=r"^#[0-9a-f]{6}$")


class FindPlaces(BaseModel):
    """Finds places near a position."""

    position: tuple[float, float]
    query: str
    open_now: bool | None = None


class Condition(BaseModel):
    column: str
    operator: Literal["=", "<", ">"]
    value: str | int


class QueryTable(BaseModel):
    """Reads rows from a table."""

    table: str
    where: list[Condition] = []
    limit: int | None = Field(None, le=1000)


class HttpRequest(BaseModel):
    """Makes an HTTP request."""

    url: AnyUrl
    method: Literal["GET", "POST", "DELETE"]
    headers: dict[str, str] = {}


class Task(BaseModel):
    title: str
    subtasks: list["Task"] = Field([], max_length=2)


class AddTask(BaseModel):
    """Adds a task to the to-do list."""

    task: Task


class TagPhoto(BaseModel):
    """Tags a photo."""

    photo_id: int
    tags: set[str]


class SetThermostat(BaseModel):
    """Sets a room's temperature."""

    room: Literal["kitchen", "bedroom", "office"]
    degrees: float = Field(ge=10, le=28.5)


class RunCommand(BaseModel):
    """Runs a program."""

    arguments: list[str] = Field(min_length=1)
    timeout_ms: int = 1000


class Translate(BaseModel):
    """Translates a text."""

    text: str
    target: str = Field(min_length=2, max_length=2, description="An ISO 639-1 code.")


class GetTime(BaseModel):
    """Gets the current time."""


# Each tool with two wordings, and five things to put into both. Many of those do not fit the schema.
_PROMPTS: list[tuple[type[BaseModel], tuple[str, str], str]] = [
    (GetWeather, ("Get the forecast for {}.", "Look up {} in Kelvin for 30 days."), "Oslo|São Paulo|東京|Lima|Cork"),
    (CreateEvent, ("Book {} on 3 May 2027 at 9:00.", "Add {} tomorrow, 20 minutes."), "lunch|a call|yoga|tea|a demo"),
    (Grep, ("Search the files for {}.", "Count {} in src, ignoring case."), 'TODO|"main"|\\d+|import os|a/b'),
    (EditFile, ("In a.py replace {} by x.", "Delete {} from notes.md."), 'foo|print("hi")|C:\\temp|tabs|</b>'),
    (OpenTicket, ("Open an urgent ticket: {}.", "File a web-app ticket on {}."), "a crash|login|a typo|lag|a leak"),
    (SendMail, ("Email {} that I am late.", "Send the agenda to {}."), "a@example.com|the team|b@example.org|HR|me"),
    (PlaceOrder, ("Order {}.", "Buy {} for 29 February 2027."), "two pens|a lamp and a desk|no milk|12 eggs|tea"),
    (Refund, ("Refund {} of payment 17.", "Pay back {} for my last order."), "5 euros|$19.99|£3|half|1,200 USD"),
    (ScaleDeployment, ("Scale {} to 3.", "Run 500 pods of {}, with tier=web."), "api|Web_App|db-1|the cache|worker"),
    (AllowTraffic, ("Allow {} on port 22.", "Open HTTPS to {}."), "192.0.2.1|my laptop|::1|192.0.2.300|everyone"),
    (DrawShape, ("Draw {}.", "Draw {} in red."), "a circle of radius 2|a square|a triangle|a tiny dot|a big box"),
    (FindPlaces, ("Find {} near 59.9, 10.7.", "Find open {} in Paris."), "cafés|parks|banks|hotels|museums"),
    (QueryTable, ("Read users where {}.", "Get 5000 orders with {}."), "age > 30|id = 7|name like A|total <= 5|x"),
    (HttpRequest, ("Fetch {}.", "PATCH {} as JSON."), "https://example.com|example.org/a b|/health|the docs|it"),
    (AddTask, ("Add the task {}.", "Add {}, with three steps."), "laundry|taxes|move house|call the bank|paint"),
    (TagPhoto, ("Tag photo 12 with {}.", "Label the last photo {}."), "beach|cat and dog|summer, sun|2026|family"),
    (SetThermostat, ("Set the {} to 21.", "Heat the {} to 90 F."), "kitchen|garage|office|bedroom|whole house"),
    (RunCommand, ("Run {}.", "Run {} for at most two seconds."), "ls -la|git status|echo 'a b'|make test|pwd"),
    (Translate, ("Translate {} into German.", "Put {} into Brazilian Portuguese."), "hello|thanks|yes|a cat|naïve"),
    (GetTime, ("Get the time {}.", "Use the clock {}."), "now|please|in Tokyo|in UTC|for me"),
]


def cases() -> Iterator[Case]:
    """Yield every prompt, with its own tool and one other."""
    for first, second in zip(_PROMPTS[::2], _PROMPTS[1::2], strict=True):
        tools = [_tool(first[0]), _tool(second[0])]
        for _, wordings, fillers in (first, second):
            for wording in wordings:
                for filler in fillers.split("|"):
                    yield Case(f"{wording.format(filler)} Use a tool.", tools)


def _tool(model: type[BaseModel]) -> dict[str, Any]:
    schema = model.model_json_schema()
    return {"name": to_snake(model.__name__), "description": schema.pop("description"), "parameters": schema}
