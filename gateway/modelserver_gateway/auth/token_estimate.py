"""Estimates from a request's body how many tokens it will use, and bounds how many it can use.

The gateway has no tokenizer, and a model's pod may run its tenant's own code. So these figures stand in for a pod's
count until it comes, and are what that count is checked against.
"""

import re
from dataclasses import dataclass, replace

import msgspec

from modelserver_core.protocol.routes import Route
from modelserver_core.sizing.images import MAX_IMAGES
from modelserver_core.sizing.speech import MAX_AUDIO_SECONDS, TOKENS_PER_SECOND
from modelserver_gateway.routing.request_fields import RequestFields

BYTES_PER_TOKEN = 4
MAX_BYTES_PER_TOKEN = 32
"""No real prompt is this sparse, so a count that implies it has left the prompt out."""
RESERVED_TOKENS_PER_CHOICE = 1024
"""Agents ask for tens of thousands and use hundreds, so reserving all of `max_tokens` would idle most of a quota."""
MAX_TOKENS_PER_CHOICE = 131_072
"""Stands in for the `max_tokens` of a request that has none."""

_MAX_TOKENS_PER_BYTE = 2
_TEMPLATE_TOKENS = 4096
"""Room for what a chat template adds, such as a default system prompt."""
_TOKENS_AROUND_AN_INPUT = 128
_MAX_CHOICES_PER_PROMPT = 128
_MAX_INPUTS = 2048
_DEFAULT_SLICES = 4
_MAX_TOKENS_PER_IMAGE = 16_384
# Between those of an MP3 and of a CD.
_AUDIO_BYTES_PER_SECOND = 64_000
_MAX_COMMAS_TO_PARSE = 100_000
_LIST_OF_INPUTS = re.compile(rb'\[\s*["\[{]')
_FREE_PATHS = {
    route.path
    for route in (
        Route.TOKENIZE,
        Route.DETOKENIZE,
        Route.COUNT_TOKENS,
        Route.COUNT_INPUT_TOKENS,
        Route.RENDER_CHAT,
        Route.RENDER_RESPONSE,
        Route.RENDER_MESSAGES,
        Route.OLLAMA_SHOW,
    )
}


class _OllamaOptions(msgspec.Struct):
    num_predict: msgspec.Raw = msgspec.Raw()


@dataclass(frozen=True)
class TokenEstimate:
    """What a request's body says about its tokens. The default is a request that uses none."""

    prompt_bytes: int = 0
    inputs: int = 0
    """The prompts, or the texts to embed or rerank."""
    choices: int = 0
    """The answers to generate, over all prompts."""
    max_tokens: int = 0
    """The length that each answer may reach."""
    hidden_tokens: int = 0
    """The most that images or audio may add, whose bytes say little about their tokens."""
    is_audio: bool = False

    @property
    def prompt(self) -> int:
        return self.prompt_bytes // BYTES_PER_TOKEN

    @property
    def reserved(self) -> int:
        """What is set aside of a key's limit while the request is open."""
        return self.prompt + self.completion(RESERVED_TOKENS_PER_CHOICE)

    @property
    def least(self) -> int:
        """The lowest count that is believed for a request that was answered."""
        if self.is_audio:  # A video's file may be large and its sound short, but some count must come.
            return 1
        return self.prompt_bytes // MAX_BYTES_PER_TOKEN

    @property
    def most(self) -> int:
        """The highest count that is believed."""
        if not self.inputs:
            return 0
        added_tokens = _TEMPLATE_TOKENS + self.inputs * _TOKENS_AROUND_AN_INPUT + self.hidden_tokens
        return self.prompt_bytes * _MAX_TOKENS_PER_BYTE + added_tokens + self.choices * self.max_tokens

    def completion(self, tokens_per_choice: int) -> int:
        """Return the generated tokens if each answer is that long, or as long as it may be."""
        return self.choices * min(self.max_tokens, tokens_per_choice)

    def with_images(self, count: int, base64_bytes: int) -> "TokenEstimate":
        """Take bytes that look like images out of the estimate, but not out of the bound: they may be text."""
        hidden_tokens = min(count, MAX_IMAGES) * _MAX_TOKENS_PER_IMAGE + base64_bytes * _MAX_TOKENS_PER_BYTE
        return replace(self, prompt_bytes=self.prompt_bytes - base64_bytes, hidden_tokens=hidden_tokens)


