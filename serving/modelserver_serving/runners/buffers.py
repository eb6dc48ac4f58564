"""Large buffers, for parked sequences and adapters: in memory, or in files that have no name."""

import mmap
import os
import shutil
import tempfile

import numpy as np

from modelserver_serving.runners.interface import Bytes

# The kubelet starts to evict pods when a node's disk has less than this share free.
_MIN_FREE_DISK_SHARE = 0.15


def memory_buffer(size: int) -> Bytes:
    """Return a buffer that goes back to the system when it is dropped."""
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)


def disk_buffer(size: int) -> Bytes:
    """Return a mapped temporary file. Raises OSError if the disk is short.

    The file has no name, so it vanishes with the buffer or the process. Its pages stay in memory only while the
    system has no other use for them.
    """
    usage = shutil.disk_usage(tempfile.gettempdir())
    if usage.free - size < usage.total * _MIN_FREE_DISK_SHARE:
        raise OSError("the disk is nearly full")
    with tempfile.TemporaryFile() as file:
        if hasattr(os, "posix_fallocate"):
            # Otherwise a full disk would show as a signal that kills the engine.
            os.posix_fallocate(file.fileno(), 0, size)
        file.truncate(size)
        return np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)


def reclaimable_buffer(size: int) -> Bytes:
    """Return a buffer that the system can page out when memory is short, unless the disk is short too."""
    try:
        return disk_buffer(size)
    except OSError:
        return memory_buffer(size)


def read_ahead(buffer: Bytes) -> None:
    """Bring a buffer's pages into memory. NumPy lets other threads run meanwhile."""
    buffer[:: mmap.PAGESIZE].max()
