"""Transcribes several files by turns, window by window, so that an hour of audio holds up no short request."""

import threading
from collections import deque
from pathlib import Path

from modelserver_serving.engine.messages import Transcribe
from modelserver_serving.engine.tokenization import BeforeStep
from modelserver_serving.runners.interface import Transcriber
from modelserver_serving.runners.transcript import Transcript


class TranscriptionService:
    """Answers `Transcribe` commands with one model, from any number of threads."""

    def __init__(self, transcriber: Transcriber) -> None:
        self._transcriber = transcriber
        self._line: deque[int] = deque()  # The ids of the commands. The first has the model.
        self._line_moved = threading.Condition()

    def transcribe(self, command: Transcribe, before_step: BeforeStep) -> Transcript:
        def pause() -> None:
            self._leave_line()
            self._wait_in_line(command.id)
            before_step()

        self._wait_in_line(command.id)
        try:
            return self._transcriber.transcribe(Path(command.path), command.options, pause)
        finally:
            self._leave_line()

    def _wait_in_line(self, command_id: int) -> None:
        with self._line_moved:
            self._line.append(command_id)
            self._line_moved.wait_for(lambda: self._line[0] == command_id)

    def _leave_line(self) -> None:
        with self._line_moved:
            self._line.popleft()
            self._line_moved.notify_all()
