"""A real Valkey server on loopback."""

import contextlib
import subprocess

import redis

from tests.support.llama_server import free_port
from tests.support.machine import DEV_CACHE, eventually, unavailable

PASSWORD = "p@ss/word-0123456789"


@contextlib.contextmanager
def valkey(port=None):
    """Yield the server's URL, and a client. It asks for `PASSWORD`."""
    program = DEV_CACHE / "agents/bin/valkey-server"
    if not program.exists():
        unavailable("Valkey is not installed: that takes scripts/test-tools, and micromamba or conda")
    port = port or free_port()
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", PASSWORD]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        client = redis.Redis("127.0.0.1", port, password=PASSWORD)

        def is_up():
            assert process.poll() is None
            with contextlib.suppress(redis.ConnectionError):
                return client.ping()

        try:
            eventually(is_up)
            yield f"redis://127.0.0.1:{port}", client
        finally:
            process.kill()
