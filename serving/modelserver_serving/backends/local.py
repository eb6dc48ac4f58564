"""The model that our own engine computes. A request is checked in full before its reply begins."""

import asyncio
import copy
import hashlib
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from functools import partial
from typing import Any, Self

import msgspec

from modelserver_core.protocol.adapters import AdapterReport
from modelserver_core.protocol.caller import ANONYMOUS, Caller
from modelserver_core.protocol.description import Description
from modelserver_core.protocol.errors import RequestError
from modelserver_core.spec.resource import ModelServer, Task
from modelserver_core.spec.status import ModelServerError, Problem
from modelserver_serving.backends.adapters import ReadAdapters, ServedAdapters
from modelserver_serving.backends.base import Generation, Prompt, ServedModel, State, first_not_none, queue_timeout
from modelserver_serving.backends.enforcement import InThread, enforceable_config
from modelserver_serving.backends.generation import Choice, EngineGeneration, to_request_error
from modelserver_serving.backends.limits import (
    MAX_PROMPT_TOKENS,
    check_request,
    max_output_tokens,
    prompt_too_long,
    too_many_prompt_tokens,
)
from modelserver_serving.backends.open_requests import OpenRequests
from modelserver_serving.backends.threads import finish
from modelserver_serving.chat.decoding import Decoder, TokenBytes
from modelserver_serving.chat.image_places import MeasuredImage, SplitPrompt
from modelserver_serving.chat.infill import find_infill
from modelserver_serving.chat.output import OutputParserConfig
from modelserver_serving.chat.prompting import Prompter
from modelserver_serving.chat.reply import Usage
from modelserver_serving.chat.request import Conversation, Image, Options, unsupported
from modelserver_serving.chat.resume import ResumeState, remaining_commands
from modelserver_serving.engine import messages as m
from modelserver_serving.engine.child import StartEngine
from modelserver_serving.engine.fair_executor import FairExecutor
from modelserver_serving.engine.packing import unpack_tokens
from modelserver_serving.engine.shard_group import ShardGroup
from modelserver_serving.engine.supervisor import EngineError, Supervisor
from modelserver_serving.runners.image_span import ImageLayout, ImageSpan

# A prompt that is only being counted may be this many times longer than the context.
_COUNTING_CONTEXT_FACTOR = 4
# The seeds of a prompt's samples lie this far apart, so that sample 1 of one seed is not sample 0 of the next.
_SEED_STRIDE = 0x9E3779B97F4A7C15
# Rendering holds the interpreter's lock, so more threads would only slow down the event loop.
_RENDERING_THREADS = 2


