"""A verified download from a loopback server, against curl and then sha256sum."""

import hashlib
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.report import table
from benchmarks.servers import DEV_CACHE, fetch_command

_SIZES = {"200 MB": 200 * 10**6, "2 GB": 2 * 10**9}


class _Files(BaseHTTPRequestHandler):
    def log_message(self, format: str, *arguments: object) -> None:
        pass

    def do_GET(self) -> None:
        with Path(str(vars(self.server)["file"])).open("rb") as file:
            size, asked = os.fstat(file.fileno()).st_size, re.match(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
            start, end = (int(asked[1]), int(asked[2]) + 1) if asked else (0, size)
            self.send_response(206 if asked else 200)
            self.send_header("Content-Length", str(end - start))
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
            self.end_headers()
            self.connection.sendfile(file, start, end - start)


def download(rounds: int) -> str:
    rows = []
    with tempfile.TemporaryDirectory(dir=DEV_CACHE) as folder, ThreadingHTTPServer(("127.0.0.1", 0), _Files) as server:
        file = vars(server)["file"] = Path(folder, "model.gguf")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, target = f"http://127.0.0.1:{server.server_port}/model.gguf", Path(folder, "target")
        for label, size in _SIZES.items():
            ours = fetch_command({"model": url, "download": {"sha256": _write(file, size)}}, target)
            peer = ["sh", "-c", 'curl -sSf --create-dirs -o "$1/file" "$0" && sha256sum "$1/file"', url, str(target)]
            runs = [(_timed(ours, target), _timed(peer, target)) for _ in range(rounds)]
            ratios = [own[0] / other[0] for own, other in runs]
            seconds = " / ".join(f"{statistics.median(run[side][0] for run in runs):.1f}" for side in (0, 1))
            spread = f"**{statistics.median(ratios):.2f}x** ({min(ratios):.2f} to {max(ratios):.2f})"
            rows.append([label, spread, seconds, f"{max(own[1] for own, _ in runs) / 1e6:.0f}"])
        server.shutdown()
    return table(["file", "time over curl and sha256sum (range)", "seconds", "our peak MB"], rows)


def _write(file: Path, size: int) -> str:
    block, digest = b"GGUF" + os.urandom(10**6 - 4), hashlib.sha256()
    with file.open("wb") as output:
        for _ in range(size // len(block)):
            output.write(block)
            digest.update(block)
        os.fsync(output.fileno())
    return digest.hexdigest()


def _timed(command: list[str], target: Path) -> tuple[float, int]:
    """Seconds and peak resident bytes. A small launcher, since a process inherits its parent's peak."""
    launcher = "import os, sys; _, code, use = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0); "
    launcher += "print(use.ru_maxrss); sys.exit(code != 0)"
    began = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-S", "-c", launcher, *command])
    seconds = time.perf_counter() - began
    shutil.rmtree(target)
    return seconds, int(output.split()[-1]) * 1024
