"""The request fields that several of OpenAI's routes share, and their translation to the internal request."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator
from pydantic_core import PydanticCustomError

from modelserver_core.protocol.errors import RequestError
from modelserver_serving.api.field_types import (
    CacheSalt,
    Inputs,
    Items,
    Json,
    Probability,
    StopString,
    StopStrings,
    Temperature,
    TokenIds,
    TopK,
    max_entries,
)
from modelserver_serving.api.parsing import RequestSchema, parse_json
from modelserver_serving.chat import content as chat_content
from modelserver_serving.chat.request import Image, Options, ToolCall, unsupported

Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
LogitBias = Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], max_entries(4096)]
Role = Literal["system", "developer", "user", "assistant"]
TextsOrTokenIds = str | TokenIds | Inputs[str] | Inputs[TokenIds]
_VLLM_CONSTRAINTS = ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs")
_NO_SUCH_CONSTRAINT = (
    "`{name}` is not supported here: use `response_format` or `grammar`, or in Responses `text.format`"
)
_TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text")


class ImageUrl(RequestSchema):
    url: str
    """A data URL, or an address on one of `spec.images.allowedHosts`."""
    detail: str = Field("", max_length=16)


class ContentPart(RequestSchema):
    type: str = Field("text", max_length=64)
    text: str = ""
    refusal: str = ""
    image_url: str | ImageUrl | None = None
    detail: str = Field("", max_length=16)

    def to_text_or_image(self) -> str | Image:
        if self.type in _TEXT_PART_TYPES:
            return self.text or self.refusal
        if self.type not in ("image_url", "input_image"):
            raise unsupported(f"Content of type {self.type}", "content")
        if self.image_url is None:
            raise RequestError("An image needs `image_url`, since this server stores no files.", "invalid_image")
        if isinstance(self.image_url, str):
            return chat_content.image_from_url(self.image_url, self.detail)
        return chat_content.image_from_url(self.image_url.url, self.image_url.detail)


Content = str | Items[ContentPart]


class JsonSchema(RequestSchema):
    schema_: Json = Field({"type": "object"}, alias="schema")
    strict: bool = False


class ResponseFormat(RequestSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema = Field(default_factory=JsonSchema)
    schema_: Json | None = Field(None, alias="schema")
    """llama-server's place for the schema."""
    strict: bool = False


class StreamOptions(RequestSchema):
    include_usage: bool = False


class SamplingFields(RequestSchema):
    """The fields of every request that generates text."""

    refused_constraints: ClassVar[tuple[str, ...]] = (*_VLLM_CONSTRAINTS, "json_schema", "grammar", "response_format")

    model: str = ""
    """An adapter's name, or any other for the model itself. The reply carries the name of what served it."""
    stream: bool = False
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: float | None = Field(None, ge=0.01, le=10)
    ignore_eos: bool = False
    """Never end the answer before `max_tokens`."""
    cache_salt: CacheSalt = ""

    @model_validator(mode="before")
    @classmethod
    def _refuse_foreign_constraints(cls, value: Any) -> Any:
        """An unknown field is ignored, but a client that sends one of these relies on the form of the answer."""
        for name in cls.refused_constraints:
            if isinstance(value, dict) and value.get(name) not in (None, {"type": "text"}):
                raise PydanticCustomError("unsupported", _NO_SUCH_CONSTRAINT, {"name": name})
        return value

    def sampling_options(self, **others: Any) -> Options:
        """Return the options that these fields set, together with `others`."""
        return Options(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            ignore_eos=self.ignore_eos,
            **others,
        )


class CompletionFields(SamplingFields):
    """The fields that Chat Completions and Completions have, and Responses lacks."""

    refused_constraints: ClassVar[tuple[str, ...]] = _VLLM_CONSTRAINTS

    response_format: ResponseFormat = Field(default_factory=ResponseFormat)
    json_schema: Json | None = None
    """llama-server's short form of `response_format`."""
    grammar: str = Field("", max_length=100_000)
    """A GBNF grammar for the whole answer."""
    n: int = Field(1, ge=1, le=128)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: StopString | StopStrings = []
    logit_bias: LogitBias = {}
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    @property
    def is_strict(self) -> bool:
        return self.response_format.strict or self.response_format.json_schema.strict

    def answer_schema(self) -> Json | None:
        """Return the answer's JSON schema, from whichever field has it. Raises RequestError for a clash."""
        response_format = self.response_format
        given = [schema for schema in (self.json_schema, response_format.schema_) if schema is not None]
        if response_format.type != "text" and "schema_" in response_format.json_schema.model_fields_set:
            given.append(response_format.json_schema.schema_)
        if not given and response_format.type != "text":
            given = [response_format.json_schema.schema_]
        if any(schema != given[0] for schema in given) or (given and self.grammar):
            raise RequestError("Give only one of `response_format`, `json_schema` and `grammar`.")
        return given[0] if given else None

    def sampling_options(self, **others: Any) -> Options:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        return super().sampling_options(n=self.n, seed=self.seed, stop=stop, logit_bias=self.logit_bias, **others)


def as_batch(inputs: TextsOrTokenIds) -> list[str | list[int]]:
    """Return a list of inputs, whether the client sent one or several. An empty list is one input with no tokens."""
    is_single = isinstance(inputs, str) or not inputs or isinstance(inputs[0], int)
    return [inputs] if is_single else list(inputs)  # type: ignore[list-item, arg-type]


def read_content(content: Content) -> chat_content.Content:
    """Return a message's text and images. Raises RequestError for any other content, such as a file."""
    parts = [content] if isinstance(content, str) else [part.to_text_or_image() for part in content]
    return chat_content.join_parts(parts)


def past_tool_call(name: str, arguments: str | Json, call_id: str) -> ToolCall:
    """Return a tool call of the conversation's history, with its arguments parsed."""
    if not isinstance(arguments, str):
        return ToolCall(name, arguments, call_id)
    try:
        parsed = parse_json(arguments or "{}", "arguments")
    except RequestError:
        parsed = None
    if not isinstance(parsed, dict):
        # A call that was cut off comes back in the history, and must not end the conversation.
        parsed = {"arguments": arguments}
    return ToolCall(name, parsed, call_id)
