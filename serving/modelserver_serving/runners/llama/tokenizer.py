"""The tokenizer inside a GGUF file."""

import ctypes
import re
from functools import cached_property
from pathlib import Path

import llama_cpp

from modelserver_serving.runners.llama.library import Handle
from modelserver_serving.runners.llama.segments import (
    SPECIAL_TOKENS_PER_SEGMENT,
    special_token_pattern,
    split_after_special_tokens,
)
from modelserver_serving.runners.vocabulary import Vocabulary

_CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_ADDED = llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
_PIECE_BUFFER_BYTES = 1024


class LlamaTokenizer:
    """The `Tokenizer` of a model that llama.cpp has loaded."""

    def __init__(self, model: Handle, template_file: Path | None = None) -> None:
        """If `template_file` exists, it takes the place of the model's own chat templates."""
        self._model = model
        self._template_file = template_file
        self.vocab: Handle = llama_cpp.llama_model_get_vocab(model)
        self.size: int = llama_cpp.llama_vocab_n_tokens(self.vocab)

    def encode(self, text: str, add_special: bool, parse_control: bool = True) -> list[int]:
        if len(text) <= SPECIAL_TOKENS_PER_SEGMENT:
            return self._encode_at_once(text, add_special, parse_control)
        pattern = self._control_or_added_pattern if parse_control else self._added_pattern
        segments = list(split_after_special_tokens(text, pattern))
        if len(segments) == 1:
            return self._encode_at_once(text, add_special, parse_control)
        tokens = []
        for previous_token, segment in segments:
            # A special token may swallow the spaces after it, or add one. So encode behind it, and drop it again.
            previous = self._encode_at_once(previous_token, False, parse_control)
            with_previous = self._encode_at_once(previous_token + segment, False, parse_control)
            if with_previous[: len(previous)] == previous:
                tokens += with_previous[len(previous) :]
            else:
                tokens += self._encode_at_once(segment, False, parse_control)
        before, after = self.special_tokens_around_text() if add_special else ([], [])
        return before + tokens + after

    def special_tokens_around_text(self) -> tuple[list[int], list[int]]:
        """Return the tokens that the tokenizer adds before a text, and those that it adds after."""
        bare = self.encode("a", False)
        with_special = self.encode("a", True)
        start = with_special.index(bare[0])
        return with_special[:start], with_special[start + len(bare) :]

    def _encode_at_once(self, text: str, add_special: bool, parse_control: bool) -> list[int]:
        data = text.encode()
        capacity = len(text) + 16
        while True:
            tokens = (llama_cpp.llama_token * capacity)()
            count = llama_cpp.llama_tokenize(self.vocab, data, len(data), tokens, capacity, add_special, parse_control)
            if count >= 0:
                return list(tokens[:count])
            capacity = -count  # A negative count is the capacity that is needed.

    def decode(self, tokens: list[int]) -> str:
        # Not llama_detokenize, whose tidying of spaces around punctuation loses text.
        buffer = ctypes.create_string_buffer(_PIECE_BUFFER_BYTES)
        pieces = [self._piece(token, buffer) for token in tokens]
        if self._adds_space():
            for index, piece in enumerate(pieces):
                if index == 0 or self._is_control(tokens[index - 1]):
                    pieces[index] = piece.removeprefix(b" ")
        return b"".join(pieces).decode(errors="replace")

    def table(self) -> Vocabulary:
        vocab = self.vocab
        buffer = ctypes.create_string_buffer(_PIECE_BUFFER_BYTES)
        pieces = [self._piece(token, buffer) for token in range(self.size)]
        template_tokens = {"bos_token": llama_cpp.llama_vocab_bos(vocab), "eos_token": llama_cpp.llama_vocab_eos(vocab)}
        templates = {
            "default": llama_cpp.llama_model_chat_template(self._model, None),
            "tool_use": llama_cpp.llama_model_chat_template(self._model, b"tool_use"),
        }
        if self._template_file and self._template_file.is_file():
            templates = {"default": self._template_file.read_bytes()}
        suppressed_count = ctypes.c_int32()
        suppressed = llama_cpp.llama_vocab_get_suppress_tokens(vocab, ctypes.pointer(suppressed_count))
        return Vocabulary(
            pieces=pieces,
            control=self._tokens_with(_CONTROL),
            added=self._tokens_with(_ADDED),
            end=self._end_tokens(),
            bos=template_tokens["bos_token"] if template_tokens["bos_token"] >= 0 else None,
            adds_bos=llama_cpp.llama_vocab_get_add_bos(vocab),
            chat_templates={name: text.decode(errors="replace") for name, text in templates.items() if text},
            template_tokens={name: self.decode([token]) for name, token in template_tokens.items() if token >= 0},
            suppressed=[suppressed[index] for index in range(suppressed_count.value)],
        )

    @cached_property
    def _attributes(self) -> list[int]:
        return [llama_cpp.llama_vocab_get_attr(self.vocab, token) for token in range(self.size)]

    @cached_property
    def _control_or_added_pattern(self) -> re.Pattern[str]:
        return self._pattern_for(_CONTROL | _ADDED)

    @cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        return self._pattern_for(_ADDED)

    def _pattern_for(self, attributes: int) -> re.Pattern[str]:
        texts = [llama_cpp.llama_vocab_get_text(self.vocab, token) for token in self._tokens_with(attributes)]
        return special_token_pattern(text.decode(errors="replace") for text in texts)

    def _tokens_with(self, attributes: int) -> list[int]:
        return [token for token, flags in enumerate(self._attributes) if flags & attributes]

    def _end_tokens(self) -> list[int]:
        return [token for token in range(self.size) if llama_cpp.llama_vocab_is_eog(self.vocab, token)]

    def _is_control(self, token: int) -> bool:
        return bool(llama_cpp.llama_vocab_get_attr(self.vocab, token) & _CONTROL)

    def _adds_space(self) -> bool:
        """Whether the tokenizer puts a space before each text, as SentencePiece does."""
        buffer = ctypes.create_string_buffer(_PIECE_BUFFER_BYTES)
        return b"".join(self._piece(token, buffer) for token in self.encode("a", False)).startswith(b" ")

    def _piece(self, token: int, buffer: ctypes.Array[ctypes.c_char]) -> bytes:
        length = llama_cpp.llama_token_to_piece(self.vocab, token, buffer, len(buffer), 0, True)
        if length < 0:
            return self._piece(token, ctypes.create_string_buffer(-length))
        return ctypes.string_at(buffer, length)
