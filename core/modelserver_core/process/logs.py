"""Sets up logging for all programs: text or JSON lines on standard error, and the latest lines kept in memory."""

import json
import logging
import os
from collections import deque
from datetime import UTC, datetime

from modelserver_core.spec.status import ModelServerError

LOG_FORMAT_VARIABLE = "MODELSERVER_LOG_FORMAT"
MODEL_VARIABLE = "MODELSERVER_LOG_MODEL"
"""`modelserver run` sets it for its children, which share one terminal, so that each line names its model."""
KEPT_LINES = 1000
_MAX_MESSAGE_CHARACTERS = 8000
_OUR_PACKAGES = (
    "modelserver_cli",
    "modelserver_core",
    "modelserver_gateway",
    "modelserver_operator",
    "modelserver_serving",
)


class JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON: `time`, `level`, `message` and the record's own fields."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        # Keep the end of a long message: that is where a traceback names the error.
        message = super().format(record)[-_MAX_MESSAGE_CHARACTERS:]
        return json.dumps({"time": time, "level": record.levelname.lower(), "message": message, **_fields(record)})


class TextFormatter(logging.Formatter):
    """Formats a record for a person. The level is shown only for warnings and errors."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        fields = "".join(f" {name}={json.dumps(value)}" for name, value in _fields(record).items())
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{record.message}{fields}"


class RecentLogs(logging.Handler):
    """Keeps the latest records as JSON lines, for a pod's `/logs` route."""

    def __init__(self) -> None:
        super().__init__()
        self._owners_and_lines: deque[tuple[str, str]] = deque(maxlen=KEPT_LINES)
        self.setFormatter(JsonFormatter())

    def emit(self, record: logging.LogRecord) -> None:
        self._owners_and_lines.append((getattr(record, "owner", ""), self.format(record)))

    def lines_for(self, reader: str = "") -> list[str]:
        """Return the lines, oldest first. One that was logged with `extra={"owner": ...}` is for that reader alone."""
        return [line for owner, line in list(self._owners_and_lines) if owner in ("", reader)]


def configure_logging(level: str = "info", *, json_by_default: bool = False) -> RecentLogs:
    """Send the process's log to standard error, in the format that `MODELSERVER_LOG_FORMAT` names.

    `json_by_default` chooses the format when that variable is unset or empty.
    """
    stream = logging.StreamHandler()
    stream.setFormatter(JsonFormatter() if _wants_json(json_by_default) else TextFormatter())
    recent = RecentLogs()
    # Libraries stay at warnings whatever the level: their other lines hold URLs with credentials.
    logging.basicConfig(handlers=[stream, recent], level=logging.WARNING, force=True)
    for package in _OUR_PACKAGES:
        logging.getLogger(package).setLevel(level.upper())
    return recent


def _wants_json(by_default: bool) -> bool:
    log_format = os.environ.get(LOG_FORMAT_VARIABLE)
    if not log_format:
        return by_default
    if log_format not in ("text", "json"):
        message = f"{LOG_FORMAT_VARIABLE} is {log_format!r}: set it to text or json, or leave it unset."
        raise ModelServerError("InvalidSettings", message)
    return log_format == "json"


def _fields(record: logging.LogRecord) -> dict[str, object]:
    """Return the structured fields that a caller gave as `extra={"fields": {...}}`."""
    fields: dict[str, object] = getattr(record, "fields", {})
    if model := os.environ.get(MODEL_VARIABLE):
        return {"model": model, **fields}
    return fields
