"""Opens listening sockets."""

import socket

from modelserver_core.listener import open_listener
from modelserver_core.spec.status import ModelServerError


def listen(host: str, port: int) -> socket.socket:
    """Like `open_listener`, with an error for the user.

    Commands do this before anything slow, so that a busy port is reported at once.
    """
    try:
        return open_listener(host, port)
    except OSError as error:
        # Python appends the address in parentheses, and the message below has it already.
        cause = (error.strerror or "").partition(" (")[0]
        raise ModelServerError(
            "CannotListen", f"Cannot listen on {host}:{port} ({cause}): choose another --host or --port."
        ) from None
