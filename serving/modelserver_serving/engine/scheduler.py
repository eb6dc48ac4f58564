"""Continuous batching with chunked prefill: decides which tokens each step computes.

A step decodes one token for every request that is past its prompt, and then prefills as much of the other prompts as
keeps the step short. A step with no prefill may verify draft tokens instead (speculative decoding). Callers take turns
at the slots and at the prefill, and `fairness.py` says which job is preempted when slots or the KV cache run out.
A prompt is prefilled only up to an image that has yet to be encoded, which is done bit by bit between steps.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import NamedTuple

from modelserver_kernels import Kernels
from modelserver_serving.engine.adapters import AdapterTurns
from modelserver_serving.engine.cost_model import CostModel
from modelserver_serving.engine.fair_queue import FairQueue
from modelserver_serving.engine.fairness import PrefillTurns, victim_for_cache, victim_for_slot, victim_of_full_cache
from modelserver_serving.engine.image_store import ImageKey, ImageStore
from modelserver_serving.engine.job import Job, PendingPrefix
from modelserver_serving.engine.messages import REPLICA_UNAVAILABLE, Event, ImageFile, RequestFailed, Started
from modelserver_serving.engine.parking import Parking
from modelserver_serving.engine.prefix_cache import CachedSequence, PrefixCache, PrefixMatch, common_prefix_length
from modelserver_serving.runners.image_span import whole_spans_length
from modelserver_serving.runners.interface import Chunk, Floats, Runner

_MAX_DRAFT_TOKENS = 15
# A shorter prefix is quicker to recompute than to wait for or to snapshot.
_MIN_SHARED_PREFIX = 32
# A chat template may render the last tokens of a prompt differently once the answer has become history.
_TEMPLATE_TAIL_TOKENS = 16
_MAX_RETRIES_AFTER_UNUSABLE_LOGITS = 2


class _BatchEntry(NamedTuple):
    """One job's part of a step."""

    job: Job
    chunk: Chunk
    draft_tokens: list[int]
    """The chunk ends with these."""


