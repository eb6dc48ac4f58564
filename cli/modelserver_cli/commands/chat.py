"""`modelserver chat`: a conversation with a model on a cluster. Each turn opens its own port-forward."""

import base64
import contextlib
import http.client
import importlib
import json
import mimetypes
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from modelserver_cli.explanation import explain
from modelserver_cli.kubectl import Kubectl
from modelserver_cli.terminal.output import print_data, strip_control_characters
from modelserver_cli.terminal.output_format import OutputFormat
from modelserver_core import names
from modelserver_core.spec.status import ModelServerError

_SERVICE_PORT = 80
_IMAGE_COMMAND = "/image "
_BYTE_ORDER_MARK = "\N{ZERO WIDTH NO-BREAK SPACE}"


class _Route(NamedTuple):
    """The arguments of the `kubectl port-forward` that reaches a model."""

    kubectl: Kubectl
    target: str
    port: int


class ChatOptions(NamedTuple):
    """The options of the command."""

    api_key: str | None = None
    system: str | None = None
    max_tokens: int | None = None
    adapter: str | None = None
    images: Sequence[Path] = ()


def run_chat(kubectl: Kubectl, name: str, options: ChatOptions, output: OutputFormat) -> None:
    """Send each line of standard input as a message, and print the model's answer.

    In a terminal, an error or Ctrl-C ends only the current answer. In a script, it ends the command.
    """
    is_interactive = sys.stdin.isatty()
    _find_route(kubectl, name)  # Fails before the first prompt if the model is not ready.
    if options.adapter:
        _check_adapter(kubectl.get_model_server(name), options.adapter)
    pictures = list(map(_image_part, options.images))
    if is_interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # Gives input() line editing and a history.
        print(f"Talking to {name}. Ctrl-C stops an answer, and Ctrl-D leaves.", file=sys.stderr)

    messages: list[Any] = [{"role": "system", "content": options.system}] if options.system else []
    for line in _input_lines(prompt="> " if is_interactive else ""):
        if line.startswith(_IMAGE_COMMAND):
            pictures += _attach(line.removeprefix(_IMAGE_COMMAND), is_interactive)
            continue
        question = {"role": "user", "content": [*pictures, {"type": "text", "text": line}] if pictures else line}
        pictures = []
        body = {
            "model": options.adapter,
            "messages": [*messages, question],
            "max_tokens": options.max_tokens,
            "stream": True,
        }
        parts = []
        try:
            for part in _stream_answer(kubectl, name, options.api_key, body):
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


def _check_adapter(resource: dict[str, Any], adapter: str) -> None:
    """Raise ModelServerError unless the model serves the adapter. A pod would answer any other name as the model."""
    states = {entry["name"]: entry for entry in resource.get("status", {}).get("adapters", ())}
    if adapter not in states:
        raise ModelServerError(
            "NotFound", f"The model has no adapter {adapter}. It has: {', '.join(states) or 'none'}."
        )
    if states[adapter]["state"] == "Loading":
        raise ModelServerError("NotReady", f"The adapter {adapter} is still loading.")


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


def _find_route(kubectl: Kubectl, name: str) -> _Route:
    """Return the port-forward that reaches the model. Raises ModelServerError if it is neither ready nor asleep."""
    resource = kubectl.get_model_server(name)
    status = resource.get("status", {})
    if status.get("readyReplicas"):
        return _Route(kubectl, f"service/{status['serviceName']}", _SERVICE_PORT)

    # A port-forward needs a pod, and a sleeping model has none. Use its wake port on the gateway, as its Service does.
    if wake_port := status.get("autoscaling", {}).get("wakePort"):
        selector = f"--selector=app.kubernetes.io/name={names.GATEWAY}"
        gateways = kubectl.get("services", "--all-namespaces", selector)["items"]
        if gateways:
            gateway_namespace = gateways[0]["metadata"]["namespace"]
            return _Route(replace(kubectl, namespace=gateway_namespace), f"deployment/{names.GATEWAY}", wake_port)
    raise ModelServerError("NotReady", explain(resource).text())


def _stream_answer(kubectl: Kubectl, name: str, api_key: str | None, body: object) -> Iterator[str]:
    """Request a streamed chat completion, and yield its text as it arrives."""
    route = _find_route(kubectl, name)
    headers = {"authorization": f"Bearer {api_key.strip()}"} if api_key else {}
    with (
        route.kubectl.port_forward(route.target, route.port) as local_port,
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", local_port)) as connection,
        contextlib.suppress(OSError, http.client.HTTPException, ValueError),
    ):
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        response = connection.getresponse()
        if response.status == 401:
            raise ModelServerError("AccessDenied", f"{name} needs a valid key: set MODELSERVER_API_KEY.")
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
