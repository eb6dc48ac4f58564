"""Steers one generation: says which tokens may come next, and which must."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from modelserver_serving.engine.grammar import GrammarCompiler
from modelserver_serving.engine.messages import Generate
from modelserver_serving.engine.reasoning_limit import ReasoningWatch
from modelserver_serving.runners.interface import Floats


class Guide:
    """Applies a request's grammar and its reasoning limit.

    All of its state follows from the tokens so far, so an engine that resumes the request forces the same ones.
    """

    def __init__(self, request: Generate, grammars: GrammarCompiler) -> None:
        self._constraint = None
        if request.grammar:
            self._constraint = grammars.constraint(request.grammar, request.caller.cache_scope)
        self._watch = None
        self._closing_tokens: list[int] = []
        if limit := request.reasoning_limit:
            vocabulary = grammars.vocabulary(limit.markers)
            self._watch = ReasoningWatch(limit, vocabulary.tokens)
            self._closing_tokens = vocabulary(limit.closer.encode())
        self._forced: deque[int] = deque()
        self._plan_forced_tokens()
        for token in request.output:
            self.accept(token)

    @property
    def forced_token(self) -> int | None:
        """The next token, if there is no choice."""
        return self._forced[0] if self._forced else None

    def allowed_tokens(self, logits: Floats) -> NDArray[np.bool_] | None:
        """Return a mask over the vocabulary, or None if any token may come next."""
        return self._constraint.allowed_for(logits) if self._constraint else None

    def accept(self, token: int) -> None:
        if self._constraint:
            self._constraint.accept(token)
        if self._watch:
            self._watch.accept(token)
        if self._forced and self._forced.popleft() != token:
            self._forced.clear()
        if not self._forced:
            self._plan_forced_tokens()

    def _plan_forced_tokens(self) -> None:
        if self._watch and self._watch.is_spent:
            self._watch = None
            self._forced.extend(self._closing_tokens)
        elif self._constraint:
            self._forced.extend(self._constraint.forced_tokens())
