"""conda-forge's llama-server: as a process, and as an image."""

import contextlib
import re
import socket
import subprocess

import httpx2

from tests.support.machine import DEV_CACHE, eventually, unavailable
from tests.support.models import weights

FOLDER = DEV_CACHE / "llama-server"
IMAGE = "localhost/llama-server:1"
# MKL opens these by name, and falls back on the kernels for any processor.
_OPENED_LATER = ("libmkl_core.so*", "libmkl_def.so*", "libmkl_intel_lp64.so*", "libmkl_sequential.so*")
ARGUMENTS = [
    "--host",
    "$(HOST)",
    "--port",
    "$(PORT)",
    "--model",
    "$(MODEL_PATH)",
    "--threads",
    "1",
    "--ctx-size",
    "2048",
]


def program():
    if not (FOLDER / "bin/llama-server").exists():
        unavailable("llama-server is not installed: that takes micromamba or conda")
    return FOLDER / "bin/llama-server"


def free_port(host="127.0.0.1"):
    with socket.create_server((host, 0)) as free:
        return free.getsockname()[1]


@contextlib.contextmanager
def llama_server(*arguments, host="127.0.0.1", port=None):
    """Yields its base address."""
    port = port or free_port(host)
    command = [program(), "--model", weights(quantization="q8_0").path, "--threads", "1", "--ctx-size", "2048"]
    with subprocess.Popen(
        [*command, "--host", host, "--port", str(port), *arguments], stderr=subprocess.DEVNULL
    ) as process:

        def is_up():
            assert process.poll() is None
            with contextlib.suppress(httpx2.TransportError):
                return httpx2.get(f"http://{host}:{port}/health").status_code == 200

        try:
            eventually(is_up)
            yield f"http://{host}:{port}/v1"
        finally:
            process.kill()


def image_files():
    """The program and the libraries that it needs, by their paths in the image."""
    linked = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", program()], text=True))
    opened = [
        str(file) for pattern in _OPENED_LATER for file in (FOLDER / "lib").glob(pattern) if not file.is_symlink()
    ]
    return {
        file.replace("/bin/../", "/").replace(str(FOLDER), "/opt/llama"): file
        for file in (str(program()), *linked, *opened)
    }
