"""Tells programs what `run` serves: a script through standard output, and `chat` through the list of servers."""

import json
import socket
from collections.abc import Mapping, Sequence

from modelserver_cli.running import Registration
from modelserver_cli.terminal.output_format import OutputFormat
from modelserver_core.protocol import internal
from modelserver_core.spec.resource import ModelServer

_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def local_url(listener: socket.socket) -> str:
    """Return the address at which programs on this machine reach a socket."""
    host, port = listener.getsockname()[:2]
    return internal.url(_LOOPBACK_FOR_WILDCARD.get(host, host), port)


class Announcer:
    def __init__(self, listener: socket.socket, output: OutputFormat) -> None:
        self._url = local_url(listener)
        self._owes_ready_line = output != OutputFormat.text
        self._registration = Registration(self._url)

    def offer(self, resources: Sequence[ModelServer]) -> None:
        """List the models for `chat`, even before they are loaded."""
        names = []
        for resource in resources:
            names += [resource.metadata.name, resource.served_name, *resource.spec.aliases]
        self._registration.set_names(list(dict.fromkeys(names)))

    def ready(self, names: Sequence[str], problems: Mapping[str, str] | None = None) -> None:
        """Print the ready line, once. It is JSON, which is YAML too."""
        if self._owes_ready_line:
            self._owes_ready_line = False
            print(json.dumps({"url": self._url, "models": names, "failed": problems or {}}), flush=True)
