"""Starts an engine by forking a process that has imported its modules already, which shortens a wake-up under `run`."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence

_PR_SET_THP_DISABLE = 41
_SMALL_PAGES_SECONDS = 1


class ForkedProcess:
    """Runs `python -m modelserver_serving.engine.bootstrap ARGUMENTS`, and offers what a supervisor uses of `Popen`.

    The caller must be its process's only thread. The child keeps only `descriptor`, and its standard streams.
    """

    def __init__(self, arguments: Sequence[str], descriptor: int, environment: Mapping[str, str]) -> None:
        childs_stdin, stdin = os.pipe()
        stderr, childs_stderr = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.dup2(childs_stdin, sys.stdin.fileno())
                os.dup2(childs_stderr, sys.stderr.fileno())
                _become_engine(arguments, descriptor, environment)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        os.close(childs_stdin)
        os.close(childs_stderr)
        self.stdin = os.fdopen(stdin, "wb")
        self.stderr = os.fdopen(stderr, "rb")
        self._exit_code: int | None = None
        self._waiting = threading.Lock()

    def wait(self) -> int:
        with self._waiting:
            if self._exit_code is None:
                self._exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            return self._exit_code

    def kill(self) -> None:
        if self._exit_code is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def _become_engine(arguments: Sequence[str], descriptor: int, environment: Mapping[str, str]) -> None:
    from modelserver_serving.engine import bootstrap

    os.setsid()
    for name in os.listdir("/proc/self/fd"):
        if int(name) > sys.stderr.fileno() and int(name) != descriptor:
            with contextlib.suppress(OSError):  # The listing's own is closed already.
                os.close(int(name))
    os.environ.update(environment)
    _begin_with_small_pages()
    sys.argv[1:] = arguments
    bootstrap.main()


def _begin_with_small_pages() -> None:
    """Put off huge pages, with which a small model's first token costs clearing twice the memory that it needs.

    A large model is still loading when they come back. The kernel joins the earlier pages in the background.
    """
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
    timer = threading.Timer(_SMALL_PAGES_SECONDS, prctl, (_PR_SET_THP_DISABLE, 0, 0, 0, 0))
    timer.daemon = True
    timer.start()
