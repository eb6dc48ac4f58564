"""Runs the engine's module, once the kernel has been asked to end this process with its parent.

An engine exits when its socket closes, but one that is frozen cannot. This module imports little, so that the request
is made at once.
"""

import ctypes
import gc
import runpy
import signal
import sys

_PR_SET_PDEATHSIG = 1


def main() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    gc.disable()  # Until the model has loaded: imports make little garbage, and collections slow them.
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