class Scheduler:
    """Batches jobs onto one runner. It holds no tensor code."""

    def __init__(
        self,
        runner: Runner,
        speculate: bool,
        clock: Callable[[], float] = time.perf_counter,
        kernels: Kernels | None = None,
        parking: Parking | None = None,
        images: ImageStore | None = None,
    ) -> None:
        self.cache = PrefixCache(runner, self._park)
        self._parking = parking
        self._images = images
        self._runner = runner
        self._shape = runner.shape
        # Rejected draft tokens must be cut off again, which a recurrent state does not allow.
        self._speculate = speculate and runner.shape.can_truncate
        self._clock = clock
        self._kernels = kernels
        self._cost_model = CostModel(runner.shape.tile_rows)
        self._jobs: dict[int, Job] = {}
        self._waiting: FairQueue[Job] = FairQueue()
        self._running: list[Job] = []  # Oldest first.
        self._without_room: set[Job] = set()
        """Waiting jobs that the KV cache had no room for. They are not tried again until a job leaves."""
        self._prefill_turns = PrefillTurns()
        self._adapter_turns = AdapterTurns(clock)

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    def add(self, job: Job) -> None:
        self._jobs[job.request.id] = job
        self._waiting.push(job, job.caller, job.request.request_id)

    def cancel(self, request_id: int) -> None:
        """Drop a job, whether it is running or waiting. An unknown id is ignored."""
        if job := self._jobs.get(request_id):
            self._remove(job)
        if self._images and self.is_idle:
            self._images.encode_some({})  # No step follows that would drop its image.

    def step(self) -> list[Event]:
        """Do `admit`, `encode_images` and `compute`, and return the events of all."""
        return self.admit() + self.encode_images() + self.compute()

    def admit(self) -> list[Event]:
        """Decide which jobs run in the next step, and return the `Started` event of each that is new."""
        self._preempt_until_running_jobs_fit()
        return self._admit_waiting_jobs()

    def encode_images(self) -> list[Event]:
        """Work for a moment on an image that a running job waits for. The events are those of jobs that have failed."""
        if self._images is None:
            return []
        waiting = self._look_ahead_at_images(self._images)
        failed_key = self._images.encode_some(dict(waiting.values()))
        events: list[Event] = []
        for job, (key, _) in waiting.items():
            if key == failed_key:
                self._remove(job)
                events.append(RequestFailed(job.request.id, "An image could not be encoded."))
        if waiting:
            self._look_ahead_at_images(self._images)
        return events

    def compute(self) -> list[Event]:
        """Schedule one batch of the running jobs, run it, and return the events that it produced."""
        events: list[Event] = []
        jobs = self._adapter_turns.select(self._running)
        decoding = [job for job in jobs if job.computed_length == len(job.tokens) - 1]
        prefills = self._schedule_prefills(jobs, len(decoding))
        decodes = self._schedule_decodes(decoding, may_speculate=self._speculate and not prefills)
        batch = decodes + prefills
        if not batch:
            return events

        began = self._clock()
        logits = self._runner.run([entry.chunk for entry in batch])
        draft_tokens = sum(len(entry.draft_tokens) for entry in decodes)
        prefill_tokens = sum(len(entry.chunk.tokens) for entry in prefills)
        self._cost_model.record(len(decodes), draft_tokens, prefill_tokens, self._clock() - began)

        presampled = self._sample_batch(batch, logits)
        for entry, rows, tokens in zip(batch, logits, presampled, strict=True):
            events += self._apply_output(entry, rows, tokens)
        # A copy may take the cells that have left another sequence's window, so all drafts are cut off first.
        for entry in batch:
            sequence = entry.job.sequence
            if sequence and len(sequence.tokens) in entry.job.snapshot_lengths:
                self.cache.snapshot(sequence)
        if failed := [entry.job for entry in batch if entry.job.has_unusable_logits]:
            events += self._recover_from_unusable_logits(failed)
        return events

    def _look_ahead_at_images(self, store: ImageStore) -> dict[Job, tuple[ImageKey, ImageFile]]:
        """Give the running jobs their next images, and return those that lack one, each with that image."""
        waiting = {}
        for job in self._running:
            job.images.look_ahead(job.computed_length, store)
            if job.images.awaited:
                waiting[job] = job.images.awaited
        return waiting

    def _preempt_until_running_jobs_fit(self) -> None:
        """Reserve KV cache for each running job's next token, by preemption of other jobs if need be."""
        for job in list(self._running):
            while job.sequence and not self.cache.reserve(job.sequence, len(job.tokens)):
                victim = victim_of_full_cache(self._running)
                self._preempt(victim)
                self._without_room.add(victim)

    def _admit_waiting_jobs(self) -> list[Event]:
        """Start waiting jobs in their turns, for as long as they can get a slot and room in the KV cache."""
        events: list[Event] = []
        # A job that waits for another job's prefix, or for a parked one, keeps its place in the queue, and a slot.
        deferred: list[Job] = []
        while self._waiting:
            slots_held = Counter(job.caller.id for job in (*self._running, *deferred))
            job = self._waiting.peek(slots_held)
            if job in self._without_room and self._running:
                break
            victim = None
            if slots_held.total() >= self._shape.concurrency:
                victim = victim_for_slot(self._running, job, slots_held[job.caller.id])
                if victim is None:
                    break
            self._waiting.pop(slots_held)
            if victim:
                self._preempt(victim)
            if self._must_wait_for_prefix(job) or not self._restore_parked_prefix(job):
                deferred.append(job)
            elif not self._start_with_preemption(job):
                self._requeue(job)
                self._without_room.add(job)
                break
            elif not job.started:  # A preempted job has reported its start before.
                job.started = True
                cached_tokens = min(job.computed_length, len(job.request.prompt))
                events.append(Started(job.request.id, cached_tokens))
        for job in reversed(deferred):
            self._requeue(job)
        return events

    def _must_wait_for_prefix(self, job: Job) -> bool:
        if _is_prefix_still_pending(job):
            return True
        job.pending_prefix = self._find_pending_prefix(job)
        if job.pending_prefix and self._shape.needs_snapshots:
            job.pending_prefix.producer.snapshot_lengths.add(job.pending_prefix.length)
        return job.pending_prefix is not None

    def _find_pending_prefix(self, job: Job) -> PendingPrefix | None:
        """Find a running job in the same cache scope that is about to prefill much more of `job` than is cached."""
        for producer in self._running:
            if producer.cache_scope != job.cache_scope:
                continue
            common_length = common_prefix_length(producer.tokens, job.tokens, job.first_logits_position)
            length = whole_spans_length(common_length, job.images.spans)
            if length > producer.computed_length and length >= self._match(job).length + _MIN_SHARED_PREFIX:
                return PendingPrefix(producer, length)
        return None

    def _park(self, sequence: CachedSequence) -> None:
        if self._parking:
            self._parking.park(sequence, self.cache, self._cost_model)

    def _restore_parked_prefix(self, job: Job) -> bool:
        """Bring back what is parked of the job's tokens. Return False if the job must wait for that."""
        if self._parking is None:
            return True
        scope = job.cache_scope
        return self._parking.restore(job.tokens, job.first_logits_position, scope, self.cache, self._cost_model)

    def _match(self, job: Job) -> PrefixMatch:
        return self.cache.match(job.tokens, job.first_logits_position, job.cache_scope)

    def _start_with_preemption(self, job: Job) -> bool:
        """Start the job, taking KV cache from callers that hold more than their share. Return whether it fits."""
        while not self._try_start(job):
            victim = victim_for_cache(self._running, job)
            if victim is None:
                return False
            self._preempt(victim)
            self._without_room.add(victim)
        return True

    def _try_start(self, job: Job) -> bool:
        """Give the job a sequence and KV cache for all its tokens, or return False if there is no room."""
        match = self._match(job)
        sequence = self.cache.acquire(match, job.cache_scope, job.images.spans)
        if not self.cache.reserve(sequence, len(job.tokens)):
            self.cache.release(sequence)
            return False
        if self._shape.needs_snapshots:
            # Later prompts are likely to branch off where this one did, just before its end, or after its last image.
            before_tail = whole_spans_length(len(job.request.prompt) - _TEMPLATE_TAIL_TOKENS, job.images.spans)
            image_ends = [image.spans[-1].end for image in job.request.images[-1:]]
            for length in (match.longest_common, before_tail, *image_ends):
                if length >= len(sequence.tokens) + _MIN_SHARED_PREFIX:
                    job.snapshot_lengths.add(length)
        job.sequence = sequence
        self._running.append(job)
        return True

    def _schedule_prefills(self, jobs: Sequence[Job], decode_count: int) -> list[_BatchEntry]:
        """Chunked prefill: share out what the decodes leave of the step among the unfinished prompts."""
        prefilling = [job for job in jobs if job.computed_length < len(job.tokens) - 1]
        token_budget = self._cost_model.prefill_budget(decode_count, self._shape.batch_tokens - decode_count)
        logits_budget = self._shape.batch_outputs - decode_count
        entries = []
        callers_with_first_token: set[str] = set()
        for job in self._prefill_turns.next_order(prefilling):
            start = job.computed_length
            first_with_logits = max(start, job.first_logits_position)
            end = min(len(job.tokens), start + token_budget, first_with_logits + logits_budget)
            for length in job.snapshot_lengths:
                if start < length < end:
                    end = length  # A snapshot can be taken only between steps.
            end = job.images.chunk_end(start, end)
            # One caller's first token does not wait for a chunk from the middle of another's long prompt.
            delays_another = end < len(job.tokens) and callers_with_first_token - {job.caller.id}
            if end <= start or delays_another:
                continue
            entry = _batch_entry(job, end, [])
            entries.append(entry)
            token_budget -= end - start
            logits_budget -= entry.chunk.outputs
            if end == len(job.tokens):
                callers_with_first_token.add(job.caller.id)
        self._prefill_turns.record([entry.job for entry in entries])
        return entries

    def _schedule_decodes(self, decoding: list[Job], may_speculate: bool) -> list[_BatchEntry]:
        """Schedule each job's last token, followed by any draft tokens that are worth verifying."""
        draft_counts: dict[Job, int] = self._allot_draft_tokens(decoding) if may_speculate else {}
        entries = []
        for job in decoding:
            assert job.sequence is not None
            draft_tokens = job.drafter.draft(draft_counts.get(job, 0))
            if draft_tokens and not self.cache.reserve(job.sequence, len(job.tokens) + len(draft_tokens)):
                draft_tokens = []
            entries.append(_batch_entry(job, len(job.tokens), draft_tokens))
        return entries

    def _allot_draft_tokens(self, decoding: list[Job]) -> Counter[Job]:
        """Give draft tokens to the jobs most likely to accept them, while the expected gain exceeds the cost."""
        spare_rows = min(self._shape.batch_outputs, self._shape.batch_tokens) - len(decoding)
        candidates: list[tuple[float, Job]] = []
        for job in decoding:
            limit = min(spare_rows, _MAX_DRAFT_TOKENS, job.remaining_tokens - 1)
            for probability in job.drafter.acceptance_probabilities(limit):
                candidates.append((probability, job))
        candidates.sort(key=lambda candidate: -candidate[0])
        probabilities = [probability for probability, _ in candidates[:spare_rows]]
        count = self._cost_model.best_draft_count(len(decoding), probabilities)
        return Counter(job for _, job in candidates[:count])

    def _sample_batch(self, batch: list[_BatchEntry], logits: list[Floats]) -> list[list[int]]:
        """Sample the whole step in one native batch, and return each entry's tokens.

        Without the kernels all the lists are empty, and each job samples its own rows later.
        """
        if self._kernels is None:
            return [[] for _ in batch]
        draws = [entry.job.prepare_draws(rows, entry.draft_tokens) for entry, rows in zip(batch, logits, strict=True)]
        tokens = iter(self._kernels.sample(list(chain.from_iterable(draws))))
        return [list(islice(tokens, len(entry_draws))) for entry_draws in draws]

    def _apply_output(self, entry: _BatchEntry, logits: Floats, presampled: list[int]) -> list[Event]:
        """Advance one job by its part of the step, and bring the prefix cache up to date."""
        job = entry.job
        sequence = job.sequence
        assert sequence is not None
        sequence.tokens += entry.chunk.tokens
        events = list(job.consume_logits(logits, entry.draft_tokens, presampled))
        if entry.draft_tokens:
            accepted_length = common_prefix_length(sequence.tokens, job.tokens, len(job.tokens) - 1)
            self.cache.truncate(sequence, accepted_length)
        if job.done:
            self._remove(job)
        return events

    def _recover_from_unusable_logits(self, failed: list[Job]) -> list[Event]:
        """Drop all KV cache that may hold the bad values, and compute the jobs afresh. Fail those out of retries."""
        # Sequences that begin alike may share cells, or be copies of one state.
        beginnings = {(job.cache_scope, job.tokens[0]) for job in failed}

        def is_suspect(sequence: CachedSequence) -> bool:
            if self._runner.reads_other_cells:
                return True
            return bool(sequence.tokens) and (sequence.scope, sequence.tokens[0]) in beginnings

        for job in self._running[::-1]:
            if job.sequence and is_suspect(job.sequence):
                self._preempt(job)
        self.cache.clear(is_suspect)
        if self._parking:
            self._parking.clear(lambda scope, tokens: (scope, tokens[0]) in beginnings)
        if self._runner.reads_other_cells:
            self._runner.erase()
        self._without_room.clear()

        events: list[Event] = []
        for job in failed:
            job.has_unusable_logits = False
            job.retries += 1
            if job.retries > _MAX_RETRIES_AFTER_UNUSABLE_LOGITS:
                self._remove(job)
                message = "Generation cannot go on: the model gave no usable logits."
                events.append(RequestFailed(job.request.id, message, REPLICA_UNAVAILABLE))
        return events

    def _preempt(self, job: Job) -> None:
        self._release(job)
        self._requeue(job)

    def _requeue(self, job: Job) -> None:
        self._waiting.push(job, job.caller, job.request.request_id, first=True)

    def _remove(self, job: Job) -> None:
        """Forget a job that has ended or was cancelled."""
        del self._jobs[job.request.id]
        self._waiting.remove(job)
        if job.sequence:
            self._release(job)
        self._without_room.clear()

    def _release(self, job: Job) -> None:
        """Take a job out of the running set. Its tokens stay in the prefix cache."""
        assert job.sequence is not None
        self._running.remove(job)
        self.cache.release(job.sequence)
        job.sequence = None
        job.images.release()


def _is_prefix_still_pending(job: Job) -> bool:
    """Whether the job waits for a prefix whose producer is still running and has not yet computed all of it."""
    if job.pending_prefix is None:
        return False
    producer, length = job.pending_prefix
    return producer.sequence is not None and producer.computed_length < length


def _batch_entry(job: Job, end: int, draft_tokens: list[int]) -> _BatchEntry:
    """Schedule the job's uncomputed tokens up to position `end`, and then the draft tokens."""
    assert job.sequence is not None
    start = job.computed_length
    first_with_logits = max(start, job.first_logits_position)
    outputs = max(0, end - first_with_logits) + len(draft_tokens)
    tokens = job.tokens[start:end] + draft_tokens
    chunk = Chunk(job.sequence.id, start, tokens, outputs, job.sequence.cells, job.adapter)
    if job.request.images:
        end += len(draft_tokens)
        chunk = chunk._replace(images=job.images.rows(start, end), positions=job.images.positions(start, end))
    return _BatchEntry(job, chunk, draft_tokens)
