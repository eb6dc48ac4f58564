"""Holds a generation to a grammar, with llguidance."""

import functools
import threading

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from modelserver_serving.engine.sampling import NoTokenPossible
from modelserver_serving.runners.interface import BadInput, Tokenizer


class GrammarConstraint:
    def __init__(self, matcher: LLMatcher, vocabulary_size: int) -> None:
        self._matcher = matcher
        self._size = vocabulary_size

    def allowed(self) -> NDArray[np.bool_]:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise NoTokenPossible("the schema is too complex to enforce")
        return np.unpackbits(mask, count=self._size, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> bool:
        return self._matcher.consume_token(token)


class Grammars:
    def __init__(self, tokenizer: Tokenizer) -> None:
        # Built at first use: it takes up to a second, and most models never need it.
        self._tokenizer = functools.cache(tokenizer.for_grammars)
        self._size = tokenizer.size
        self._lock = threading.Lock()
        self._compiled = functools.lru_cache(maxsize=32)(self._compile)

    def constraint(self, grammar: str) -> GrammarConstraint:
        matcher = self._compiled(grammar)
        with self._lock:
            return GrammarConstraint(matcher.deep_copy(), self._size)

    def _compile(self, grammar: str) -> LLMatcher:
        try:
            matcher = LLMatcher(self._tokenizer(), LLMatcher.grammar_from_lark(grammar), log_level=0)
        except ValueError as error:
            raise _refusal(str(error)) from None
        if matcher.is_error():
            raise _refusal(matcher.get_error())
        return matcher


def _refusal(cause: str) -> BadInput:
    return BadInput(f"The JSON schema cannot be enforced: {cause.splitlines()[0][:300]}", "invalid_json_schema")
