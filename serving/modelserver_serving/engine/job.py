"""One generation inside the engine: its tokens so far, and how logits become its next tokens."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from modelserver_kernels import NO_TOKEN, Draw, Kernels
from modelserver_serving.engine.grammar import GrammarCompiler
from modelserver_serving.engine.guide import Guide
from modelserver_serving.engine.messages import Event, Finished, Generate, PromptScored, RequestFailed, Score, Token
from modelserver_serving.engine.native_sampling import NativeSampler
from modelserver_serving.engine.prefix_cache import CachedSequence
from modelserver_serving.engine.prompt_images import PromptImages
from modelserver_serving.engine.sampling import NoTokenPossibleError, NumpySampler, compute_logprobs
from modelserver_serving.engine.speculation import PromptLookupDrafter
from modelserver_serving.runners.interface import Adapter, Floats
from modelserver_serving.runners.vocabulary import Vocabulary


class PendingPrefix(NamedTuple):
    """A prefix that a running job is still prefilling, and that a waiting job will then reuse."""

    producer: "Job"
    length: int


class Job:
    """The state of one `Generate` command, from the scheduler's queue to its last token.

    Thousands may wait in the queue, so all that takes memory is built only at its first use.
    """

    def __init__(
        self,
        request: Generate,
        vocabulary: Vocabulary,
        grammars: GrammarCompiler | None = None,
        kernels: Kernels | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        self.request = request
        self.caller = request.caller
        self.adapter = adapter
        self.cache_scope = request.caller.cache_scope
        """Only jobs with the same scope share KV cache. An adapter changes all of it, so each has its own."""
        if request.adapter:
            self.cache_scope += f" with {request.adapter.digest}"
        self.sequence: CachedSequence | None = None
        """The job's place in the KV cache, which it has only while it runs."""
        self.started = False
        self.done = False
        self.snapshot_lengths: set[int] = set()
        """Lengths at which to snapshot a recurrent state, since other requests branch off there."""
        self.pending_prefix: PendingPrefix | None = None
        self.has_unusable_logits = False
        """Whether the last step gave it logits that are not finite."""
        self.retries = 0
        """How often it has been computed afresh for that reason."""

        self._vocabulary = vocabulary
        self._grammars = grammars
        self._kernels = kernels
        self._presampled: list[int] = []
        self._prompt_logprobs: list[Score] | None = [] if request.score_prompt else None
        """The prompt's logprobs so far. None if they are not wanted, or have been sent."""

    @cached_property
    def tokens(self) -> list[int]:
        """The prompt, and the output so far."""
        return [*self.request.prompt, *self.request.output]

    @cached_property
    def images(self) -> PromptImages:
        return PromptImages(self.request.images, self.caller.cache_scope)

    @cached_property
    def drafter(self) -> PromptLookupDrafter:
        return PromptLookupDrafter(self.tokens)

    @cached_property
    def _sampler(self) -> NativeSampler | NumpySampler:
        request = self.request
        banned = list(self._vocabulary.suppressed)
        if request.ignore_eos and (request.grammar is None or request.grammar.has_free_text):
            # Banned rather than skipped, since a model that goes on after its end token writes noise.
            banned += self._vocabulary.end
        text_tokens = [token for token in request.prompt if token >= 0] if request.images else request.prompt
        sampler: NativeSampler | NumpySampler
        if self._kernels:
            sampler = NativeSampler(self._kernels, request.sampling, text_tokens, banned)
        else:
            sampler = NumpySampler(request.sampling, text_tokens, banned)
        for token in request.output:
            sampler.accept(token)
        return sampler

    @cached_property
    def _guide(self) -> Guide | None:
        if not self.request.grammar and not self.request.reasoning_limit:
            return None
        assert self._grammars is not None
        return Guide(self.request, self._grammars)

    @property
    def _forced_token(self) -> int | None:
        return self._guide.forced_token if self._guide else None

    @property
    def computed_length(self) -> int:
        """How many of the tokens are in the KV cache."""
        return len(self.sequence.tokens) if self.sequence else 0

    @property
    def first_logits_position(self) -> int:
        """The first position whose logits are still needed. All tokens before it may come from the prefix cache."""
        if self._prompt_logprobs is None:
            return len(self.tokens) - 1
        return len(self._prompt_logprobs)

    @property
    def remaining_tokens(self) -> int:
        """How many more tokens `max_tokens` allows."""
        return self.request.max_tokens - (len(self.tokens) - len(self.request.prompt))

    def prepare_draws(self, logits: Floats, draft_tokens: list[int]) -> list[Draw]:
        """Describe the rows of `logits` that the step can sample in its native batch.

        `consume_logits` samples any other row by itself.
        """
        if not isinstance(self._sampler, NativeSampler) or self._prompt_logprobs is not None or not len(logits):
            return []
        if self._forced_token is not None:
            return []
        if self._guide is None or self.request.grammar is None:
            return self._sampler.prepare_draws(logits, draft_tokens)
        try:
            # The grammar's mask after a draft token is worth computing only once that token has been accepted.
            return self._sampler.prepare_draws(logits[:1], [], self._guide.allowed_tokens(logits[0]))
        except NoTokenPossibleError:
            return []

    def consume_logits(self, logits: Floats, draft_tokens: list[int], presampled: list[int]) -> Iterator[Event]:
        """Turn a step's logits into events, and verify its draft tokens.

        `logits` has a row for each position from `first_logits_position` on, and `presampled` has the tokens sampled
        for `prepare_draws`. A draft token is accepted if it equals the sampled token. The rows after the first
        rejected one are ignored. A row that is not finite sets `has_unusable_logits`, and ends the step for this job.
        """
        request = self.request
        unverified = iter(draft_tokens)
        self._presampled = presampled
        for row in logits:
            # The maximum is NaN if any logit is. Minus infinity is how some models rule out a token.
            if not np.isfinite(row.max()):
                self.has_unusable_logits = True
                return
            if self._prompt_logprobs is not None:
                position = len(self._prompt_logprobs) + 1
                if position < len(request.prompt):
                    logprobs = compute_logprobs(row, self.tokens[position], request.top_logprobs or 0)
                    self._prompt_logprobs.append(logprobs)
                    continue
                yield PromptScored(request.id, self._prompt_logprobs)
                self._prompt_logprobs = None
            yield from self._generate_token(row)
            # A forced token's logprob needs a step of its own. Without logprobs, the next step computes them all.
            if self._forced_token is not None and request.top_logprobs is None:
                while not self.done and (token := self._forced_token) is not None:
                    yield from self._append(token, None)
                return
            if self.done or self.tokens[-1] != next(unverified, None):
                return

    def _generate_token(self, row: Floats) -> Iterator[Event]:
        """Append the token for one row of logits."""
        request = self.request
        if self.remaining_tokens <= 0:
            self.done = True
            yield Finished(request.id, "length")
            return
        try:
            token = self._choose(row)
        except NoTokenPossibleError as error:
            self.done = True
            yield RequestFailed(request.id, f"Generation cannot go on: {error}.", "generation_failed")
            return
        logprobs = None if request.top_logprobs is None else compute_logprobs(row, token, request.top_logprobs)
        yield from self._append(token, logprobs)

    def _choose(self, row: Floats) -> int:
        presampled = self._presampled.pop(0) if self._presampled else NO_TOKEN
        if self._forced_token is not None:
            return self._forced_token
        if presampled != NO_TOKEN:
            return presampled
        return self._sampler.sample(row, self._guide.allowed_tokens(row) if self._guide else None)

    def _append(self, token: int, logprobs: Score | None) -> Iterator[Event]:
        """Make `token` part of the output, and finish the job if it is the last."""
        self._sampler.accept(token)
        if self._guide:
            self._guide.accept(token)
        self.tokens.append(token)
        self.drafter.advance()
        yield Token(self.request.id, token, logprobs)
        is_end_token = token in self._vocabulary.end
        if is_end_token or self.remaining_tokens <= 0:
            self.done = True
            yield Finished(self.request.id, "stop" if is_end_token else "length")
