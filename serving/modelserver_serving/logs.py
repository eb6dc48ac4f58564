"""The process's log: JSON lines in a pod, plain lines in a terminal, and the latest kept for `/logs`."""

import json
import logging
from collections import deque
from datetime import UTC, datetime

KEPT_LINES = 1000
_LONGEST_MESSAGE = 8000


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = super().format(record)[-_LONGEST_MESSAGE:]
        return json.dumps({"time": time, "level": record.levelname.lower(), "message": message, **_fields(record)})


class PlainLines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        fields = "".join(f" {name}={json.dumps(value)}" for name, value in _fields(record).items())
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{record.message}{fields}"


class Recent(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[str] = deque(maxlen=KEPT_LINES)
        self.setFormatter(JsonLines())

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(self.format(record))


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return getattr(record, "fields", {})


def configure(level: str, as_json: bool) -> Recent:
    stream, recent = logging.StreamHandler(), Recent()
    stream.setFormatter(JsonLines() if as_json else PlainLines())
    # Libraries stay at warnings whatever the level: their chatter holds addresses with credentials.
    logging.basicConfig(handlers=[stream, recent], level=logging.WARNING, force=True)
    logging.getLogger("modelserver_serving").setLevel(level.upper())
    return recent
