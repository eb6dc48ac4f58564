"""Runs the commands that have a single result, such as tokenizing and embedding, beside the engine's main loop."""

import logging
from concurrent.futures import CancelledError, Future
from typing import Any
from weakref import WeakValueDictionary

from modelserver_core.sizing import speech
from modelserver_core.spec.resource import Spec
from modelserver_serving import heap
from modelserver_serving.engine import messages as m
from modelserver_serving.engine.adapters import LoadedAdapters
from modelserver_serving.engine.embed_rerank import EncoderService
from modelserver_serving.engine.fair_executor import FairExecutor
from modelserver_serving.engine.grammar import GrammarCompiler
from modelserver_serving.engine.image_store import ImageKey, ImageStore
from modelserver_serving.engine.progress import ProgressTracker
from modelserver_serving.engine.tokenization import check_token_ids, tokenize
from modelserver_serving.engine.transcription import TranscriptionService
from modelserver_serving.runners.interface import (
    EncoderModel,
    InvalidInputError,
    Model,
    SpeechModel,
    UnusableOutputError,
)

log = logging.getLogger(__name__)

_GENERATIVE_MODEL_THREADS = 4
# An embedding or reranking request keeps its thread while it takes turns with the others.
_ENCODER_MODEL_THREADS = 64
_LONG_TEXT_CHARACTERS = 2**16


class UnaryExecutor:
    """A thread pool that answers each unary command with a `Result` or a `RequestFailed`, unless it is cancelled."""

    def __init__(
        self,
        model: Model,
        spec: Spec,
        grammars: GrammarCompiler,
        adapters: LoadedAdapters,
        images: ImageStore | None,
        progress: ProgressTracker,
        send: m.SendReports,
    ) -> None:
        self._tokenizer = model.tokenizer
        self._grammars = grammars
        self._adapters = adapters
        self._images = images
        self._progress = progress
        self._send = send
        self._open_ids: set[int] = set()
        self._futures: WeakValueDictionary[int, Future[None]] = WeakValueDictionary()
        if isinstance(model, EncoderModel):
            self._threads = FairExecutor(_ENCODER_MODEL_THREADS)
            self._encoder = EncoderService(model, spec.embedding.truncate)
        elif isinstance(model, SpeechModel):
            self._threads = FairExecutor(speech.CONCURRENCY)
            self._transcription = TranscriptionService(model.transcriber)
        else:
            self._threads = FairExecutor(_GENERATIVE_MODEL_THREADS)

    def submit(self, command: m.UnaryCommand) -> None:
        self._open_ids.add(command.id)
        self._futures[command.id] = self._threads.submit(command.caller, lambda: self._answer(command))

    def cancel(self, request_id: int) -> None:
        """Stop a command before its next step. An unknown id is ignored."""
        self._open_ids.discard(request_id)
        if future := self._futures.get(request_id):
            future.cancel()

    def _answer(self, command: m.UnaryCommand) -> None:
        try:
            self._begin_step(command)
            self._send([m.Started(command.id, 0)])
            self._send([m.Result(command.id, self._execute(command))])
        except CancelledError:
            pass
        except InvalidInputError as error:
            self._send([m.RequestFailed(command.id, str(error), error.code)])
        except UnusableOutputError as error:
            self._send([m.RequestFailed(command.id, str(error), m.REPLICA_UNAVAILABLE)])
        except Exception as error:
            log.exception("%s failed", type(command).__name__)
            self._send([m.RequestFailed(command.id, f"The engine failed with {type(error).__name__}.")])
        finally:
            self._open_ids.discard(command.id)
            self._progress.mark_idle()

    def _begin_step(self, command: m.UnaryCommand) -> None:
        """Record progress for the watchdog, and raise CancelledError if the command has been cancelled."""
        self._progress.begin_step()
        if command.id not in self._open_ids:
            raise CancelledError

    def _execute(self, command: m.UnaryCommand) -> Any:
        match command:
            case m.Tokenize():
                return self._tokenize(command)
            case m.Detokenize():
                check_token_ids(self._tokenizer, command.tokens)
                return self._tokenizer.decode(command.tokens)
            case m.CheckGrammar():
                self._check_grammar(command)
                return None
            case m.Embed():
                return self._encoder.embed(command, lambda: self._begin_step(command))
            case m.Rerank():
                return self._encoder.rerank(command, lambda: self._begin_step(command))
            case m.Transcribe():
                return self._transcription.transcribe(command, lambda: self._begin_step(command))
            case m.MeasureImage():
                assert self._images is not None
                return self._images.measure(ImageKey(command.caller.cache_scope, command.file.digest), command.file)
            case m.LoadAdapter():
                return self._adapters.keep(command.adapter)
            case m.KeepAdapters():
                return self._adapters.keep_only(command.digests)

    def _tokenize(self, command: m.Tokenize) -> list[bytes | int]:
        try:
            return tokenize(self._tokenizer, command, lambda: self._begin_step(command))
        finally:
            # A tokenizer works in a hundred times the text's size, which each thread's heap would keep.
            if sum(len(part) for parts in command.texts for part in parts) > _LONG_TEXT_CHARACTERS:
                heap.trim()

    def _check_grammar(self, command: m.CheckGrammar) -> None:
        constraint = self._grammars.constraint(command.grammar, command.caller.cache_scope)
        if not all(constraint.accept(token) for token in command.tokens):
            message = "The resume envelope is not valid: its tokens break the schema."
            raise InvalidInputError(message, "invalid_envelope")
