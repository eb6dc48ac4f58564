"""The fields with which a request to embed or rerank lets its inputs be cut."""

from typing import Annotated, Literal

from pydantic import Field

from modelserver_serving.api.parsing import RequestSchema
from modelserver_serving.engine.messages import Truncation


class TruncationFields(RequestSchema):
    truncate: bool | Literal["END", "NONE"] | None = None
    """Whether to cut the end off an input that is longer than the context. Default: spec.embedding.truncate."""
    truncate_prompt_tokens: Literal[-1] | Annotated[int, Field(ge=1, le=2**31)] | None = None
    """Cut each input to this many tokens, or with -1 to the context."""

    def to_truncation(self) -> Truncation:
        if self.truncate_prompt_tokens == -1:
            return Truncation(True)
        if self.truncate_prompt_tokens:
            return Truncation(True, self.truncate_prompt_tokens)
        if self.truncate is None:
            return Truncation()
        return Truncation(self.truncate in (True, "END"))
