"""Ties the lifetime of a child of `run` to its parent's.

A child's standard input is a pipe from the parent. It closes however the parent ends, and the child then exits.
"""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable

_PR_SET_PDEATHSIG = 1


def read_line_from_parent() -> bytes:
    """In a child: return the next line, or no bytes if the parent has closed the pipe."""
    # Unbuffered, since Python cannot exit while another thread waits in a buffered read.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as pipe:
        return pipe.readline()


def exit_with_parent(
    clean_up: Callable[[], None] = lambda: None, on_line: Callable[[bytes], None] = lambda line: None
) -> None:
    """In a child: once the parent closes standard input, call `clean_up` and exit. This returns at once."""

    def wait_and_exit() -> None:
        while line := read_line_from_parent():
            on_line(line)
        clean_up()
        os._exit(0)

    threading.Thread(target=wait_and_exit, daemon=True).start()
    if sys.platform == "linux":
        # A frozen process cannot read its pipe, so the kernel is asked to thaw it. SIGKILL would skip `clean_up`.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)
