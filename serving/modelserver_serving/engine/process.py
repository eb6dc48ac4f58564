"""The engine process's entry point: loads the model, then serves the supervisor over an inherited socket."""

import contextlib
import gc
import importlib
import json
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import BinaryIO, NoReturn

import msgspec

from modelserver_core.sizing import parking
from modelserver_core.sizing.kv_cache import ShardWorker
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError
from modelserver_serving.engine import messages as m
from modelserver_serving.engine.loop import EngineLoop
from modelserver_serving.runners.interface import Model
from modelserver_serving.runners.kernels import open_kernels
from modelserver_serving.runners.machine import measure
from modelserver_serving.runners.vocabulary import Vocabulary

log = logging.getLogger(__name__)

# The module whose `load` opens a model, by backend. Only the chosen one is imported.
_BACKENDS = {
    "llama-cpp": "modelserver_serving.runners.llama.load",
    "transformers": "modelserver_serving.runners.torch.load",
}


class SupervisorChannel:
    """The engine's end of the socket to the supervisor."""

    def __init__(self, descriptor: int) -> None:
        self.loop: EngineLoop | None = None
        """Set once the model is in memory. The supervisor sends no command before then."""
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._reader: BinaryIO = self._socket.makefile("rb")
        self._send_lock = threading.Lock()

    def start_threads(self) -> None:
        """Start reading commands and sending heartbeats."""
        threading.Thread(target=self._read_commands, daemon=True).start()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def send(self, reports: Sequence[m.Report]) -> None:
        with self._send_lock:
            self._socket.sendall(m.encode_frame(reports))

    def _read_commands(self) -> NoReturn:
        """Pass commands to the loop. Exit when the supervisor is gone, even in the middle of loading."""
        with contextlib.suppress(OSError):
            while True:
                header = self._reader.read(m.HEADER.size)
                if len(header) < m.HEADER.size:
                    break
                [length] = m.HEADER.unpack(header)
                assert self.loop is not None
                self.loop.receive(m.decode_commands(self._reader.read(length)))
        os._exit(0)

    def _send_heartbeats(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self.send([self.loop.heartbeat() if self.loop else m.Heartbeat(None)])
                time.sleep(1)


class _LogForwarder(logging.Handler):
    """Sends log records to the supervisor, so that the pod has a single log."""

    def __init__(self, channel: SupervisorChannel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send([m.LogLine(record.levelno, self.format(record))])


def main(
    descriptor: str, backend: str, path: str, source: str, projector: str, workers_json: str, vocabulary_json: str
) -> None:
    """Load the model and serve it. The arguments come from `Launcher.start`. Returns only if loading fails."""
    channel = SupervisorChannel(int(descriptor))
    spec = Spec.model_validate_json(sys.stdin.buffer.read())
    _configure_logging(channel, spec.log_level.upper())
    channel.start_threads()

    try:
        workers = tuple(ShardWorker(*fields) for fields in json.loads(workers_json))
        budget = measure(spec)
        reserved = parking.memory_bytes(spec) + spec.responses.extra_memory_bytes
        budget = replace(budget, workers=workers, memory=max(0, budget.memory - reserved))
        # llama_cpp's high-level API is never used, and takes ten times as long to import as its bindings.
        sys.modules.setdefault("llama_cpp.llama", ModuleType("llama_cpp.llama"))
        load = importlib.import_module(_BACKENDS[backend]).load
        kernels = open_kernels(spec)
        if backend != "llama-cpp":
            gc.enable()  # Tensors that loading leaves in a reference cycle would add to the peak of memory.
        source_path = Path(source) if source else None
        model: Model = load(spec, Path(path), source_path, budget, kernels, Path(projector) if projector else None)
        vocabulary = msgspec.json.decode(vocabulary_json, type=Vocabulary | None)
        loop = EngineLoop(model, spec, channel.send, kernels, vocabulary)
        channel.loop = loop
        info = loop.warm_up(backend, budget.threads)
        log.info("Kernels: %s", ", ".join(f"{part} on {owner}" for part, owner in info.kernels.items()))
    except ModelServerError as error:
        channel.send([m.EngineFailed(error.problem.reason, str(error))])
        return
    except Exception as error:
        log.debug("The model did not load", exc_info=True)
        channel.send([m.EngineFailed("LoadFailed", f"The model did not load: {type(error).__name__}: {error}")])
        return

    # What is loaded stays for good, and the garbage collector would pause streams to walk it.
    gc.freeze()
    gc.enable()
    channel.send([info])
    try:
        loop.run()
    except Exception as error:
        channel.send([m.EngineFailed("EngineCrashed", f"The engine failed: {type(error).__name__}: {error}")])
        raise


def _configure_logging(channel: SupervisorChannel, level: str) -> None:
    logging.basicConfig(handlers=[_LogForwarder(channel)], format="%(message)s", level=logging.WARNING)
    logging.getLogger("modelserver_serving").setLevel(level)
    # This module runs as __main__, so its logger is outside the package's.
    log.setLevel(level)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception:
        log.exception("The engine failed")
    # Native threads may be in any state, and a normal exit would wait for them.
    os._exit(1)
