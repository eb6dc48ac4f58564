"""`modelserver chat`: a conversation with a model."""

import base64
import contextlib
import http.client
import importlib
import json
import mimetypes
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from modelserver_cli.commands.chat_endpoints import Endpoint
from modelserver_cli.terminal.output import print_data, strip_control_characters
from modelserver_cli.terminal.output_format import OutputFormat
from modelserver_core.spec.status import ModelServerError

_IMAGE_COMMAND = "/image "
_BYTE_ORDER_MARK = "\N{ZERO WIDTH NO-BREAK SPACE}"


class ChatOptions(NamedTuple):
    """The options of the command."""

    system: str | None = None
    max_tokens: int | None = None
    images: Sequence[Path] = ()


def run_chat(endpoint: Endpoint, options: ChatOptions, output: OutputFormat) -> None:
    """Send each line of standard input as a message, and print the model's answer.

    In a terminal, an error or Ctrl-C ends only the current answer. In a script, it ends the command.
    """
    is_interactive = sys.stdin.isatty()
    pictures = list(map(_image_part, options.images))
    if is_interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # Gives input() line editing and a history.
        print(
            f"Talking to {strip_control_characters(endpoint.name)}. Ctrl-C stops an answer, and Ctrl-D leaves.",
            file=sys.stderr,
        )

    messages: list[Any] = [{"role": "system", "content": options.system}] if options.system else []
    for line in _input_lines(prompt="> " if is_interactive else ""):
        if line.startswith(_IMAGE_COMMAND):
            pictures += _attach(line.removeprefix(_IMAGE_COMMAND), is_interactive)
            continue
        question = {"role": "user", "content": [*pictures, {"type": "text", "text": line}] if pictures else line}
        pictures = []
        body = {
            "model": endpoint.model,
            "messages": [*messages, question],
            "max_tokens": options.max_tokens,
            "stream": True,
        }
        parts = []
        try:
            for part in _stream_answer(endpoint, body):
                parts.append(part)
                if output == OutputFormat.text:
                    print(strip_control_characters(part), end="", flush=True)
        except ModelServerError as error:
            if not is_interactive:
                raise
            print(f"\nerror: {strip_control_characters(str(error))}", end="", file=sys.stderr)
        except KeyboardInterrupt:
            if not is_interactive:
                raise

        answer = {"role": "assistant", "content": "".join(parts)}
        if parts:
            messages += [question, answer]
        _finish_answer(answer, output)


def _attach(typed_path: str, is_interactive: bool) -> list[dict[str, Any]]:
    """Return the picture of an `/image` line. In a terminal, a wrong path is only reported."""
    path = Path(typed_path.strip()).expanduser()
    if not path.exists():
        # A terminal quotes the name of a file that is dropped on it.
        with contextlib.suppress(ValueError):
            path = Path(" ".join(shlex.split(typed_path))).expanduser()
    try:
        return [_image_part(path)]
    except ModelServerError as error:
        if not is_interactive:
            raise
        print(f"error: {strip_control_characters(str(error))}", file=sys.stderr)
        return []


def _image_part(path: Path) -> dict[str, Any]:
    try:
        data = base64.b64encode(path.read_bytes()).decode()
    except OSError as error:
        raise ModelServerError("NotFound", f"{path} cannot be read: {error.strerror}.") from None
    media_type = mimetypes.guess_type(path)[0] or "image/png"
    return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}"}}


def _finish_answer(answer: dict[str, str], output: OutputFormat) -> None:
    """Print an answer as one line of JSON, or as one YAML document. As text, it lacks only its newline."""
    if output == OutputFormat.yaml:
        print("---")
        print_data(answer, output)
    else:
        print(json.dumps(answer) if output == OutputFormat.json else "")
    sys.stdout.flush()


def _input_lines(prompt: str) -> Iterator[str]:
    """Yield the lines of standard input that are not blank."""
    with contextlib.suppress(EOFError):
        while True:
            line = input(prompt).removeprefix(_BYTE_ORDER_MARK).strip()
            if line:
                yield line


def _stream_answer(endpoint: Endpoint, body: object) -> Iterator[str]:
    """Request a streamed chat completion, and yield its text as it arrives."""
    with (
        endpoint.request("/v1/chat/completions", body) as response,
        contextlib.suppress(OSError, http.client.HTTPException, ValueError),
    ):
        for line in response:
            data = line.removeprefix(b"data:").strip()
            if data == b"[DONE]":
                return
            if data.startswith(b"{"):
                yield from _text_in_chunk(data)
    raise ModelServerError("Unreachable", "The connection was lost before the answer was whole.")


def _text_in_chunk(data: bytes) -> Iterator[str]:
    """Yield the text in one chunk of the stream. An error chunk, or the body of an error response, is raised."""
    chunk = json.loads(data)
    if "error" in chunk:
        raise ModelServerError("Refused", chunk["error"]["message"])
    for choice in chunk["choices"]:
        if text := choice["delta"].get("content"):
            yield text
