"""The engine's main loop: takes commands from the supervisor, and steps the scheduler while it has work."""

import os
import queue
from typing import NoReturn

from modelserver_core.protocol.caller import Caller
from modelserver_core.sizing import parking, speech
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError
from modelserver_kernels import Kernels
from modelserver_serving.engine import messages as m
from modelserver_serving.engine.adapters import LoadedAdapters
from modelserver_serving.engine.embed_rerank import run_batch
from modelserver_serving.engine.grammar import GrammarCompiler
from modelserver_serving.engine.image_store import ImageStore
from modelserver_serving.engine.job import Job
from modelserver_serving.engine.packing import unpack_choices
from modelserver_serving.engine.parking import Parking
from modelserver_serving.engine.progress import ProgressTracker
from modelserver_serving.engine.scheduler import Scheduler
from modelserver_serving.engine.unary import UnaryExecutor
from modelserver_serving.runners.buffers import disk_buffer, memory_buffer
from modelserver_serving.runners.interface import (
    EncoderModel,
    Generator,
    InvalidInputError,
    Model,
    Runner,
    SpeechModel,
    StateSaver,
)
from modelserver_serving.runners.kernels import kernels_in_use
from modelserver_serving.runners.vocabulary import Vocabulary

# The engine's own tiny request, which proves that the model computes. The supervisor's ids start at 1.
_SELF_TEST_ID = 0
_SELF_TEST_CALLER = Caller("self-test", cache_scope="self-test")


