"""What a tokenizer says of its tokens. The API process reads this too, so it imports no model library."""

import msgspec


class Vocabulary(msgspec.Struct, frozen=True):
    pieces: list[bytes]
    """The bytes that each token stands for."""
    control: list[int]
    added: list[int]
    """Tokens that stand for a whole tag or word, but are shown to users."""
    end: list[int]
    bos: int | None
    adds_bos: bool
    chat_templates: dict[str, str]
    """The model's templates by name: `default`, and sometimes `tool_use`."""
    template_tokens: dict[str, str]
    """Variables such as `bos_token` that the templates use."""
    suppressed: list[int] = []
    """Tokens that the model's makers say must never be sampled."""
