"""Builds fill-in-the-middle prompts, for code models that have the tokens."""

from dataclasses import dataclass

from modelserver_serving.runners.vocabulary import Vocabulary

# DeepSeek's tokens have full-width bars.
# ruff: noqa: RUF001

# The tokens that come before the prefix, the suffix and the middle.
_TOKEN_SETS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<PRE>", "<SUF>", "<MID>"),  # Code Llama
)
_MISTRAL_TOKENS = ("[PREFIX]", "[SUFFIX]")


@dataclass(frozen=True)
class Infill:
    prefix: int
    suffix: int
    middle: int | None
    """None for Mistral's models, which read the suffix first and then go on from the prefix."""
    bos: int | None

    def prompt(self, before: list[int], after: list[int]) -> list[int]:
        """Return the prompt for the text between two others. `before` may start with the BOS token."""
        start = before[:1] if before[:1] == [self.bos] else []
        before = before[len(start) :]
        if self.middle is None:
            return [*start, self.suffix, *after, self.prefix, *before]
        return [*start, self.prefix, *before, self.suffix, *after, self.middle]


def find_infill(vocabulary: Vocabulary) -> Infill | None:
    """Return the model's fill-in-the-middle tokens, if it has any."""
    tokens = {}
    for token in (*vocabulary.added, *vocabulary.control):
        # SentencePiece may put a space before one.
        tokens[vocabulary.pieces[token].decode(errors="replace").lstrip(" ▁")] = token
    for prefix, suffix, middle in _TOKEN_SETS:
        if {prefix, suffix, middle} <= tokens.keys():
            return Infill(tokens[prefix], tokens[suffix], tokens[middle], vocabulary.bos)
    prefix, suffix = _MISTRAL_TOKENS
    if {prefix, suffix} <= tokens.keys():
        return Infill(tokens[prefix], tokens[suffix], None, vocabulary.bos)
    return None
