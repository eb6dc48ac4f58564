"""The state that handlers work with: what all requests share, and what belongs to one."""

import asyncio
import contextlib
import hashlib
import itertools
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import msgspec
from starlette.types import Scope

from modelserver_core.process.logs import RecentLogs
from modelserver_core.process.tracing import Tracing
from modelserver_core.protocol.caller import Caller
from modelserver_core.protocol.errors import RequestError
from modelserver_core.protocol.ollama import DEFAULT_TAG
from modelserver_core.protocol.request_ids import new_request_id
from modelserver_core.protocol.siblings import SharedWeights
from modelserver_core.request_memory import MemoryLedger
from modelserver_core.uploads import UPLOAD_DISK_LIMITS
from modelserver_serving.api import memory_costs
from modelserver_serving.api.allocator import Allocator
from modelserver_serving.api.bounded_generation import BoundedGeneration
from modelserver_serving.api.metrics import Metrics, TimedGeneration
from modelserver_serving.api.outcomes import Outcomes
from modelserver_serving.api.request_memory import RequestMemory
from modelserver_serving.api.sender import Sender
from modelserver_serving.api.spans import RequestSpans, TracedGeneration
from modelserver_serving.backends.base import Generation, Prompt, ServedModel
from modelserver_serving.backends.slots import Slots
from modelserver_serving.backends.threads import in_thread
from modelserver_serving.chat.reply import Usage
from modelserver_serving.chat.request import Conversation, Message, Options
from modelserver_serving.chat.resume import ResponseIdentity, ResumeState, other_revision
from modelserver_serving.engine.messages import QueuedCommand
from modelserver_serving.response_store.store import ResponseStore

log = logging.getLogger(__name__)

T = TypeVar("T")

SCOPE_KEY = "modelserver.context"
_KEPT_PREFIXES = 256
_TINY_BODY_BYTES = 2 * 1024
_SMALL_BODY_BYTES = 32 * 1024
_PREPARATION_SLOTS = 8
_SLOTS_FOR_A_LARGE_BODY = 4
_LARGE_REQUEST_BYTES = 8 * 2**20
_CHARACTERS_TOKENIZED_AT_ONCE = 64 * 1024
_USUAL_EMBEDDING_WIDTH = 1024
# A client that leaves sooner than this has not given up on a slow server, and must not dilute its figures.
_MIN_ABANDONED_WAIT_SECONDS = 2


class RecentPrefixes:
    """The block hashes of the latest prompts. Each gateway reads them to learn what the others have sent here."""

    def __init__(self) -> None:
        self.total = 0
        """How many have been added since the start."""
        self._latest: deque[str] = deque(maxlen=_KEPT_PREFIXES)

    def add(self, prefix: str) -> None:
        self._latest.append(prefix)
        self.total += 1

    def after(self, count: int) -> list[str]:
        """Return those that came after the first `count`, as far as they are still kept."""
        unseen = self.total - count
        if unseen <= 0:
            return []
        return list(self._latest)[-unseen:]


@dataclass
class AppState:
    """What all requests share."""

    model: ServedModel
    recent_logs: RecentLogs
    metrics: Metrics
    response_store: ResponseStore
    credential_digest: str
    """The digest of the credential that the gateway and the operator send. Empty if there is none."""
    ledger: MemoryLedger
    allocator: Allocator
    tracing: Tracing
    requests_begun: int = 0
    """The requests for the model that have passed the key check."""
    prefixes: RecentPrefixes = field(default_factory=RecentPrefixes)
    outcomes: Outcomes = field(default_factory=Outcomes)
    preparation_slots: WeakValueDictionary[str, Slots] = field(default_factory=WeakValueDictionary)
    """Each caller's slots for parsing, rendering and tokenizing, by its id."""
    embedding_width: int = _USUAL_EMBEDDING_WIDTH
    """The length of the vectors in the last reply. An upstream tells it in no other way."""
    shared_weights: SharedWeights | None = None
    upload_folder: Path | None = None
    upload_disk: MemoryLedger = field(default_factory=lambda: MemoryLedger(UPLOAD_DISK_LIMITS))


