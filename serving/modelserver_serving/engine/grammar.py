"""Constrained decoding: restricts a generation to the tokens that a grammar allows, with llguidance."""

import hashlib
import re
import threading
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from modelserver_serving.engine.grammar_vocabulary import GrammarVocabulary
from modelserver_serving.engine.messages import Grammar
from modelserver_serving.engine.sampling import NoTokenPossibleError
from modelserver_serving.runners.interface import Floats, InvalidInputError, Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MAX_CACHED_GRAMMARS = 32
# A compiled grammar's memory grows with its text.
_MAX_CACHED_CHARACTERS = 2**20
# Where llguidance goes on to quote the grammar, which the client has never seen.
_QUOTED_GRAMMAR = re.compile(r"\n\s*\d+ \| .*", re.DOTALL)
_PLACE_IN_GRAMMAR = re.compile(r"at \d+\(\d+\): (failed to compile JSON schema: )?")


class _CompiledGrammar(NamedTuple):
    matcher: "LLMatcher"
    characters: int


class GrammarConstraint:
    """One generation's position in a grammar."""

    def __init__(self, matcher: "LLMatcher", vocabulary: GrammarVocabulary, grammar: Grammar) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._has_free_text = grammar.has_free_text
        self._optional_call = grammar.optional_call

    def allowed_tokens(self) -> NDArray[np.bool_]:
        """Return a mask over the vocabulary of the tokens that may come next."""
        bitmask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise NoTokenPossibleError("the schema is too complex to enforce")
        allowed = np.unpackbits(bitmask, count=len(self._vocabulary.tokens), bitorder="little").view(np.bool_)
        if self._is_in_free_text:
            allowed[self._vocabulary.hidden_indexes] = True
        return allowed

    def allowed_for(self, logits: Floats) -> NDArray[np.bool_]:
        """Return the allowed tokens, without the start of a tool call if the model would rather write prose.

        Such a model wants to answer. Left to choose between a call and a brace, it would often call tools for ever.
        """
        allowed = self.allowed_tokens()
        if not self._optional_call or allowed[logits.argmax()]:
            return allowed
        opener = self._vocabulary(self._optional_call.encode())
        if self._matcher.validate_tokens(opener) < len(opener):
            return allowed
        others = allowed & ~self._vocabulary.tokens_leading_to(self._optional_call)
        return others if others.any() else allowed

    def forced_tokens(self) -> list[int]:
        """Return the tokens that must come next, up to the first choice."""
        return self._matcher.compute_ff_tokens()

    def accept(self, token: int) -> bool:
        """Advance past `token`, and return whether the grammar allows it."""
        if token in self._vocabulary.hidden and self._is_in_free_text:
            return True
        return self._matcher.consume_token(token)

    @property
    def _is_in_free_text(self) -> bool:
        return self._has_free_text and self._matcher.is_accepting()


class GrammarCompiler:
    """Compiles grammars for one tokenizer, and keeps the latest in an LRU cache.

    llguidance is imported and given the vocabulary at first use: that takes up to a second, and most models never
    need it.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._cache: dict[tuple[str, bytes], _CompiledGrammar] = {}  # The least recently used comes first.
        self._vocabularies: dict[tuple[str, ...], GrammarVocabulary] = {}
        self._vocabulary_lock = threading.Lock()

    def vocabulary(self, markers: tuple[str, ...]) -> GrammarVocabulary:
        """Return the vocabulary for one format's markers. They come from the model's templates, so there are few."""
        with self._vocabulary_lock:
            if markers not in self._vocabularies:
                self._vocabularies[markers] = GrammarVocabulary(self._tokenizer, markers)
            return self._vocabularies[markers]

    def constraint(self, grammar: Grammar, cache_scope: str) -> GrammarConstraint:
        """Return a new constraint at the start of `grammar`, or raise InvalidInputError.

        Each cache scope compiles for itself, since a quick answer would show that another has sent the same schema.
        """
        key = (cache_scope, hashlib.sha256(msgspec.msgpack.encode(grammar)).digest())
        compiled = self._cache.get(key) or _CompiledGrammar(self._compile(grammar), len(grammar.text))
        with self._lock:
            self._cache.pop(key, None)
            self._cache[key] = compiled
            while len(self._cache) > 1 and self._is_over_capacity():
                del self._cache[next(iter(self._cache))]
            matcher = compiled.matcher.deep_copy()
        return GrammarConstraint(matcher, self.vocabulary(grammar.markers), grammar)

    def _is_over_capacity(self) -> bool:
        characters = sum(compiled.characters for compiled in self._cache.values())
        return len(self._cache) > _MAX_CACHED_GRAMMARS or characters > _MAX_CACHED_CHARACTERS

    def _compile(self, grammar: Grammar) -> "LLMatcher":
        from llguidance import LLMatcher

        tokenizer = self.vocabulary(grammar.markers).for_llguidance
        text = _from_gbnf(grammar.text) if grammar.is_gbnf else grammar.text
        try:
            matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(text), log_level=0)
        except ValueError as error:
            raise _compile_error(grammar, str(error)) from None
        if matcher.is_error():
            raise _compile_error(grammar, matcher.get_error())
        return matcher


def _from_gbnf(text: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        return gbnf_to_lark(text)
    except Exception as error:  # The converter has no error type of its own.
        raise InvalidInputError(f"The grammar is not valid GBNF: {str(error)[:300]}", "invalid_grammar") from None


def _compile_error(grammar: Grammar, cause: str) -> InvalidInputError:
    summary = " ".join(_PLACE_IN_GRAMMAR.sub("", _QUOTED_GRAMMAR.sub("", cause)).split())[:400]
    if grammar.is_gbnf:
        return InvalidInputError(f"The grammar cannot be enforced: {summary}", "invalid_grammar")
    if "schema too large" in summary:
        summary = "it has more than 50000 parts, once `allOf`, `anyOf` and `$ref` are expanded."
    return InvalidInputError(f"The JSON schema cannot be enforced: {summary}", "invalid_json_schema")
