"""Gives llguidance a model's vocabulary, in which a format's markers are plain text.

A grammar can then say `<tool_call>`, whether the model has one control token for that or spells it out.
"""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from modelserver_serving.runners.interface import Tokenizer

# SentencePiece puts a space before every text, which tokenizing it behind this avoids.
_ANCHOR = "\x02"


class GrammarVocabulary:
    """Has the attributes that llguidance's `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, markers: Sequence[str]) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        vocabulary = tokenizer.table()
        self.tokens = vocabulary.pieces
        self.eos_token_id = vocabulary.end[0]
        encoded_markers = [marker.encode() for marker in markers]
        visible = [token for token in vocabulary.control if any(self.tokens[token] in text for text in encoded_markers)]
        self.hidden = frozenset(vocabulary.control) - set(visible) - set(vocabulary.end)
        """The control tokens that the client never sees, and which mean nothing to a grammar."""
        self.hidden_indexes = np.fromiter(self.hidden, np.intp)
        self.special_token_ids = sorted({*self.hidden, *vocabulary.end})

        self._tokenizer = tokenizer
        self._leading_tokens: dict[str, NDArray[np.bool_]] = {}
        self._special = frozenset(self.special_token_ids)
        self._anchor = tokenizer.encode(_ANCHOR, False)
        self._markers = {self.tokens[token]: token for token in visible if token not in self._special}
        texts = sorted(filter(None, self._markers), key=len, reverse=True)
        self._marker_pattern = re.compile(b"(" + (b"|".join(map(re.escape, texts)) or b"(?!)") + b")")
        self.for_llguidance: LLTokenizer = LLTokenizer(TokenizerWrapper(self), eos_token=vocabulary.end)

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize text that a grammar forces, as the model would have written it."""
        tokens = []
        for part in self._marker_pattern.split(text):
            if part in self._markers:
                tokens.append(self._markers[part])
            elif part:
                tokens += self._encode(part)
        return tokens

    def tokens_leading_to(self, marker: str) -> NDArray[np.bool_]:
        """Return a mask of the tokens with which the marker, or whitespace before it, can begin."""
        if marker not in self._leading_tokens:
            text = marker.encode()
            starts = [text.startswith(piece.lstrip()[: len(text)]) for piece in self.tokens]
            mask = self._leading_tokens[marker] = np.array(starts)
            mask[self.special_token_ids] = False
        return self._leading_tokens[marker]

    def _encode(self, text: bytes) -> list[int]:
        decoded = text.decode(errors="ignore")
        for anchor, anchor_tokens in (("", []), (_ANCHOR, self._anchor)):
            tokens = self._tokenizer.encode(anchor + decoded, False)[len(anchor_tokens) :]
            if b"".join(self.tokens[token] for token in tokens) == text and self._special.isdisjoint(tokens):
                return tokens
        # The tokenizer has normalized the text, or has found a control token in a client's schema.
        return self.for_llguidance.greedy_tokenize(decoded)
