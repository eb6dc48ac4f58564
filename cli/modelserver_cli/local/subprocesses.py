"""Starts the child processes of `run`."""

import asyncio
import os
import sys
import threading
from asyncio.subprocess import Process
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any

COMMAND = [sys.executable, "-m", "modelserver_cli"]


async def start_child(
    *arguments: str, descriptors: Sequence[int] = (), variables: Mapping[str, str] | None = None
) -> Process:
    """Start `modelserver ARGUMENTS`. The child inherits `descriptors`, and gets `variables` in its environment."""
    return await asyncio.create_subprocess_exec(
        *COMMAND,
        *arguments,
        # The child exits when this pipe closes: see `parent_pipe`.
        stdin=asyncio.subprocess.PIPE,
        # Standard output is kept for the ready line.
        stdout=sys.stderr.fileno(),
        pass_fds=descriptors,
        env={**os.environ, **(variables or {})},
        # In its own session, Ctrl-C does not reach the child. The parent gets it, and lets open streams finish first.
        start_new_session=True,
    )


def run_in_background(coroutine: Coroutine[Any, Any, object]) -> None:
    """Run `coroutine` in a daemon thread. This is for callers that have no event loop yet."""
    threading.Thread(target=asyncio.run, args=(coroutine,), daemon=True).start()
