"""The messages between the API process and the engine process, and their framing on the socket.

Commands go to the engine, and reports come back. A report that belongs to one command is an event.

Most messages never leave the pod. But `Started`, `PromptScored`, `Token` and `Finished` also travel in a stream's
checkpoints to the gateway and to other pods, so their tags and the order of their fields must not change.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, Literal

import msgspec

from modelserver_core.protocol.caller import ANONYMOUS, Caller
from modelserver_core.spec.resource import Task
from modelserver_serving.runners.image_span import ImageSpan
from modelserver_serving.runners.recommended_sampling import RecommendedSampling
from modelserver_serving.runners.shard_layout import ShardLayout
from modelserver_serving.runners.transcript import SpeechOptions
from modelserver_serving.runners.vocabulary import Vocabulary

HEADER = struct.Struct("<I")
"""The start of a frame: the length of its MessagePack body."""
REPLICA_UNAVAILABLE = "unavailable"
"""The code of a `RequestFailed` that another replica may not share."""
SHED = "shed"
"""The code of a `RequestFailed` for a request that had to give its place in the queue to another."""


class _Message(msgspec.Struct, array_like=True, tag=True, frozen=True):
    """Encoded as an array: the tag, which is the class name unless given, and then the fields in order."""


class Sampling(msgspec.Struct, frozen=True):
    """A request's sampling parameters."""

    seed: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}


class Grammar(msgspec.Struct, frozen=True):
    """What an output must follow."""

    text: str
    """In llguidance's dialect of Lark, or else in llama.cpp's GBNF."""
    markers: tuple[str, ...] = ()
    """Control tokens that are part of these count as their text. The grammar cannot name any others."""
    has_free_text: bool = False
    """Whether it allows any text outside tool calls."""
    is_gbnf: bool = False
    optional_call: str = ""
    """The opener of a tool call, if the model has the choice between that and a JSON answer."""


class ReasoningLimit(msgspec.Struct, frozen=True):
    """How long an output may reason before the engine writes `closer` for it."""

    tokens: int | None
    opener: str
    """Empty if the prompt has opened the reasoning."""
    closer: str
    call_start: str = ""
    """The pattern that begins a tool call, which ends the reasoning too."""
    markers: tuple[str, ...] = ()
    """As in `Grammar`."""


class AdapterFiles(msgspec.Struct, frozen=True):
    """One version of a LoRA adapter."""

    digest: str
    path: str


class ImageFile(msgspec.Struct, frozen=True):
    """An image as the client sent it."""

    digest: bytes
    data: bytes


class PromptImage(msgspec.Struct, frozen=True):
    """An image, and the runs of a prompt's tokens that stand for it."""

    file: ImageFile
    spans: list[ImageSpan]


class Generate(_Message, frozen=True):
    """Generate one choice. The events are `Started`, `PromptScored` if asked for, each `Token`, and `Finished`.

    It crosses the socket as part of a `GenerateChoices`.
    """

    id: int
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    output: list[int] = []
    """Tokens that an earlier engine generated. This engine resumes after them."""
    grammar: Grammar | None = None
    reasoning_limit: ReasoningLimit | None = None
    top_logprobs: int | None = None
    """None for no logprobs, else how many alternatives come with each token's."""
    score_prompt: bool = False
    """Whether to report the logprobs of the prompt's tokens too."""
    ignore_eos: bool = False
    caller: Caller = ANONYMOUS
    first_choice_id: int | None = None
    """For a request with several choices: the id of the first one."""
    adapter: AdapterFiles | None = None
    images: Sequence[PromptImage] = []
    """In the order of the prompt. Their spans' tokens are negative, and follow from the image's digest."""

    @property
    def request_id(self) -> int:
        """An id that all the choices of one request have in common."""
        return self.id if self.first_choice_id is None else self.first_choice_id


class PackedChoice(msgspec.Struct, array_like=True, frozen=True):
    """The fields of `Generate` in which a request's choices differ."""

    id: int
    prompt_index: int
    max_tokens: int
    seed: int
    output: list[int]
    score_prompt: bool


class GenerateChoices(_Message, frozen=True):
    """The `Generate` commands of one request, as `packing.py` packs them."""

    common: Generate
    prompts: list[bytes]
    grammars: list[Grammar | None]
    """One for each prompt."""
    choices: list[PackedChoice]


class Cancel(_Message, frozen=True):
    """Stop working on the command with this id."""

    id: int


class Tokenize(_Message, frozen=True):
    """Turn each text into tokens. The result has `pack_tokens` of each."""

    id: int
    texts: list[list[str]]
    """Each text comes in parts, and no token may span two parts."""
    add_special: bool
    max_tokens: int | None = None
    """A long text is given up as soon as it is certain to have more tokens. Its result is then that count."""
    max_total_tokens: int | None = None
    """The texts after those that have more tokens than this between them get no result."""
    caller: Caller = ANONYMOUS


class Detokenize(_Message, frozen=True):
    """Turn tokens into text."""

    id: int
    tokens: list[int]
    caller: Caller = ANONYMOUS


class CheckGrammar(_Message, frozen=True):
    """Fail unless the grammar compiles."""

    id: int
    grammar: Grammar
    tokens: list[int] = []
    """The start of an answer, which the grammar must allow."""
    caller: Caller = ANONYMOUS