class LocalModel(ServedModel):
    """Turns requests into engine commands, and runs the engine's supervisor."""

    can_resume = True
    runs_ahead_of_clients = True

    def __init__(
        self,
        resource: ModelServer,
        started: Future[StartEngine],
        shard_group: ShardGroup | None,
        read_adapters: ReadAdapters | None = None,
    ) -> None:
        super().__init__(resource)
        self.engine: Supervisor | None = None
        self._started = started
        self._shard_group = shard_group
        self._open = OpenRequests(self.spec.limits.max_queue)
        self._rendering = FairExecutor(_RENDERING_THREADS)
        self._own_name = self.name
        self._adapters = ServedAdapters(read_adapters, {self.name, resource.metadata.name, *self.spec.aliases})

    @property
    def names(self) -> list[str]:
        return [self._own_name, *self._adapters.names]

    def named(self, name: str) -> Self:
        """Return a view that generates with the adapter of that name, or the model itself for any other name."""
        files = self._adapters.find(name)
        if files is None:
            return self
        view = copy.copy(self)
        view.name = name
        view.adapter = files
        return view

    async def for_request(self, name: str, is_adapter: bool = False) -> Self:
        if self.ready.is_set():
            await self._adapters.wait_for(name, is_adapter)
        elif name:
            self.info()  # Raises. Were it to become ready later in the request, the name would have been ignored.
        return self.named(name)

    def adapter_report(self) -> AdapterReport:
        return self._adapters.report()

    @property
    def open_requests(self) -> int:
        return self._open.choices

    @property
    def load(self) -> int:
        return self._open.load(self.engine.info.concurrency if self.engine and self.engine.info else 1)

    @property
    def engine_restarts(self) -> int:
        return self.engine.restarts if self.engine else 0

    @property
    def state(self) -> State:
        if self.problem:
            return "failed"
        if not self.ready.is_set() or self.engine is None:
            return "loading"
        lacks_workers = self._shard_group is not None and not self._shard_group.is_complete
        if self.engine.state != "ready" or lacks_workers:
            return "restarting"
        return "ok"

    @property
    def tokens(self) -> TokenBytes:
        return self._tokens

    def details(self) -> dict[str, Any]:
        engine = self.engine
        problem = self.problem
        if problem is None and engine:
            problem = engine.last_problem
        details: dict[str, Any] = {
            "restarts": self.engine_restarts,
            "last_error": problem.message if problem else None,
        }
        if engine and engine.info:
            details |= _loaded_engine_details(engine, engine.info)
        return details

    def describe(self) -> Description:
        description = super().describe()
        if description.task == "generate":
            description.reasons = self._prompter.has_reasoning
            description.fills_in_the_middle = self._infill is not None
        return description

    def end_answers(self, message: str) -> None:
        if self.engine:
            self.engine.fail_all(message)

    async def run(self) -> None:
        launcher, first_process = self._started.result()
        assert launcher is not None
        self.engine = Supervisor(launcher, self._shard_group)
        preparing = asyncio.create_task(self._prepare_once_loaded(self.engine))
        supervising = asyncio.create_task(self.engine.run(first_process))
        following = asyncio.create_task(self._adapters.follow(self.engine))
        try:
            for finished in asyncio.as_completed((preparing, supervising, following)):
                if problem := await finished:
                    self.problem = problem
                    return
        finally:
            preparing.cancel()
            supervising.cancel()
            following.cancel()

    async def _prepare_once_loaded(self, engine: Supervisor) -> Problem | None:
        """Wait for the engine's first load, compile the chat templates, and become ready, or return why not."""
        await engine.loaded.wait()
        assert engine.info is not None
        if vocabulary := engine.info.vocabulary:
            try:
                self._prompter = await asyncio.to_thread(Prompter, vocabulary, self.spec)
            except ModelServerError as error:
                return error.problem
            self._tokens = TokenBytes(vocabulary)
            self._infill = find_infill(vocabulary)
        self._token_ids = list(range(len(vocabulary.pieces))) if vocabulary else []
        await self._adapters.wait_for_all()
        self.ready.set()
        return None

    def _info(self, task: Task | None) -> m.ModelInfo:
        assert self.engine is not None and self.engine.info is not None
        return self.engine.info

    async def call(self, kind: type[m.UnaryCommand], *arguments: Any, caller: Caller = ANONYMOUS) -> Any:
        result = await self._call(self._command(kind, arguments, caller))
        return [list(unpack_tokens(packed)) for packed in result] if kind is m.Tokenize else result

    async def score(self, kind: type[m.QueuedCommand], *arguments: Any, caller: Caller = ANONYMOUS) -> Any:
        command = self._command(kind, arguments, caller)
        assert self.engine is not None
        self._open.make_room(caller, 1, self.info().concurrency)
        started = asyncio.Event()
        shed = partial(self.engine.fail, m.RequestFailed(command.id, "", m.SHED))
        with self._open.track(caller, lambda: 1, started, shed):
            return await self._call(command, started.set)

    def _command(self, kind: type[m.UnaryCommand], arguments: Sequence[Any], caller: Caller) -> m.UnaryCommand:
        self.info()
        assert self.engine is not None
        return msgspec.structs.replace(kind(self.engine.next_id(), *arguments), caller=caller)

    async def _call(self, command: m.UnaryCommand, on_start: Callable[[], None] = lambda: None) -> Any:
        assert self.engine is not None
        try:
            return await self.engine.call(command, on_start)
        except EngineError as error:
            raise to_request_error(str(error), error.code) from None

    async def chat_prompt(self, conversation: Conversation, counting: bool = False) -> Prompt:
        self.info("generate")
        caller = conversation.caller
        # A template may shorten the assistant's turns, but keeps all others.
        contents = [message.content for message in conversation.messages if message.role != "assistant"]
        self._refuse_if_too_long(sum(map(len, contents)) // self.tokens.longest, counting)
        parts, plan = await self._in_thread(caller)(partial(self._prompter.prompt, conversation))
        prompt = SplitPrompt(parts, await self._measure_images(conversation.images, caller, counting))
        text_tokens = await self._tokenize(prompt.texts, caller, add_special=False, counting=counting)
        bos = self.tokens.added_bos
        if bos is not None and text_tokens[0][:1] != [bos]:
            text_tokens[0].insert(0, bos)
        tokens, images = prompt.join(text_tokens)
        if counting:
            return Prompt(tokens)
        config = await enforceable_config(plan, self._in_thread(caller), partial(self._check, caller))
        return Prompt(tokens, config, images=images)

    async def _measure_images(self, images: Sequence[Image], caller: Caller, counting: bool) -> list[MeasuredImage]:
        """Have the engine decode each image. The work stops as soon as it is certain that they cannot fit."""
        measured = []
        token_count = 0
        for image in images:
            file = await self._in_thread(caller)(partial(_with_digest, image))
            layout = msgspec.convert(await self.call(m.MeasureImage, file, caller=caller), ImageLayout)
            token_count += sum(item.length for item in layout if isinstance(item, ImageSpan))
            self._refuse_if_too_long(token_count, counting)
            measured.append(MeasuredImage(file, layout))
        return measured

    def _in_thread(self, caller: Caller) -> InThread:
        return lambda work: finish(self._rendering.submit(caller, work))

    async def _check(self, caller: Caller, grammar: m.Grammar) -> None:
        await self.call(m.CheckGrammar, grammar, caller=caller)

    async def text_prompts(self, texts: Sequence[str], caller: Caller = ANONYMOUS) -> list[Prompt]:
        self.info("generate")
        if not all(texts):
            raise RequestError("The prompt is empty.", param="prompt")
        bos = self.tokens.added_bos
        prompts = []
        for tokens in await self._tokenize([[text] for text in texts], caller, add_special=True):
            if tokens[:2] == [bos, bos]:  # The text began with one, and the tokenizer added another.
                del tokens[0]
            prompts.append(Prompt(tokens))
        return prompts

    async def with_suffix(self, prompts: Sequence[Prompt], suffix: str, caller: Caller) -> list[Prompt]:
        if self._infill is None:
            raise unsupported("`suffix`, for a model without fill-in-the-middle tokens,", "suffix")
        [after] = await self._tokenize([[suffix]], caller, add_special=False)
        if sum(len(prompt.tokens) + len(after) for prompt in prompts) > MAX_PROMPT_TOKENS:
            raise too_many_prompt_tokens()
        return [Prompt(self._infill.prompt(prompt.tokens, after)) for prompt in prompts]

    async def check_constraint(self, config: OutputParserConfig, caller: Caller) -> None:
        if config.grammar:
            await self._check(caller, config.grammar)

    async def _tokenize(
        self, texts: list[list[str]], caller: Caller, add_special: bool, counting: bool = False
    ) -> list[list[int]]:
        """Tokenize texts that come in parts. The work stops as soon as it is certain that they cannot fit."""
        for parts in texts:
            self._refuse_if_too_long(max(len(parts), sum(map(len, parts)) // self.tokens.longest), counting)
        # A near miss is counted exactly, since agents shorten their history by the figure in the error.
        counting_limit = max(self._max_prompt_tokens(counting), 2 * self._max_prompt_tokens())
        arguments = (texts, add_special, counting_limit, MAX_PROMPT_TOKENS)
        results: list[bytes | int] = await self._call(self._command(m.Tokenize, arguments, caller))
        token_lists = []
        for result in results:
            if isinstance(result, int):
                raise prompt_too_long(result, self._max_prompt_tokens(), is_lower_bound=True)
            # All prompts share one object for each id, which takes a fifth of the memory.
            token_lists.append([self._token_ids[token] for token in unpack_tokens(result)])
        if len(token_lists) < len(texts):
            raise too_many_prompt_tokens()
        return token_lists

    def _max_prompt_tokens(self, counting: bool = False) -> int:
        limit = self.info().context_length - 1
        return limit * _COUNTING_CONTEXT_FACTOR if counting else limit

    def _refuse_if_too_long(self, fewest_tokens: int, counting: bool) -> None:
        if fewest_tokens > self._max_prompt_tokens(counting):
            raise prompt_too_long(fewest_tokens, self._max_prompt_tokens(), is_lower_bound=True)

    def longest_tokenized_text(self, counting: bool = False) -> int:
        self.info("generate")
        return self._max_prompt_tokens(counting) * self.tokens.longest

    def check(self, prompts: Sequence[Prompt], options: Options) -> None:
        check_request(prompts, options, self.spec, self.info("generate").context_length, len(self.tokens.pieces))

    @asynccontextmanager
    async def generate(
        self, prompts: Sequence[Prompt], options: Options, usage: Usage, seed: int, resume: ResumeState | None
    ) -> AsyncIterator[Generation]:
        info = self.info("generate")
        assert self.engine is not None
        choices = self._build_choices(prompts, options, first_not_none(options.seed, seed), info.context_length)
        if resume and resume.past:
            choices = await self._resume_choices(choices, resume)
        self._open.make_room(options.caller, len(choices), info.concurrency)
        generation = EngineGeneration(self.engine, self.tokens, choices, usage, resume)
        with (
            closing(generation),
            self._open.track(options.caller, generation.count_running_or_waiting, generation.started, generation.shed),
        ):
            if queue_seconds := self.spec.limits.queue_seconds:
                try:
                    await asyncio.wait_for(generation.started.wait(), queue_seconds)
                except TimeoutError:
                    raise queue_timeout(queue_seconds) from None
            yield generation

    def _build_choices(
        self, prompts: Sequence[Prompt], options: Options, seed: int, context_length: int
    ) -> list[Choice]:
        """Return the choices. They refer to the request's prompts, biases and stop strings, and copy none of them."""
        assert self.engine is not None
        choices: list[Choice] = []
        for prompt in prompts:
            new_decoder = partial(Decoder, self.tokens, prompt.parser_config, options.stop)
            max_tokens = max_output_tokens(prompt, options, self.spec, context_length)
            for sample in range(options.n):
                command = m.Generate(
                    id=self.engine.next_id(),
                    prompt=prompt.tokens,
                    max_tokens=max_tokens,
                    sampling=self.sampling(options, (seed + sample * _SEED_STRIDE) % 2**64),
                    grammar=prompt.parser_config.grammar,
                    reasoning_limit=prompt.parser_config.reasoning_limit(max_tokens),
                    top_logprobs=options.top_logprobs,
                    score_prompt=options.score_prompt,
                    ignore_eos=options.ignore_eos,
                    caller=options.caller,
                    first_choice_id=choices[0].command.id if choices else None,
                    adapter=self.adapter,
                    images=prompt.images,
                )
                choices.append(Choice(len(choices), command, new_decoder, counts_prompt=sample == 0))
        return choices

    async def _resume_choices(self, choices: list[Choice], resume: ResumeState) -> list[Choice]:
        """Make each choice continue after what another replica generated. Raises RequestError if that is invalid."""
        commands = await asyncio.to_thread(
            remaining_commands, [choice.command for choice in choices], resume.past, self.tokens
        )
        for command in commands:
            if command.grammar:
                output = [token for token in command.output if token not in self.tokens.end]
                await self.call(m.CheckGrammar, command.grammar, output, caller=command.caller)
        return [replace(choice, command=command) for choice, command in zip(choices, commands, strict=True)]


def _with_digest(image: Image) -> m.ImageFile:
    return m.ImageFile(hashlib.sha256(image.data).digest(), image.data)


def _loaded_engine_details(engine: Supervisor, info: m.ModelInfo) -> dict[str, Any]:
    busy_slots = min(engine.started_generations, info.concurrency)
    details: dict[str, Any] = {
        "backend": info.backend,
        "device": info.device,
        "threads": info.threads,
        "context_length": info.context_length,
        "cache_tokens": info.cache_tokens,
        "slots": {"total": info.concurrency, "busy": busy_slots},
        "queue": engine.open_generations - busy_slots,
        "kernels": info.kernels,
        "cache_used_tokens": engine.cached_tokens,
        "cache_active_tokens": engine.active_tokens,
        "parked_tokens": engine.parked_tokens,
        "restored_tokens": engine.restored_tokens,
    }
    if info.reads_images:
        details["encoded_images"] = engine.encoded_images
    if info.layout.shards:
        details["shards"] = [
            {"worker": address, "layers": f"{first}-{last}"} for address, first, last in info.layout.shards
        ]
    return details
