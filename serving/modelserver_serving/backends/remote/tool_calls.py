"""Puts an upstream's tool calls in order, since their fragments may be interleaved."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from modelserver_serving.backends.remote import wire
from modelserver_serving.backends.remote.call_ids import ProviderCall, to_client
from modelserver_serving.backends.remote.errors import BadResponseError
from modelserver_serving.chat.reply import Piece


@dataclass
class _Call:
    name: str = ""
    id: str = ""
    extra_content: Any = None
    parts: list[str] = field(default_factory=list)
    is_opened: bool = False
    sent_parts: int = 0
    has_whole_arguments: bool | None = None
    """None until the parts so far have been checked."""

    def is_whole(self) -> bool:
        if self.has_whole_arguments is None:
            self.has_whole_arguments = _is_json_object(self.parts)
        return self.has_whole_arguments


class ToolCalls:
    """Streams one choice's calls one after another.

    A call that arrives in one fragment waits for the next call or the end, since its signature may still follow.
    """

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._by_index: dict[int, _Call] = {}
        self._position = 0
        """Of the call that is being streamed, or is next."""
        self._reasoning_details: list[dict[str, Any]] = []
        self._sent_ids: set[str] = set()

    @property
    def has_begun(self) -> bool:
        """Whether a call has been sent, after which any text must wait for the end."""
        return bool(self._sent_ids)

    def add_reasoning_details(self, details: list[dict[str, Any]]) -> None:
        """Keep OpenRouter's blocks of reasoning. A block's text comes in parts, and its signature last."""
        for detail in details:
            last = self._reasoning_details[-1] if self._reasoning_details else {}
            if detail.get("type") == last.get("type") == "reasoning.text" and not last.get("signature"):
                text = f"{last.get('text') or ''}{detail.get('text') or ''}"
                last.update(detail, text=text)
            else:
                self._reasoning_details.append(dict(detail))

    def add(self, fragment: wire.ToolCallDelta) -> list[Piece]:
        """Take a fragment, and return the pieces that can be sent now."""
        call = self._call_of(fragment)
        call.name = call.name or fragment.function.name or ""
        call.id = call.id or fragment.id or ""
        call.extra_content = call.extra_content or fragment.extra_content
        arguments = fragment.function.arguments or ""
        if not isinstance(arguments, str):
            arguments = msgspec.json.encode(arguments).decode()
        # Anthropic's SDK fails on arguments that begin with whitespace alone.
        if part := (arguments if call.parts else arguments.lstrip()):
            call.parts.append(part)
            call.has_whole_arguments = None

        pieces: list[Piece] = []
        while len(call.parts) > 1 and call.name and self._position < len(self._calls):
            current = self._calls[self._position]
            if current is call:
                return pieces + self._unsent_pieces(call)
            if call.is_opened or not current.is_whole():
                break
            pieces += self._unsent_pieces(current)
            self._position += 1
        return pieces

    def finish(self, is_cut_off: bool) -> list[Piece]:
        """Return the rest. Raises BadResponseError for malformed arguments, unless the answer `is_cut_off`."""
        pieces = []
        for position, call in enumerate(self._calls):
            call.parts = call.parts or ["{}"]
            is_valid = _is_json_object(call.parts)
            if not is_valid and not is_cut_off:
                raise BadResponseError("it called a tool with arguments that are not a JSON object")
            if position >= self._position and (is_valid or call.is_opened):
                pieces += self._unsent_pieces(call)
        return pieces

    def _call_of(self, fragment: wire.ToolCallDelta) -> _Call:
        """Return a fragment's call. Without an index, or with a used one, a name with a new id starts a call."""
        if fragment.index is None:
            call = self._calls[-1] if self._calls and not fragment.function.name else None
        else:
            call = self._by_index.get(fragment.index)
            if call and fragment.function.name and fragment.id and call.id and fragment.id != call.id:
                call = None
        if call is None:
            call = _Call()
            self._calls.append(call)
            if fragment.index is not None:
                self._by_index[fragment.index] = call
        return call

    def _unsent_pieces(self, call: _Call) -> list[Piece]:
        pieces = []
        if not call.is_opened:
            call.is_opened = True
            signed = [detail for detail in self._reasoning_details if detail.get("signature") or detail.get("data")]
            self._reasoning_details = []
            call_id = to_client(ProviderCall(call.id, call.extra_content, signed), call.id in self._sent_ids)
            self._sent_ids.add(call.id)
            pieces.append(Piece("call", call.name, call_id))
        if text := "".join(call.parts[call.sent_parts :]):
            pieces.append(Piece("arguments", text))
        call.sent_parts = len(call.parts)
        return pieces


def _is_json_object(parts: list[str]) -> bool:
    try:
        return isinstance(msgspec.json.decode("".join(parts)), dict)
    except (ValueError, RecursionError):
        return False
