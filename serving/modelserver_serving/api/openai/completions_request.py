"""The body of /v1/completions, and its translation to the internal request."""

from pydantic import Field

from modelserver_serving.api.field_types import MaxTokens
from modelserver_serving.api.openai.request_fields import CompletionFields, TextsOrTokenIds
from modelserver_serving.chat.request import Options, unsupported

_OPENAI_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(CompletionFields):
    prompt: TextsOrTokenIds
    """Control tokens written out in the text count as those tokens. Token ids are used exactly as given."""
    max_tokens: MaxTokens | None = None
    """Default: spec.defaults.maxTokens, or 16."""
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=1000)
    n_probs: int = Field(0, ge=0, le=1000)
    """Like `logprobs`, except that 0 turns it off."""
    suffix: str = ""
    """The text after the completion. It needs a model with fill-in-the-middle tokens."""
    best_of: int = Field(1, description="Refused unless it is at most `n`.")

    def to_options(self, default_max_tokens: int | None) -> Options:
        if self.suffix and self.echo:
            raise unsupported("`suffix` together with `echo`", "suffix")
        if self.best_of > self.n:
            raise unsupported("`best_of`", "best_of")
        max_tokens = self.max_tokens
        if max_tokens is None:
            max_tokens = default_max_tokens or _OPENAI_DEFAULT_MAX_TOKENS
        top_logprobs = self.n_probs or self.logprobs
        score_prompt = self.echo and top_logprobs is not None
        return self.sampling_options(max_tokens=max_tokens, top_logprobs=top_logprobs, score_prompt=score_prompt)
