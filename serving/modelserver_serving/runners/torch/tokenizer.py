"""The tokenizer of a transformers model."""

import threading
from functools import cached_property
from typing import Any

from llguidance import LLTokenizer
from llguidance.hf import from_tokenizer

from modelserver_serving.runners.vocabulary import Vocabulary


class TransformersTokenizer:
    """The `Tokenizer` for transformers. Hold `lock` to use `inner` directly."""

    def __init__(self, tokenizer: Any, model: Any) -> None:
        self.inner = tokenizer
        # A call with other truncation settings changes the tokenizer in place.
        self.lock = threading.Lock()
        self._generation_config = getattr(model, "generation_config", None)
        self.size: int = model.config.get_text_config().vocab_size

    def encode(self, text: str, add_special: bool) -> list[int]:
        with self.lock:
            tokens = self.inner.encode(text, add_special_tokens=add_special, verbose=False)
        # A tokenizer may know added tokens that the model has no row for.
        return [token for token in tokens if token < self.size]

    def encode_plain(self, text: str) -> list[int]:
        """Tokenize `text` alone. Control tokens that are written out in it stay plain text."""
        with self.lock:
            tokens = self.inner.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return [token for token in tokens if token < self.size]

    def decode(self, tokens: list[int]) -> str:
        with self.lock:
            return str(self.inner.decode(tokens, clean_up_tokenization_spaces=False))

    def table(self) -> Vocabulary:
        inner = self.inner
        templates = inner.chat_template or {}
        added = {token: entry for token, entry in inner.added_tokens_decoder.items() if token < self.size}
        pieces = self._pieces()
        for token, entry in added.items():
            if entry.special:
                pieces[token] = entry.content.encode()
        return Vocabulary(
            pieces=pieces,
            control=[token for token, entry in added.items() if entry.special],
            added=[token for token, entry in added.items() if not entry.special],
            end=self._end_tokens,
            bos=inner.bos_token_id,
            adds_bos=self.encode("a", True)[0] == inner.bos_token_id,
            chat_templates=templates if isinstance(templates, dict) else {"default": templates},
            template_tokens={name: text for name, text in inner.special_tokens_map.items() if isinstance(text, str)},
            suppressed=list(getattr(self._generation_config, "suppress_tokens", None) or ()),
        )

    def _llguidance_tokenizer(self) -> LLTokenizer:
        with self.lock:
            size = max(self.size, len(self.inner))
            return from_tokenizer(self.inner, n_vocab=size, eos_token=self._end_tokens, slices=[])

    @cached_property
    def _end_tokens(self) -> list[int]:
        configured = getattr(self._generation_config, "eos_token_id", None)
        if not isinstance(configured, list):
            configured = [configured]
        tokens = [*configured, self.inner.eos_token_id]
        return list(dict.fromkeys(token for token in tokens if token is not None and token < self.size))

    def _pieces(self) -> list[bytes]:
        """Return each token's bytes. The model may have more rows than the tokenizer has tokens: those get none."""
        known_tokens = range(min(self.size, len(self.inner)))
        try:
            byte_level = self._llguidance_tokenizer()
        except ValueError:
            # A word-level tokenizer has no byte tokens, so each decodes to whole characters.
            # Decoding it behind another token keeps its leading space.
            anchor = self.encode("a", False)
            anchor_length = len(self.decode(anchor))
            pieces = [self.decode([*anchor, token])[anchor_length:].encode() for token in known_tokens]
        else:
            pieces = [byte_level.decode_bytes([token]) for token in known_tokens]
        return pieces + [b""] * (self.size - len(pieces))
