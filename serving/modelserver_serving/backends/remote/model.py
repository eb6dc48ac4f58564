"""The model for `backend: remote`, which forwards requests to upstreams and checks their health."""

import asyncio
import contextlib
import copy
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

import aiohttp

from modelserver_core.protocol.caller import ANONYMOUS, Caller
from modelserver_core.protocol.errors import RequestError
from modelserver_core.spec.backends import Remote
from modelserver_core.spec.resource import ModelServer, Task
from modelserver_serving.backends.base import Generation, Prompt, ServedModel, State
from modelserver_serving.backends.limits import check_choice_count
from modelserver_serving.backends.remote.errors import UpstreamError
from modelserver_serving.backends.remote.failover import Failover, StartedResponse
from modelserver_serving.backends.remote.generation import UpstreamGeneration, read_first_chunk
from modelserver_serving.backends.remote.request import completion_request, estimate_prompt_tokens
from modelserver_serving.backends.remote.scoring import EmbeddingRequest, RerankRequest
from modelserver_serving.backends.remote.stream import read_body
from modelserver_serving.backends.remote.updates import ChunkTranslator
from modelserver_serving.backends.remote.upstream import UpstreamClient
from modelserver_serving.backends.slots import Slots
from modelserver_serving.backends.threads import in_thread
from modelserver_serving.chat.decoding import TokenBytes
from modelserver_serving.chat.output import OutputParserConfig
from modelserver_serving.chat.reply import Usage
from modelserver_serving.chat.request import Conversation, Options, unsupported
from modelserver_serving.chat.resume import ResumeState
from modelserver_serving.engine import messages

T = TypeVar("T")

_DEFAULT_CONCURRENCY = 64
_DEFAULT_QUEUE_SECONDS = 30
# How many health checks an upstream may fail at start before it counts as dead.
_STARTUP_CHECKS = 3
_MAX_BACKOFF_EXPONENT = 12
_NO_TOKENIZER = "This backend has no tokenizer, so working with tokens"


