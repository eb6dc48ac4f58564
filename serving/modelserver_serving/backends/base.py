"""The interface between the API and a model, whether our own engine computes it or an upstream does."""

import asyncio
import hashlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar

from modelserver_core import __version__
from modelserver_core.protocol import internal
from modelserver_core.protocol.adapters import AdapterList, AdapterReport
from modelserver_core.protocol.caller import ANONYMOUS, Caller
from modelserver_core.protocol.description import Description
from modelserver_core.protocol.errors import ReplicaError, RequestError
from modelserver_core.spec.resource import ModelServer, Task
from modelserver_core.spec.status import Problem
from modelserver_serving.chat.decoding import TokenBytes
from modelserver_serving.chat.output import OutputParserConfig
from modelserver_serving.chat.reply import Answer, Update, Usage
from modelserver_serving.chat.request import Conversation, Options
from modelserver_serving.chat.resume import ResumeState
from modelserver_serving.engine import messages as m
from modelserver_serving.runners.recommended_sampling import RecommendedSampling

T = TypeVar("T")
State = Literal["ok", "loading", "restarting", "unavailable", "failed"]

# The API process lacks the vocabulary of an embedding or reranking model, whose tokens are at most long words.
_ENCODER_TOKEN_BYTES = 64
_ROUTE_BY_TASK = {
    "generate": "/v1/chat/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "transcribe": "/v1/audio/transcriptions",
}


@dataclass(frozen=True)
class Prompt:
    """The input of a generation, and how to parse its output."""

    tokens: list[int]
    parser_config: OutputParserConfig = OutputParserConfig()
    given: Conversation | str | None = None
    """The prompt as the client gave it. It replaces `tokens` for an upstream, which tokenizes by itself."""
    suffix: str = ""
    """For an upstream: the text after the completion."""
    images: Sequence[m.PromptImage] = ()


class Generation(ABC):
    """One request's choices while they are being generated."""

    size: int
    """The number of choices."""
    usage: Usage
    started_at: int | None = None
    """When it left the queue, in nanoseconds since the epoch. None while it waits, and for an upstream's."""

    @property
    def unread_events(self) -> int:
        """How many of the engine's events `updates` has yet to reach."""
        return 0

    @abstractmethod
    def updates(self) -> AsyncIterator[Update]:
        """Yield the updates of all choices as they arrive. Raises RequestError if a choice cannot be finished."""

    async def answers(self) -> list[Answer]:
        """Wait for the generation to end, and return each choice's whole answer."""
        answers = [Answer() for _ in range(self.size)]
        async for update in self.updates():
            answers[update.choice].add(update)
        return answers


