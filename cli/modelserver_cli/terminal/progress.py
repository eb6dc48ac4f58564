"""Shows the progress of a download or a conversion, as log lines or as a bar.

Both classes are callbacks. They take a file's name, the bytes that are done, the file's size if known, and the step.
"""

import logging
import sys
import time
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from modelserver_core.spec.status import FetchProgress, FetchStep

if TYPE_CHECKING:
    from rich.progress import Progress

log = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 2
_SPEED_WINDOW_SAMPLES = 5
_MIN_ELAPSED_SECONDS = 1e-3
_MAX_SECONDS_LEFT = 2**31 - 1


class _Sample(NamedTuple):
    time: float
    done_bytes: int


class LoggedProgress:
    """Logs the percentage, the speed and the time left, every few seconds."""

    def __init__(self, for_operator: bool = False) -> None:
        # The operator copies these lines into the status, so for it they are written at any log level.
        log.setLevel(logging.INFO if for_operator else logging.NOTSET)
        self._for_operator = for_operator
        self._name = ""
        self._step: FetchStep = "downloading"
        self._samples: deque[_Sample] = deque(maxlen=_SPEED_WINDOW_SAMPLES)

    def __call__(self, name: str, done: int, size: int | None, step: FetchStep = "downloading") -> None:
        sample = _Sample(time.monotonic(), done)
        if (name, step) != (self._name, self._step):
            self._step = step
            self._start_file(name, sample, size)
        elif sample.time - self._samples[-1].time >= _LOG_INTERVAL_SECONDS or done == size:
            self._log_transfer(sample, size)

    def close(self) -> None:
        pass

    def _start_file(self, name: str, sample: _Sample, size: int | None) -> None:
        self._name = name
        self._samples = deque([sample], maxlen=_SPEED_WINDOW_SAMPLES)
        size_note = f" ({size / 1e6:.0f} MB)" if size else ""
        log.info("%s %s%s", self._step.capitalize(), name, size_note)

    def _log_transfer(self, sample: _Sample, size: int | None) -> None:
        transfer = _transfer_between(self._samples[0], sample, size, self._step)
        self._samples.append(sample)
        fields = {"download": transfer.model_dump(exclude_none=True)} if self._for_operator else {}
        log.info("%s", transfer.in_words(), extra={"fields": fields})


def _transfer_between(oldest: _Sample, newest: _Sample, size: int | None, step: FetchStep) -> FetchProgress:
    """Return the progress at `newest`, with the average speed since `oldest`."""
    new_bytes = max(0, newest.done_bytes - oldest.done_bytes)
    elapsed_seconds = max(newest.time - oldest.time, _MIN_ELAPSED_SECONDS)
    speed = int(new_bytes / elapsed_seconds)
    percent = None
    seconds_left = None
    if size:
        percent = 100 * newest.done_bytes // size
        if speed:
            seconds_left = min((size - newest.done_bytes) // speed, _MAX_SECONDS_LEFT)
    return FetchProgress(step=step, percent=percent, bytes_per_second=speed, seconds_left=seconds_left)


class ProgressBar:
    """Draws a bar for each file on standard error."""

    def __init__(self) -> None:
        self._name = ""
        self._bar: Progress | None = None

    def __call__(self, name: str, done: int, size: int | None, step: FetchStep = "downloading") -> None:
        if step != "downloading":
            name = f"{step.capitalize()} {name}"
        if name != self._name:
            self.close()
            self._name = name
            self._bar = _new_bar()
            self._bar.add_task(name)
            self._bar.start()
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done, total=size)
        if done == size:
            self.close()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None


def _new_bar() -> "Progress":
    # Imported late: a start from a warm cache downloads nothing, and need not load rich.
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description:<28}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
    )


def progress_for_terminal() -> ProgressBar | LoggedProgress:
    """Return a bar if standard error is a terminal, and otherwise log lines."""
    return ProgressBar() if sys.stderr.isatty() else LoggedProgress()