class RemoteModel(ServedModel):
    """A model that upstreams compute. It yields the same updates as our own engine, so every protocol works."""

    def __init__(self, resource: ModelServer, remote: Remote, secrets: Path | None) -> None:
        super().__init__(resource)
        spec = resource.spec
        self._read_timeout = remote.timeout_seconds
        self._check_interval = remote.health_seconds
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            trust_env=spec.backend == "remote",  # A sidecar is never reached through a proxy.
        )
        self._upstreams = [UpstreamClient(upstream, spec, secrets, self._session) for upstream in remote.upstreams]
        self._slots = Slots(
            spec.max_concurrency or _DEFAULT_CONCURRENCY,
            spec.limits.max_queue,
            spec.limits.queue_seconds or _DEFAULT_QUEUE_SECONDS,
        )
        self._failover = Failover(remote.retries, remote.timeout_seconds)
        names = [self.name]
        for upstream in self._upstreams:
            names += upstream.selectable_models
        self._names = list(dict.fromkeys(names))
        self._selected_model: str | None = None
        """Set in the copies that `named` returns."""

    @property
    def names(self) -> list[str]:
        return self._names

    def named(self, name: str) -> Self:
        """Return a view that uses only the upstreams which offer `name`, or the model itself for any other name."""
        selectable = self._names[1:]
        if name not in selectable:
            name = name.partition("/")[2]  # The gateway passes a name on with its namespace.
        if name not in selectable:
            return self
        view = copy.copy(self)
        view.name = name
        view._selected_model = name
        view._upstreams = [upstream for upstream in self._upstreams if name in upstream.selectable_models]
        return view

    async def run(self) -> None:
        """Check the upstreams' health for ever. It never gives up, since restarting this pod would not fix one."""
        async with self._session:
            await asyncio.gather(*(self._monitor(upstream) for upstream in self._upstreams))

    async def _monitor(self, upstream: UpstreamClient) -> None:
        """Check one upstream: at a fixed interval while it is healthy, and with exponential backoff while it is not."""
        breaker = upstream.breaker
        failed_checks = 0
        while True:
            breaker.opened.clear()
            error = await upstream.check_health()
            self._record_check(upstream, error, is_last_startup_check=failed_checks + 1 >= _STARTUP_CHECKS)
            failed_checks = 0 if breaker.is_healthy else failed_checks + 1
            if error is None or breaker.is_healthy:
                self.ready.set()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(breaker.opened.wait(), self._check_interval)
            backoff = 0.0
            if not breaker.is_healthy:
                exponent = min(failed_checks - 1, _MAX_BACKOFF_EXPONENT)
                backoff = min(2.0**exponent, self._check_interval)
            await asyncio.sleep(max(backoff, breaker.retry_after_seconds))

    def _record_check(self, upstream: UpstreamClient, error: UpstreamError | None, is_last_startup_check: bool) -> None:
        """Pass a health check's outcome to the circuit breaker. A starting upstream's first failures do not open it."""
        in_grace_period = upstream.breaker.state == "starting" and not is_last_startup_check
        if error and not error.is_rate_limit and in_grace_period:
            upstream.breaker.last_error = str(error)
        else:
            upstream.breaker.record_check(error)

    @property
    def state(self) -> State:
        if self.problem:
            return "failed"
        states = {upstream.breaker.state for upstream in self._upstreams}
        if "healthy" in states:
            return "ok"
        if "starting" in states:
            return "loading"
        return "unavailable"

    @property
    def open_requests(self) -> int:
        return self._slots.busy + self._slots.waiting

    @property
    def load(self) -> int:
        # One request cannot be spread over replicas, so its further choices are no reason to add any.
        return self._slots.wanted

    @property
    def tokens(self) -> TokenBytes:
        raise unsupported(_NO_TOKENIZER)

    def details(self) -> dict[str, Any]:
        return {
            "backend": self.spec.backend,
            "slots": {"total": self._slots.total, "busy": self._slots.busy},
            "queue": self._slots.waiting,
            "upstreams": [upstream.report() for upstream in self._upstreams],
        }

    def end_answers(self, message: str) -> None:
        self._failover.abort_all(message)

    def _info(self, task: Task | None) -> messages.ModelInfo:
        if task == "transcribe":
            raise unsupported("On this backend, transcription")
        # An upstream's task cannot be detected, so with `auto` every task is passed on.
        served_task = (task or "generate") if self.spec.task == "auto" else self.spec.task
        return messages.ModelInfo(
            self.spec.backend,
            served_task,
            "",
            0,
            self.spec.context_length or 0,
            self._slots.total,
            0,
            None,
            reads_images=self.spec.images.enabled,
        )

    async def call(self, kind: type[messages.UnaryCommand], *arguments: Any, caller: Caller = ANONYMOUS) -> Any:
        raise unsupported(_NO_TOKENIZER)

    async def chat_prompt(self, conversation: Conversation, counting: bool = False) -> Prompt:
        if counting:
            raise unsupported(_NO_TOKENIZER)
        conversation.check()
        return Prompt([], given=conversation)

    async def text_prompts(self, texts: Sequence[str], caller: Caller = ANONYMOUS) -> list[Prompt]:
        if not all(texts):
            raise RequestError("The prompt is empty.", param="prompt")
        return [Prompt([], given=text) for text in texts]

    async def with_suffix(self, prompts: Sequence[Prompt], suffix: str, caller: Caller) -> list[Prompt]:
        return [replace(prompt, suffix=suffix) for prompt in prompts]

    async def check_constraint(self, config: OutputParserConfig, caller: Caller) -> None:
        # Most upstreams would ignore it without a word.
        raise unsupported("On this backend, a schema or a grammar in a raw completion")

    async def score(self, kind: type[messages.QueuedCommand], *arguments: Any, caller: Caller = ANONYMOUS) -> Any:
        self.info()
        request = EmbeddingRequest(*arguments) if kind is messages.Embed else RerankRequest(*arguments)

        async def read_scores(response: aiohttp.ClientResponse) -> Any:
            body = await read_body(response)
            return await in_thread(lambda: request.parse_response(body))

        async with self._send(caller, 1, request.path, request.body(), read_scores) as response:
            response.upstream.last_output_at = time.monotonic()
            return response.beginning

    def check(self, prompts: Sequence[Prompt], options: Options) -> None:
        check_choice_count(prompts, options)

    @contextlib.asynccontextmanager
    async def generate(
        self, prompts: Sequence[Prompt], options: Options, usage: Usage, seed: int, resume: ResumeState | None
    ) -> AsyncIterator[Generation]:
        self.info("generate")
        path, body = completion_request(prompts, options, self.spec)
        choice_count = len(prompts) * options.n
        read_beginning = functools.partial(read_first_chunk, read_timeout=self._read_timeout)
        scope = options.caller.cache_scope
        async with self._send(options.caller, choice_count, path, body, read_beginning, scope) as response:
            # Every checkpoint carries the usage, so the gateway can charge a client that hangs up before the end.
            usage.prompt_tokens = estimate_prompt_tokens(prompts, body)
            # An upstream that is sent a salt may still ignore it, and then its count tells of others' prompts.
            shows_cached_tokens = not response.upstream.has_scoped_prompts
            translator = ChunkTranslator(choice_count, usage, options.stop, shows_cached_tokens)
            yield UpstreamGeneration(response, choice_count, usage, translator, self._read_timeout)

    @contextlib.asynccontextmanager
    async def _send(
        self,
        caller: Caller,
        choices: int,
        path: str,
        body: dict[str, Any],
        read_beginning: Callable[[aiohttp.ClientResponse], Awaitable[T]],
        scope: str = "",
    ) -> AsyncIterator[StartedResponse[T]]:
        """Wait for the caller's turn, and then send a request with failover. `scope` is its prefix cache's."""
        async with (
            self._slots.hold(caller, choices),
            self._failover.send(self._upstreams, self._selected_model, path, body, read_beginning, scope) as response,
        ):
            yield response