class Truncation(msgspec.Struct, frozen=True):
    """How a request wants long inputs to be cut."""

    is_allowed: bool | None = None
    """None leaves it to the spec."""
    max_tokens: int | None = None
    """None stands for the context's length."""


class Embed(_Message, frozen=True):
    """Compute a vector for each input, which is a text or its tokens."""

    id: int
    inputs: list[str | list[int]]
    dimensions: int | None = None
    truncation: Truncation = Truncation()
    caller: Caller = ANONYMOUS


class Rerank(_Message, frozen=True):
    """Compute each document's relevance to the query."""

    id: int
    query: str
    documents: list[str]
    truncation: Truncation = Truncation()
    caller: Caller = ANONYMOUS


class MeasureImage(_Message, frozen=True):
    """Decode an image. The result is its `ImageLayout`."""

    id: int
    file: ImageFile
    caller: Caller = ANONYMOUS


class LoadAdapter(_Message, frozen=True):
    """Open an adapter, and keep it until a `KeepAdapters` leaves it out."""

    id: int
    adapter: AdapterFiles
    caller: Caller = ANONYMOUS


class KeepAdapters(_Message, frozen=True):
    """Free all other adapters, each as soon as no request uses it."""

    id: int
    digests: list[str]
    caller: Caller = ANONYMOUS


class Transcribe(_Message, frozen=True):
    """Turn an audio file into a `Transcript`."""

    id: int
    path: str
    options: SpeechOptions
    caller: Caller = ANONYMOUS


class ModelInfo(_Message, frozen=True):
    """Describes the loaded model. The engine sends it once, when it is ready for commands."""

    backend: str
    task: Task
    device: str
    threads: int
    context_length: int
    concurrency: int
    cache_tokens: int
    """The size of the KV cache."""
    vocabulary: Vocabulary | None
    layout: ShardLayout = ShardLayout()
    kernels: dict[str, str] = {}
    """Whose kernels compute each part of a step."""
    sampling: RecommendedSampling = RecommendedSampling()
    reads_images: bool = False


class EngineFailed(_Message, frozen=True):
    """Says why the engine process is about to exit."""

    reason: str
    message: str


class LogLine(_Message, frozen=True):
    """A log record of the engine, for the API process to write."""

    level: int
    text: str


class Heartbeat(_Message, frozen=True):
    """Shows the watchdog, once a second, whether the engine makes progress."""

    step: int | None
    """The number of the oldest unfinished step, or None if the engine is idle."""
    cached_tokens: int = 0
    """How much of the KV cache is in use."""
    parked_tokens: int = 0
    restored_tokens: int = 0
    """Since this engine started."""
    encoded_images: int = 0
    """Likewise."""
    active_tokens: int = 0
    """How much of the KV cache running requests hold. The rest can be freed at once."""


class Score(msgspec.Struct, array_like=True, frozen=True):
    """A token's logprob, and the likeliest tokens at its position with theirs."""

    logprob: float
    top: list[tuple[int, float]]


class Started(_Message, frozen=True, tag="Started"):
    """The request has left the engine's queue."""

    id: int
    cached_tokens: int
    """How many prompt tokens came from the prefix cache."""


class PromptScored(_Message, frozen=True, tag="PromptScored"):
    """The logprobs of the prompt."""

    id: int
    scores: list[Score]
    """One for each prompt token but the first."""


class Token(_Message, frozen=True, tag="Token"):
    """One generated token, with its logprobs if they were asked for."""

    id: int
    token: int
    score: Score | None = None


class Finished(_Message, frozen=True, tag="Finished"):
    """The generation has reached an end token or `max_tokens`."""

    id: int
    reason: Literal["stop", "length"]


class Result(_Message, frozen=True):
    """The answer to a unary command."""

    id: int
    value: Any


class RequestFailed(_Message, frozen=True):
    """A command has failed, and no more events will follow for it."""

    id: int
    message: str
    code: str | None = None
    """The client's error code if the request is invalid, REPLICA_UNAVAILABLE if this replica cannot serve, or None."""


UnaryCommand = (
    Tokenize | Detokenize | CheckGrammar | Embed | Rerank | MeasureImage | LoadAdapter | KeepAdapters | Transcribe
)
"""A command that is answered with `Started`, and then one `Result` or one `RequestFailed`."""
QueuedCommand = Embed | Rerank | Transcribe
"""A unary command that runs the model, and so counts towards the queue's limit."""
Command = GenerateChoices | Cancel | UnaryCommand
Event = Started | PromptScored | Token | Finished | Result | RequestFailed
Report = Event | ModelInfo | EngineFailed | LogLine | Heartbeat
SendReports = Callable[[Sequence[Report]], None]

decode_commands = msgspec.msgpack.Decoder(list[Command]).decode
decode_reports = msgspec.msgpack.Decoder(list[Report]).decode


def encode_frame(messages: Sequence[Command | Report]) -> bytes:
    """Encode messages as one frame. A step sends all its events together, so it wakes the other process only once."""
    body = msgspec.msgpack.encode(messages)
    return HEADER.pack(len(body)) + body
