"""The tokenizer of a transformers model."""

import threading
from functools import cached_property
from typing import Any

from llguidance import LLTokenizer
from llguidance.hf import from_tokenizer

from modelserver_serving.runners.vocabulary import Vocabulary


class TransformersTokenizer:
    def __init__(self, tokenizer: Any, model: Any) -> None:
        self.inner = tokenizer
        # A call with other truncation settings changes the tokenizer in place.
        self.lock = threading.Lock()
        self._generation = getattr(model, "generation_config", None)
        self.size: int = model.config.get_text_config().vocab_size

    def encode(self, text: str, add_special: bool) -> list[int]:
        with self.lock:
            tokens = self.inner.encode(text, add_special_tokens=add_special, verbose=False)
        # A tokenizer may know added tokens that the model has no row for.
        return [token for token in tokens if token < self.size]

    def decode(self, tokens: list[int]) -> str:
        with self.lock:
            return str(self.inner.decode(tokens, clean_up_tokenization_spaces=False))

    def table(self) -> Vocabulary:
        inner = self.inner
        templates = inner.chat_template or {}
        added = {token: item for token, item in inner.added_tokens_decoder.items() if token < self.size}
        pieces = self._pieces()
        for token, item in added.items():
            pieces[token] = item.content.encode() if item.special else pieces[token]
        return Vocabulary(
            pieces=pieces,
            control=[token for token, item in added.items() if item.special],
            added=[token for token, item in added.items() if not item.special],
            end=self._end_tokens,
            bos=inner.bos_token_id,
            adds_bos=self.encode("a", True)[0] == inner.bos_token_id,
            chat_templates=templates if isinstance(templates, dict) else {"default": templates},
            template_tokens={name: text for name, text in inner.special_tokens_map.items() if isinstance(text, str)},
            suppressed=list(getattr(self._generation, "suppress_tokens", None) or ()),
        )

    def for_grammars(self) -> LLTokenizer:
        return self._bytewise(slices=None)

    def _bytewise(self, slices: list[str] | None) -> LLTokenizer:
        with self.lock:
            size = max(self.size, len(self.inner))
            return from_tokenizer(self.inner, n_vocab=size, eos_token=self._end_tokens, slices=slices)

    @cached_property
    def _end_tokens(self) -> list[int]:
        configured = getattr(self._generation, "eos_token_id", None)
        tokens = [*(configured if isinstance(configured, list) else [configured]), self.inner.eos_token_id]
        return list(dict.fromkeys(token for token in tokens if token is not None and token < self.size))

    def _pieces(self) -> list[bytes]:
        try:
            bytewise = self._bytewise(slices=[])
        except ValueError:
            # Word-level tokenizers have no bytes to speak of, and their tokens are whole characters.
            anchor = self.encode("a", False)
            skip, known = len(self.decode(anchor)), len(self.inner)
            return [
                self.decode([*anchor, token])[skip:].encode() if token < known else b"" for token in range(self.size)
            ]
        return [bytewise.decode_bytes([token]) if token < len(self.inner) else b"" for token in range(self.size)]