class EngineLoop:
    """Serves one loaded model. Generation runs on the thread that calls `run`, and unary commands on a thread pool."""

    def __init__(
        self, model: Model, spec: Spec, send: m.SendReports, kernels: Kernels | None, vocabulary: Vocabulary | None
    ) -> None:
        self._model = model
        self._send = send
        self._kernels = kernels
        self._inbox: queue.SimpleQueue[list[m.GenerateChoices | m.Cancel]] = queue.SimpleQueue()
        self._progress = ProgressTracker()
        self._is_testing = False
        self._grammars = GrammarCompiler(model.tokenizer)
        self._adapters = LoadedAdapters(model.load_adapter if isinstance(model, Generator) else None)
        self._images: ImageStore | None = None
        if isinstance(model, Generator) and model.projector:
            self._images = ImageStore(model.projector, spec.images.max_pixels, model.runner.shape.batch_tokens)
        self._unary = UnaryExecutor(model, spec, self._grammars, self._adapters, self._images, self._progress, send)
        self._parking: Parking | None = None
        if isinstance(model, Generator):
            self._parking = _create_parking(model.runner, spec)
            self._vocabulary = vocabulary or model.tokenizer.table()
            self._scheduler = Scheduler(
                model.runner, spec.engine.speculation, kernels=kernels, parking=self._parking, images=self._images
            )

    def warm_up(self, backend: str, threads: int) -> m.ModelInfo:
        """Run a tiny request to prove that the model computes, and return its description."""
        self._progress.begin_step()
        if isinstance(self._model, Generator):
            return self._warm_up_generator(self._model, backend, threads)
        if isinstance(self._model, SpeechModel):
            return _describe_speech_model(self._model, backend, threads)
        return self._warm_up_encoder(self._model, backend, threads)

    def heartbeat(self) -> m.Heartbeat:
        """Report progress and the use of the KV cache. Safe on any thread."""
        cached_tokens = active_tokens = 0
        if isinstance(self._model, Generator):
            cached_tokens = self._model.runner.shape.cache_tokens - self._scheduler.cache.free_cells
            active_tokens = self._scheduler.cache.count_active_cells()
        parked = (self._parking.parked_tokens, self._parking.restored_tokens) if self._parking else (0, 0)
        encoded_images = self._images.encoded_images if self._images else 0
        return m.Heartbeat(self._progress.oldest_step(), cached_tokens, *parked, encoded_images, active_tokens)

    def receive(self, commands: list[m.Command]) -> None:
        """Hand commands to the threads that run them. Never blocks, since the socket's reader thread calls this."""
        for_scheduler: list[m.GenerateChoices | m.Cancel] = []
        for command in commands:
            if isinstance(command, m.GenerateChoices):
                for_scheduler.append(command)
            elif isinstance(command, m.Cancel):
                self._unary.cancel(command.id)
                for_scheduler.append(command)
            else:
                self._unary.submit(command)
        if for_scheduler and isinstance(self._model, Generator):
            self._inbox.put(for_scheduler)

    def run(self) -> NoReturn:
        """Step the scheduler, taking in new commands between steps. Blocks only when there is nothing to generate."""
        while True:
            self._progress.mark_idle()
            for command in self._inbox.get():
                self._progress.begin_step()
                self._schedule(command)
            while not self._scheduler.is_idle and self._inbox.empty():
                self._progress.begin_step()
                # Starts are reported first, so that the supervisor knows whom to suspect if the step crashes.
                self._report(self._scheduler.admit())
                self._report(self._scheduler.encode_images())
                self._report(self._scheduler.compute())

    def _schedule(self, command: m.GenerateChoices | m.Cancel) -> None:
        if isinstance(command, m.Cancel):
            self._scheduler.cancel(command.id)
            return
        try:
            # It is in memory already, unless this engine has only just taken over from another.
            adapter = self._adapters.get(command.common.adapter) if command.common.adapter else None
        except InvalidInputError as error:
            self._send([m.RequestFailed(choice.id, str(error), m.REPLICA_UNAVAILABLE) for choice in command.choices])
            return
        for choice in unpack_choices(command):
            self._scheduler.add(Job(choice, self._vocabulary, self._grammars, self._kernels, adapter))

    def _report(self, events: list[m.Event]) -> None:
        """Send a step's events. If a request's logits stayed unusable, test whether the model still works at all."""
        if to_send := [event for event in events if event.id != _SELF_TEST_ID]:
            self._send(to_send)
        for event in events:
            if event.id == _SELF_TEST_ID:
                self._check_self_test(event)
            elif isinstance(event, m.RequestFailed) and event.code == m.REPLICA_UNAVAILABLE:
                self._start_self_test()

    def _start_self_test(self) -> None:
        if self._is_testing:
            return
        self._is_testing = True
        prompt = self._model.tokenizer.encode("Hello there", True)[:8]
        request = m.Generate(_SELF_TEST_ID, prompt, max_tokens=1, caller=_SELF_TEST_CALLER)
        self._scheduler.add(Job(request, self._vocabulary, kernels=self._kernels))

    def _check_self_test(self, event: m.Event) -> None:
        """Raise ModelServerError, which ends the engine, if the self-test has failed."""
        if isinstance(event, m.RequestFailed):
            raise ModelServerError("LoadFailed", f"The model loaded but does not work. {event.message}")
        if isinstance(event, m.Finished):
            self._is_testing = False

    def _warm_up_generator(self, model: Generator, backend: str, threads: int) -> m.ModelInfo:
        self._start_self_test()
        while not self._scheduler.is_idle:
            self._report(self._scheduler.step())
        self._scheduler.cache.clear()
        shape = model.runner.shape
        return m.ModelInfo(
            backend=backend,
            task=model.task,
            device=model.device,
            threads=threads,
            context_length=shape.context_length,
            concurrency=shape.concurrency,
            cache_tokens=shape.cache_tokens,
            vocabulary=self._vocabulary,
            layout=model.layout,
            kernels=kernels_in_use(self._kernels, _fallback_library(backend, model), with_sampling=True),
            sampling=model.sampling,
            reads_images=model.projector is not None,
        )

    def _warm_up_encoder(self, model: EncoderModel, backend: str, threads: int) -> m.ModelInfo:
        second_text = "b" if model.task == "rerank" else None
        run_batch(model.encoder, [model.encoder.tokenize("a", second_text, model.encoder.context_length)])
        return m.ModelInfo(
            backend=backend,
            task=model.task,
            device=model.device,
            threads=threads,
            context_length=model.encoder.context_length,
            concurrency=1,
            cache_tokens=0,
            vocabulary=None,
            kernels=kernels_in_use(self._kernels, _fallback_library(backend, model), with_sampling=False),
        )


def _describe_speech_model(model: SpeechModel, backend: str, threads: int) -> m.ModelInfo:
    return m.ModelInfo(
        backend=backend,
        task=model.task,
        device=model.device,
        threads=threads,
        context_length=speech.MAX_AUDIO_SECONDS * speech.TOKENS_PER_SECOND,
        concurrency=speech.CONCURRENCY,
        cache_tokens=0,
        vocabulary=None,
        kernels=kernels_in_use(None, _fallback_library(backend, model), with_sampling=False),
    )


def _create_parking(runner: Runner, spec: Spec) -> Parking | None:
    max_bytes = int(os.environ.get(parking.BUDGET_VARIABLE) or parking.budget(spec, cache_bytes=None))
    if not max_bytes or not isinstance(runner, StateSaver):
        return None
    return Parking(runner, max_bytes, memory_buffer if spec.engine.parking.medium == "memory" else disk_buffer)


def _fallback_library(backend: str, model: Model) -> str:
    """Name what computes the operations that our own kernels do not."""
    if model.device == "workers":
        return "workers"
    return "llama.cpp" if backend == "llama-cpp" else "torch"
