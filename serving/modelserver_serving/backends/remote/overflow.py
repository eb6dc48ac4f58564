"""Recognizes an upstream's refusal of a long prompt, and words it as agents expect."""

import re

from modelserver_core.protocol.errors import RequestError
from modelserver_serving.backends.limits import prompt_too_long

_COUNT = r"(?P<count>\d{1,12})"
_LIMIT = r"(?P<limit>\d{1,12})"
_WITH_FIGURES = (
    re.compile(rf"prompt is too long: {_COUNT} tokens > {_LIMIT}"),  # Anthropic, and ModelServer
    re.compile(rf"maximum context length is {_LIMIT} tokens\D+{_COUNT}"),  # OpenAI, vLLM, DeepSeek
    re.compile(rf"configured limit of {_LIMIT} tokens\D+{_COUNT}"),  # OpenAI
    re.compile(rf"request \({_COUNT} tokens\) exceeds the available context size \({_LIMIT}"),  # llama-server
    re.compile(rf"input token count \({_COUNT}\) exceeds the maximum number of tokens allowed \({_LIMIT}"),  # Gemini
    re.compile(rf"input \({_COUNT} tokens\) is longer than the model's context length \({_LIMIT}"),  # SGLang
)
_ERROR_CODES = (b'"context_length_exceeded"', b'"exceed_context_size_error"')
_WORDS = (
    "prompt is too long",
    "maximum context length",
    "exceeds the context window",
    "exceeds the maximum number of tokens",
)
_REQUESTED_IN_ALL = re.compile(rf"context length is {_LIMIT} tokens.*\({_COUNT} (?:in the messages|in your prompt)")


def overflow_error(body: bytes, message: str) -> RequestError | None:
    """Return the client's error if an upstream's error says that the prompt is too long. `message` is redacted."""
    if (match := _REQUESTED_IN_ALL.search(message)) and int(match["count"]) < int(match["limit"]):
        return None  # The prompt fits, and `max_tokens` is what must shrink.
    for pattern in _WITH_FIGURES:
        # Some of these messages name the requested output first, which is no count of the prompt.
        if (match := pattern.search(message)) and int(match["count"]) >= int(match["limit"]):
            return prompt_too_long(int(match["count"]), int(match["limit"]))
    if any(code in body for code in _ERROR_CODES) or any(words in message for words in _WORDS):
        return RequestError(f"prompt is too long, says the upstream: {message}", "context_length_exceeded")
    return None
