"""Shows a download's progress."""

import logging
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

log = logging.getLogger("modelserver_serving.weights")

_LOG_SECONDS = 5


class LoggedProgress:
    def __init__(self) -> None:
        self._name = ""
        self._logged_at = 0.0

    def __call__(self, name: str, done: int, size: int | None) -> None:
        if name != self._name or time.monotonic() - self._logged_at >= _LOG_SECONDS:
            self._name, self._logged_at = name, time.monotonic()
            log.info(
                "Downloading %s: %s",
                name,
                f"{done / size:.0%} of {size / 1e6:.1f} MB" if size else f"{done / 1e6:.0f} MB",
            )

    def close(self) -> None:
        pass


class ProgressBar:
    def __init__(self) -> None:
        self._name = ""
        self._bar: Progress | None = None

    def __call__(self, name: str, done: int, size: int | None) -> None:
        if name != self._name:
            self.close()
            self._name, self._bar = name, _new_bar()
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