def estimate_audio_tokens(upload_bytes: int) -> TokenEstimate:
    tokens = upload_bytes * TOKENS_PER_SECOND // _AUDIO_BYTES_PER_SECOND
    # The text has fewer tokens than the audio.
    hidden_tokens = 2 * MAX_AUDIO_SECONDS * TOKENS_PER_SECOND
    return TokenEstimate(tokens * BYTES_PER_TOKEN, inputs=1, hidden_tokens=hidden_tokens, is_audio=True)


def estimate_tokens(path: str, fields: RequestFields, body_bytes: int) -> TokenEstimate:
    """Estimate a request's tokens.

    Each route's own fields are read, since a client could otherwise lower the bound with one that the pod ignores.
    """
    choices_per_prompt = _choices_per_prompt(fields.n)
    match path:
        case Route.CHAT_COMPLETIONS.path:
            is_set = bytes(fields.max_completion_tokens) not in (b"", b"null")
            max_tokens = _max_tokens(fields.max_completion_tokens if is_set else fields.max_tokens)
            return TokenEstimate(body_bytes, 1, choices_per_prompt, max_tokens)
        case Route.COMPLETIONS.path:
            prompts = _count_inputs(fields.prompt)
            return TokenEstimate(body_bytes, prompts, prompts * choices_per_prompt, _max_tokens(fields.max_tokens))
        case Route.MESSAGES.path | Route.GENERATE_STREAM.path:
            return TokenEstimate(body_bytes, 1, choices_per_prompt, _max_tokens(fields.max_tokens))
        case Route.RESPONSES.path:
            return TokenEstimate(body_bytes, 1, choices_per_prompt, _max_tokens(fields.max_output_tokens))
        case Route.OLLAMA_EMBEDDINGS.path:
            return TokenEstimate(body_bytes, 1)
        case Route.OLLAMA_CHAT.path | Route.OLLAMA_GENERATE.path:
            return TokenEstimate(body_bytes, 1, 1, _max_tokens(_num_predict(fields.options)))
        case Route.EMBEDDINGS.path | Route.OLLAMA_EMBED.path:
            return TokenEstimate(body_bytes, _count_inputs(fields.input))
        case Route.RERANK.path:
            # The query is read again with each document.
            documents = _count_inputs(fields.documents)
            return TokenEstimate(body_bytes + (documents - 1) * len(fields.query), documents)
        case Route.PROBE_CONTEXT_SLICES.path:
            slices = bytes(fields.slices).count(b",") + 1 if fields.slices else _DEFAULT_SLICES
            return TokenEstimate(body_bytes * slices, slices)
    if body_bytes == 0 or path in _FREE_PATHS:
        return TokenEstimate()
    return TokenEstimate(body_bytes, 1, choices_per_prompt, MAX_TOKENS_PER_CHOICE)


def _choices_per_prompt(n: msgspec.Raw) -> int:
    if bytes(n) in (b"", b"null"):
        return 1
    return _positive_integer(n, at_most=_MAX_CHOICES_PER_PROMPT)


def _num_predict(options: msgspec.Raw) -> msgspec.Raw:
    try:
        return msgspec.json.decode(options, type=_OllamaOptions).num_predict
    except msgspec.DecodeError:
        return msgspec.Raw()


def _max_tokens(value: msgspec.Raw) -> int:
    return _positive_integer(value, at_most=MAX_TOKENS_PER_CHOICE)


def _positive_integer(value: msgspec.Raw, at_most: int) -> int:
    """Read a number. Anything but a plain one counts as `at_most`, since a pod may make more of it than this does."""
    try:
        number = msgspec.json.decode(value, type=int)
    except msgspec.DecodeError:
        return at_most
    return number if 1 <= number <= at_most else at_most


def _count_inputs(value: msgspec.Raw) -> int:
    """Count the texts, or the lists of token ids, in a field that holds one or several."""
    text = bytes(value)
    if not _LIST_OF_INPUTS.match(text):
        return 1
    # Parsing millions of items would take far more memory than their text.
    if text.count(b",") > _MAX_COMMAS_TO_PARSE:
        return min(_MAX_INPUTS, text.count(b"[") + text.count(b'"') // 2)
    return min(_MAX_INPUTS, len(msgspec.json.decode(text, type=list[msgspec.Raw])))