class ServedModel(ABC):
    """The one model that this replica serves. Each backend is a subclass."""

    can_resume = False
    """Whether another replica can resume this one's streams after a failover."""
    runs_ahead_of_clients = False
    """Whether a generation goes on while its updates are not read. An upstream is held back by its connection."""
    is_hung = False
    """Whether a sidecar's container should be restarted."""
    adapter: m.AdapterFiles | None = None
    """Set in the copies that `named` returns for an adapter's name."""

    def __init__(self, resource: ModelServer) -> None:
        self.name = resource.served_name
        self.id = f"{resource.metadata.namespace or 'default'}/{resource.metadata.name}"
        self.spec = resource.spec
        self.peer_token = internal.peer_token(resource.metadata.uid) if resource.metadata.uid else None
        """The token by which the gateway and the operator identify themselves to this replica."""
        description = __version__ + resource.model_dump_json(include={"spec", "status"})
        self.resume_fingerprint = hashlib.sha256(description.encode()).hexdigest()[:16]
        """A hash over the weights, the template and the code, which must all be the same to resume a stream."""
        self.ready = asyncio.Event()
        self.problem: Problem | None = None
        """Why the model has failed for good, if it has."""

    @property
    def names(self) -> list[str]:
        """The model names that a request may choose between."""
        return [self.name]

    @property
    def load(self) -> int:
        """How many requests to report for autoscaling and load balancing."""
        return self.open_requests

    @property
    def engine_restarts(self) -> int:
        return 0

    def named(self, name: str) -> Self:
        """Return the model as a request for this name sees it."""
        return self

    async def for_request(self, name: str, is_adapter: bool = False) -> Self:
        """Like `named`, but it waits for an adapter that is loading, and raises RequestError for a failed one.

        `is_adapter` says that the gateway knows `name` as an adapter's.
        """
        return self.named(name)

    def adapter_report(self) -> AdapterReport:
        return AdapterReport(list_digest=AdapterList().digest, adapters=[])

    def info(self, task: Task | None = None) -> m.ModelInfo:
        """Describe the model. Raises RequestError if it is not loaded, or if `task` is given and is not its task."""
        if self.problem or not self.ready.is_set():
            state = "has failed and is being restarted" if self.problem else "is still loading"
            raise ReplicaError(f"The model {state}. Try again shortly.", "model_not_ready", 503)
        info = self._info(task)
        if task and info.task != task:
            message = f"This model's task is {info.task}, so it cannot {task}: call {_ROUTE_BY_TASK[info.task]}."
            raise RequestError(message, "wrong_task")
        return info

    def describe(self) -> Description:
        """Say what the model can do. Raises RequestError if it is not loaded."""
        info = self.info()
        return Description(
            task=info.task, backend=info.backend, context_length=info.context_length, reads_images=info.reads_images
        )

    def sampling(self, options: Options, seed: int = 0) -> m.Sampling:
        """Return a request's sampling parameters, with the spec's or else the model's for those that it leaves out."""
        defaults = self.spec.defaults
        recommended = self._info(None).sampling if defaults.model_sampling else RecommendedSampling()
        return m.Sampling(
            seed=seed,
            temperature=first_not_none(options.temperature, defaults.temperature, recommended.temperature),
            top_p=first_not_none(options.top_p, defaults.top_p, recommended.top_p),
            top_k=first_not_none(options.top_k, defaults.top_k, recommended.top_k),
            min_p=first_not_none(options.min_p, defaults.min_p, recommended.min_p),
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            repetition_penalty=first_not_none(options.repetition_penalty, recommended.repetition_penalty),
            logit_bias=options.logit_bias,
        )

    def longest_tokenized_text(self, counting: bool = False) -> int:
        """Return the most bytes of one prompt that are tokenized before it is refused. 0 without a tokenizer."""
        return 0

    def text_length(self, tokens: Sequence[int]) -> int:
        """Return how many bytes the tokens stand for. Unknown ids count as none."""
        if self.info().task != "generate":
            return len(tokens) * _ENCODER_TOKEN_BYTES
        pieces = self.tokens.pieces
        return sum(len(pieces[token]) for token in tokens if token < len(pieces))

    @abstractmethod
    async def run(self) -> None:
        """Serve until there is a `problem`."""

    @property
    @abstractmethod
    def state(self) -> State:
        """The status that /health reports."""

    @property
    @abstractmethod
    def open_requests(self) -> int:
        """How many requests are running or waiting."""

    @property
    @abstractmethod
    def tokens(self) -> TokenBytes:
        """The model's vocabulary. Raises RequestError if the backend has no tokenizer."""

    @abstractmethod
    def details(self) -> dict[str, Any]:
        """Return the backend's own fields for /health."""

    @abstractmethod
    def end_answers(self, message: str) -> None:
        """Fail every request in flight with `message`, as when the time to drain has run out."""

    @abstractmethod
    def _info(self, task: Task | None) -> m.ModelInfo:
        """Describe the model, which is known to be loaded."""

    @abstractmethod
    async def call(self, kind: type[m.UnaryCommand], *arguments: Any, caller: Caller = ANONYMOUS) -> Any:
        """Run a unary command and return its result. `arguments` are the command's fields after its id."""

    @abstractmethod
    async def score(self, kind: type[m.QueuedCommand], *arguments: Any, caller: Caller = ANONYMOUS) -> Any:
        """Embed, rerank or transcribe, like `call`, but subject to the queue's limit."""

    @abstractmethod
    async def chat_prompt(self, conversation: Conversation, counting: bool = False) -> Prompt:
        """Turn a conversation into a prompt. With `counting`, the prompt is only measured and need not fit."""

    @abstractmethod
    async def text_prompts(self, texts: Sequence[str], caller: Caller = ANONYMOUS) -> list[Prompt]:
        """Turn raw texts into prompts, without a chat template."""

    @abstractmethod
    async def with_suffix(self, prompts: Sequence[Prompt], suffix: str, caller: Caller) -> list[Prompt]:
        """Turn raw prompts into those that ask for the text between each and `suffix`."""

    @abstractmethod
    async def check_constraint(self, config: OutputParserConfig, caller: Caller) -> None:
        """Raise RequestError unless a raw completion can be held to the config's grammar."""

    @abstractmethod
    def check(self, prompts: Sequence[Prompt], options: Options) -> None:
        """Raise RequestError if the request is past one of the backend's limits."""

    @abstractmethod
    def generate(
        self, prompts: Sequence[Prompt], options: Options, usage: Usage, seed: int, resume: ResumeState | None
    ) -> AbstractAsyncContextManager[Generation]:
        """Start a generation. Leaving the block cancels whatever still runs.

        Choice `i * options.n + j` is sample `j` of prompt `i`. `seed` applies unless `options` has one. `resume` is
        given for a request from the gateway.
        """


def first_not_none(*values: T | None) -> T:
    return next(value for value in values if value is not None)


def queue_timeout(seconds: float) -> RequestError:
    """Return the error for a request that has waited too long for a slot."""
    return RequestError(f"The request waited {seconds:g} s for its turn. Try again shortly.", "queue_timeout", 429)
