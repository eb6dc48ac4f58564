"""The parts of a stream that both pods and the gateway write: the heartbeat, and the error that ends it.

Ollama's streams are lines of JSON. All others are server-sent events.
"""

from pydantic_core import to_json

from modelserver_core.protocol.errors import (
    RequestError,
    anthropic_error,
    is_anthropic_path,
    is_ollama_path,
    openai_error,
)
from modelserver_core.protocol.routes import Route

HEARTBEAT_FRAME = b": ping\n\n"
EVENT_STREAM = "text/event-stream"
JSON_LINES = "application/x-ndjson"


def stream_type_for_path(path: str) -> str:
    return JSON_LINES if is_ollama_path(path) else EVENT_STREAM


def heartbeat_for_path(path: str) -> bytes:
    """Ollama's Python client fails on an empty line, but JSON may begin with spaces."""
    return b" " if is_ollama_path(path) else HEARTBEAT_FRAME


def count_events(path: str, frames: bytes) -> int:
    return frames.count(b"\n" if is_ollama_path(path) else b"data: ")


def ollama_error_frame(error: RequestError) -> bytes:
    """Return the last line of a failed stream of Ollama's API."""
    return to_json({"error": str(error)}) + b"\n"


def openai_error_frame(error: RequestError) -> bytes:
    """Return the last frame of a failed Chat Completions or Completions stream."""
    return b"data: %s\n\n" % to_json(openai_error(error))


def anthropic_error_frame(error: RequestError, request_id: str) -> bytes:
    """Return the last frame of a failed Messages stream."""
    return _error_event(anthropic_error(error, request_id))


def responses_error_frame(error: RequestError, sequence_number: int) -> bytes:
    """Return the last frame of a failed Responses stream.

    The fields appear twice: the SDK's type has them at the top level, but the SDK raises only if they are nested.
    """
    nested = openai_error(error)
    return _error_event({**nested["error"], **nested, "type": "error", "sequence_number": sequence_number})


def error_frame_for_path(error: RequestError, path: str, request_id: str, sequence_number: int) -> bytes:
    """Return the last frame of a failed stream, in the API that `path` belongs to."""
    if is_ollama_path(path):
        return ollama_error_frame(error)
    if is_anthropic_path(path):
        return anthropic_error_frame(error, request_id)
    if path == Route.RESPONSES.path:
        return responses_error_frame(error, sequence_number)
    return openai_error_frame(error)


def _error_event(body: object) -> bytes:
    return b"event: error\ndata: %s\n\n" % to_json(body)
