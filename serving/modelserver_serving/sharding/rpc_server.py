"""llama.cpp's own RPC server, on loopback: PORT CACHE THREADS. Prints its GPU's free memory, or 0, once it listens."""

import ctypes
import os
import sys
import threading
import time

import psutil

from modelserver_serving.runners.llama import library


def _attend(gpu_bytes: int) -> None:
    while not psutil.Process().net_connections("tcp"):
        time.sleep(0.01)
    print(gpu_bytes, flush=True)
    os.read(sys.stdin.fileno(), 1)  # Ends with the relay.
    os._exit(0)


def main(port: str, cache: str, threads: str) -> None:
    gpus = library.gpus()
    threading.Thread(target=_attend, args=(gpus[0].free_bytes if gpus else 0,), daemon=True).start()
    devices = (ctypes.c_void_p * 1)(gpus[0].device if gpus else library.cpu())
    size, text = ctypes.c_size_t, ctypes.c_char_p
    start = library.rpc_function("start_server", ctypes.CFUNCTYPE(None, text, text, size, size, ctypes.c_void_p))
    start(f"127.0.0.1:{port}".encode(), os.fsencode(cache), int(threads), 1, devices)


if __name__ == "__main__":
    main(*sys.argv[1:])
