"""Reads from a request's body the little that the gateway needs: the model's name, the prompt and the sizes."""

import codecs
import hashlib
import re

import msgspec

from modelserver_core.protocol.errors import RequestError
from modelserver_core.protocol.json_text import without_lone_surrogates
from modelserver_gateway.routing.prefix_index import hash_blocks

_ABSENT = msgspec.Raw()
# Claude Code's differs from turn to turn, and pods drop it.
_BILLING_HEADER = re.compile(rb'x-anthropic-billing-header:[^"\\]*')


class RequestFields(msgspec.Struct):
    """The fields of all the APIs that decide a route or a cost. They stay raw JSON, and the rest is not parsed."""

    model: str | None = None
    tools: msgspec.Raw = _ABSENT
    system: msgspec.Raw = _ABSENT
    instructions: msgspec.Raw = _ABSENT
    messages: msgspec.Raw = _ABSENT
    input: msgspec.Raw = _ABSENT
    prompt: msgspec.Raw = _ABSENT
    cache_salt: msgspec.Raw = _ABSENT
    query: msgspec.Raw = _ABSENT
    documents: msgspec.Raw = _ABSENT
    slices: msgspec.Raw = _ABSENT
    n: msgspec.Raw = _ABSENT
    max_tokens: msgspec.Raw = _ABSENT
    max_completion_tokens: msgspec.Raw = _ABSENT
    max_output_tokens: msgspec.Raw = _ABSENT
    options: msgspec.Raw = _ABSENT
    name: msgspec.Raw = _ABSENT
    """What older clients of Ollama call `model`."""

    @classmethod
    def parse(cls, body: bytes) -> "RequestFields":
        try:
            return msgspec.json.decode(without_lone_surrogates(body.removeprefix(codecs.BOM_UTF8)), type=cls)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"The request is not a JSON object with a `model`: {error}.", "invalid_json") from None

    @property
    def legacy_name(self) -> str | None:
        return msgspec.json.decode(self.name, type=str) if bytes(self.name).startswith(b'"') else None

    @property
    def salt(self) -> str:
        """A digest of `cache_salt`, or an empty string if the request has none."""
        if bytes(self.cache_salt) in (b"", b"null", b'""'):
            return ""
        return hashlib.sha256(self.cache_salt).hexdigest()

    def block_hashes(self, scope: str = "") -> list[int]:
        """Hash the prompt, with its parts in the order in which a chat template puts them."""
        parts = (
            self.tools,
            _BILLING_HEADER.sub(b"", bytes(self.system), count=1),
            self.instructions,
            self.messages,
            self.input,
            self.prompt,
        )
        return hash_blocks(b"".join(parts), scope)