class RequestContext:
    """The state of one HTTP request, or of one message on a WebSocket."""

    def __init__(self, app: AppState, path: str, sender: Sender) -> None:
        self.app = app
        self.path = path
        self.id = sender.request_id or new_request_id()
        self.spans = RequestSpans(app.tracing)
        self._awaits_first_token = False
        self.started_at = time.perf_counter()
        self.first_token_at: float | None = None
        self.sender = sender
        self.user_agent = ""
        self.cache_salt = ""
        """The request's `cache_salt`, once its body is parsed."""
        self.is_judged = False
        """Whether the request counts in `Outcomes`. Inference for clients does, and a rollout's checks do not."""
        self.has_key = True
        """Whether the caller has a valid API key, or needs none."""
        self.model = app.model
        """The model, narrowed to the name that the request asks for once its body is parsed."""
        self.named_adapter = ""
        """The adapter that the gateway has found the request's `model` to mean."""
        self.upload_path = ""
        """The temporary file with a form's `file`."""
        self.is_resumed = False
        self.response_identity = ResponseIdentity(
            nonce=secrets.token_hex(12),
            seed=secrets.randbits(63),
            created=int(time.time()),
            revision=app.model.resume_fingerprint,
        )
        self.resume_state = ResumeState() if sender.is_peer else None
        """Only a peer's stream carries checkpoints."""
        self.cleanup = contextlib.AsyncExitStack()
        """Unwound when the request ends, however it ends."""
        self.cleanup.callback(self._release_memory)
        self._preparation = contextlib.AsyncExitStack()
        self.cleanup.push_async_callback(self._preparation.aclose)
        self._has_preparation_slot = False
        self._is_large = False
        self.body_cost = memory_costs.BodyCost()
        self.status = 200
        """The status of a JSON response. A handler may change it."""
        self.usage = Usage()
        self.route_label = "other"
        """The route's path pattern, for metrics."""
        self.outcome = "ok"
        """`ok`, `client_left` or an error's code, for metrics and the access log."""
        self.error_status: int | None = None
        self._id_numbers = itertools.count()

    @property
    def caller(self) -> Caller:
        return self.sender.caller(self.app.credential_digest, self.cache_salt)

    @property
    def owner(self) -> str:
        """Whose stored responses this request may use."""
        return self.sender.owner(self.app.credential_digest)

    @property
    def log_owner(self) -> str:
        """Who may read this request's lines at /logs: those who share its key's prefix cache. Empty without keys."""
        return self.sender.caller(self.app.credential_digest).cache_scope

    @cached_property
    def memory(self) -> RequestMemory:
        """The request's memory, in its caller's share. The caller is known only once its key has been checked."""
        return RequestMemory(self.app.ledger, self.caller.id)

    def _release_memory(self) -> None:
        self.memory.release()
        if self.outcome != "ok" or self.memory.peak_bytes > _LARGE_REQUEST_BYTES:
            self.app.allocator.note_ended_request(self.memory.peak_bytes)
        self.resume_state = None  # An idle connection still refers to its last request's context.

    @property
    def created(self) -> int:
        """The reply's Unix time."""
        return self.response_identity.created

    def new_id(self, prefix: str = "") -> str:
        """Return the next id for the reply or a part of it. A replica that resumes the reply makes the same ids."""
        digest = hashlib.sha256(f"{self.response_identity.nonce} {next(self._id_numbers)}".encode())
        return prefix + digest.hexdigest()[:24]

    async def select_model(self, name: str) -> None:
        """Narrow `model` to the name that the request asks for."""
        if name not in self.model.names:
            name = name.removesuffix(DEFAULT_TAG)
        self.model = await self.model.for_request(self.named_adapter or name, is_adapter=bool(self.named_adapter))
        self.spans.record_models(name, self.model.name)
        digest = self.model.adapter.digest if self.model.adapter else ""
        if self.is_resumed and digest != self.response_identity.adapter:
            raise other_revision()
        self.response_identity = msgspec.structs.replace(self.response_identity, adapter=digest)

    async def begin_preparing(self, body_length: int) -> None:
        """Wait until few of the caller's other bodies are being parsed, rendered or tokenized.

        That briefly takes many times a body's size, so a burst of requests would not fit into the share all at once.
        """
        if body_length > _SMALL_BODY_BYTES:
            self._is_large = True
        if body_length <= _TINY_BODY_BYTES or self._has_preparation_slot:
            return
        caller = self.caller
        slots = self.app.preparation_slots.setdefault(caller.id, Slots(_PREPARATION_SLOTS))
        count = _SLOTS_FOR_A_LARGE_BODY if self._is_large else 1
        await self._preparation.enter_async_context(slots.hold(caller, count))
        self._has_preparation_slot = True

    async def end_preparing(self) -> None:
        """Give back the preparation's slots and memory, before waiting for the model or for the client."""
        self.memory.hold("preparing", 0)
        await self._preparation.aclose()

    async def compute(self, work: Callable[[], T]) -> T:
        """Do work that grows with the body's size. For a small body, a thread would cost more than the work."""
        return await in_thread(work) if self._is_large else work()

    def hold_for_tokenizing(self, text_bytes: int, other_bytes: int = 0) -> None:
        """Hold the memory for tokenizing a text, in which every byte may be a token."""
        self.memory.hold("preparing", text_bytes * memory_costs.TOKENIZING_BYTES + other_bytes)

    async def chat_prompt(self, to_conversation: Callable[[], Conversation], counting: bool = False) -> Prompt:
        """Make the request's conversation, and turn it into a prompt."""
        conversation = replace(await self.compute(to_conversation), caller=self.caller)
        self.spans.record_input(conversation.messages)
        cost = self.body_cost.without_images(sum(image.base64_length for image in conversation.images))
        if conversation.images:
            conversation = await self._with_readable_images(conversation)
        if longest_text := self.model.longest_tokenized_text(counting):
            indentation = await self.compute(lambda: memory_costs.indentation_cost(conversation))
            self.hold_for_tokenizing(min(cost.length, longest_text), cost.rendering + indentation)
        return await self.model.chat_prompt(conversation, counting)

    async def _with_readable_images(self, conversation: Conversation) -> Conversation:
        """Refuse images that the model cannot read, and fetch those that are given by address."""
        settings = self.model.spec.images
        if not self.model.info("generate").reads_images:
            raise RequestError("This model is served as a text-only one, so it cannot read images.", "text_only_model")
        conversation.check()
        if not any(image.url for image in conversation.images):
            return conversation
        from modelserver_serving.api.image_fetch import with_fetched_images  # Late, since it loads an HTTP client.

        fetched = await with_fetched_images(conversation, settings.allowed_hosts, partial(self.memory.add, "images"))
        # An upstream is sent each as base64, as often as the conversation has it.
        self.memory.hold("images", 2 * sum(image.base64_length for image in fetched.images if image.url))
        return fetched

    async def text_prompts(self, texts: Sequence[str]) -> list[Prompt]:
        """Turn raw texts into prompts, a few at a time, since only then is it known how many tokens they hold."""
        if self.spans.is_recording:
            self.spans.record_input([Message("user", text) for text in texts])
        longest_text = self.model.longest_tokenized_text()
        prompts = []
        for batch in _batches(texts):
            self.hold_for_tokenizing(sum(min(len(text.encode()), longest_text) for text in batch))
            tokenized = await self.model.text_prompts(batch, self.caller)
            self.memory.hold("preparing", 0)
            self.memory.add("prompts", sum(len(prompt.tokens) for prompt in tokenized) * memory_costs.TOKEN_BYTES)
            prompts += tokenized
        return prompts

    async def score(self, kind: type[QueuedCommand], *arguments: Any) -> Any:
        """Embed, rerank or transcribe. `arguments` are the command's fields after its id."""
        await self.end_preparing()
        return await self.model.score(kind, *arguments, caller=self.caller)

    async def generate(self, prompts: Sequence[Prompt], options: Options, keeps_reply: bool = True) -> Generation:
        """Start a generation that is cancelled when the request ends.

        `keeps_reply` is false for a handler that passes each update on and forgets it.
        """
        options = replace(options, caller=self.caller)
        self.model.check(prompts, options)
        await self.end_preparing()
        self.memory.hold("prompts", memory_costs.generation_cost(prompts, options))
        self._awaits_first_token = True
        self.spans.record_submission(options)
        running = await self.cleanup.enter_async_context(contextlib.AsyncExitStack())
        generation = await running.enter_async_context(
            self.model.generate(prompts, options, self.usage, self.response_identity.seed, self.resume_state)
        )
        bounded = BoundedGeneration(generation, options, self.memory, keeps_reply)
        if self.model.runs_ahead_of_clients:
            watcher = asyncio.create_task(bounded.watch_unread_events(running.aclose))
            self.cleanup.callback(watcher.cancel)
        timed = TimedGeneration(bounded, self.app.metrics, self._record_first_token)
        if not self.spans.is_recording:
            return timed
        self.spans.follow(generation)
        return TracedGeneration(timed, self.spans)

    def record_abandoned_wait(self) -> None:
        """Count the wait of a client that left before its first token. A very slow revision has no other figures."""
        seconds = time.perf_counter() - self.started_at
        if self._awaits_first_token and seconds >= _MIN_ABANDONED_WAIT_SECONDS:
            self.app.outcomes.count_first_token(seconds)

    def _record_first_token(self) -> None:
        self._awaits_first_token = False
        self.first_token_at = time.perf_counter()
        seconds = self.first_token_at - self.started_at
        self.app.metrics.time_to_first_token.observe(seconds)
        # A resumed reply starts with tokens that another replica computed.
        is_resumed = self.resume_state is not None and bool(self.resume_state.past)
        if self.is_judged and not is_resumed:
            self.app.outcomes.count_first_token(seconds)

    def fail(self, error: RequestError) -> None:
        """Note that the request ends with `error`."""
        self.error_status = error.status
        self.outcome = error.code

    def report_unexpected_error(self) -> RequestError:
        """Log the exception that is being handled, and return the error to send to the client in its place."""
        log.exception("Request %s failed", self.id, extra={"owner": self.log_owner})
        return RequestError(f"The server failed. Its log has the cause, under {self.id}.", "server_error", 500)


def _batches(texts: Sequence[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    characters = 0
    for text in texts:
        if batch and characters + len(text) > _CHARACTERS_TOKENIZED_AT_ONCE:
            yield batch
            batch, characters = [], 0
        batch.append(text)
        characters += len(text)
    yield batch


def context_of(scope: Scope) -> RequestContext:
    """Return the context that `RequestLifecycleMiddleware` gave to a request."""
    context: RequestContext = scope[SCOPE_KEY]
    return context
