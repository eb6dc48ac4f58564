"""The JSON that upstreams send, with the variations between providers. None of it is trusted."""

from typing import Any

import msgspec

from modelserver_serving.backends.remote.errors import BadResponseError

NOT_OPENAI = "it sent something that is not an OpenAI reply"
REPORTED_ERROR = "it reported an error"
_NO_REASON = "it gave no reason"
# The keys and list positions under which providers nest an error's message, outermost first. Each is optional.
_ERROR_PATH = (0, "errors", 0, "error", "message", "detail")


class FunctionDelta(msgspec.Struct):
    """A tool call's name, or some of its arguments."""

    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class ToolCallDelta(msgspec.Struct):
    """A fragment of the tool call with the number `index`."""

    index: int | None = None
    id: str | None = None
    extra_content: Any = None
    function: FunctionDelta = msgspec.field(default_factory=FunctionDelta)


class Delta(msgspec.Struct):
    """What a chunk adds to a message, or a whole message."""

    content: str | int | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    tool_calls: list[ToolCallDelta] | None = None


class TokenLogprob(msgspec.Struct):
    """One token's logprob, and those of the likeliest tokens at its position."""

    token: str
    logprob: float
    bytes: list[int] | None = None
    top_logprobs: list["TokenLogprob"] | None = None


class Logprobs(msgspec.Struct):
    """A chunk's logprobs. Chat completions use `content`, and legacy completions use the other fields."""

    content: list[TokenLogprob] | None = None
    tokens: list[str] = []
    token_logprobs: list[float] = []
    top_logprobs: list[dict[str, float]] | None = None


class Choice(msgspec.Struct):
    """One choice's output: a `delta` if streamed, a `message` if not, or the `text` of a legacy completion."""

    index: int = 0
    text: str | None = None
    delta: Delta | None = None
    message: Delta | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: Any = None


class UsageDetails(msgspec.Struct):
    """A breakdown of the prompt's or the completion's tokens."""

    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class ReportedUsage(msgspec.Struct):
    """The upstream's own token counts."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: UsageDetails | None = None
    completion_tokens_details: UsageDetails | None = None


class Chunk(msgspec.Struct):
    """One event of a completion stream, or a whole unstreamed completion."""

    choices: list[Choice] | None = None
    usage: ReportedUsage | None = None
    error: Any = None


class ScoredInput(msgspec.Struct):
    """The embedding or the relevance of one input."""

    index: int
    embedding: msgspec.Raw = msgspec.Raw(b"[]")
    """Left as JSON, since all the vectors at once would take too much memory as lists."""
    relevance_score: float = 0


class ScoringResponse(msgspec.Struct):
    """The response to /embeddings or /rerank. The inputs are listed under `data` or `results`."""

    data: list[ScoredInput] = []
    results: list[ScoredInput] = []
    usage: dict[str, Any] | None = None


class ModelList(msgspec.Struct):
    """The response to /models."""

    data: list[dict[str, Any]]


def parse_chunk(data: bytes) -> Chunk:
    """Parse a chunk. Raises BadResponseError if it is malformed or reports an error."""
    try:
        chunk = msgspec.json.decode(data, type=Chunk)
    except (ValueError, RecursionError):
        raise BadResponseError(NOT_OPENAI) from None
    if chunk.error:
        raise BadResponseError(REPORTED_ERROR, error_message(data))
    return chunk


def error_message(body: bytes) -> str:
    """Extract the message from an error body, in any of the shapes that providers use."""
    try:
        value = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        return _NO_REASON
    for step in _ERROR_PATH:
        if isinstance(value, dict):
            value = value.get(step, value)
        elif isinstance(value, list) and value and step == 0:
            value = value[0]
    if isinstance(value, list) and value and isinstance(value[0], dict) and "msg" in value[0]:
        # Pydantic's errors, as Mistral and FastAPI send them. Their `input` would repeat the prompt.
        return f"{value[0]['msg']}: {value[0].get('loc')}"
    return value if isinstance(value, str) else _NO_REASON
