"""A small Hub mirror over a folder of ORG/REPO folders. Tests also use it to inject faults."""

import contextlib
import functools
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
_PAGE = 3


@functools.cache
def _entry(path, file, _modified):
    content = file.read_bytes()
    entry = {"type": "file", "path": path, "size": len(content)}
    entry["oid"] = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    if file.suffix in (".gguf", ".safetensors"):
        entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 134}
    return entry


class Hub(ThreadingHTTPServer):
    def __init__(self, root, host="127.0.0.1", tls=None):
        super().__init__((host, 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.root = Path(root)
        self.url = f"{'https' if tls else 'http'}://{host}:{self.server_port}"
        self.requests = []
        self.sent = []
        """The size of each piece of a file that has gone out."""
        self.faults = []
        """Each spoils one download, in order: "cut", "stall", "corrupt", a status, or an address to redirect to."""
        self.tokens = {}
        """For each gated repository, the Authorization header that opens it."""
        self.moved = {}
        """For a repository whose main has moved on, the new commit and the repository that holds its files."""
        self.extra_entries = []
        self.takes_ranges = True
        self.has_versions = True
        self.allowance = None
        """If set, downloads stand still once this many bytes have gone out."""
        self.is_down = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.allowance = None
        self.shutdown()
        self.server_close()

    def add(self, repo, files):
        """Each file is bytes, or the path of another."""
        for name, content in files.items():
            path = self.root / repo / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            path.write_bytes(content) if isinstance(content, bytes) else path.symlink_to(content)

    def downloads(self):
        return [headers for path, headers in self.requests if "/resolve/" in path]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, address = self.server, urlsplit(self.path)
        path = unquote(address.path)
        hub.requests.append((path, self.headers))
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)", path)
        if hub.is_down:
            return self._send(503)
        if not match or not (hub.root / match[1]).is_dir():
            return self._send(404, {"X-Error-Code": "RepoNotFound"})
        repo, route, revision, name = match.groups()
        if hub.tokens.get(repo) not in (None, self.headers["Authorization"]):
            return self._send(401, {"X-Error-Code": "GatedRepo"})
        head, holder = hub.moved.get(repo, (COMMIT, repo))
        if revision not in ("main", head, COMMIT):
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        folder = hub.root / (repo if revision == COMMIT else holder)
        if route == "revision":
            return self._send(200, body={"id": repo, "sha": head})
        if route == "resolve":
            return self._send_file(folder / name)
        files = sorted(file for file in folder.rglob("*") if file.is_file())
        entries = [_entry(str(file.relative_to(folder)), file, file.stat().st_mtime_ns) for file in files]
        entries, start = entries + hub.extra_entries, int(parse_qs(address.query).get("cursor", [0])[0])
        link = {"Link": f'<https://elsewhere.invalid/?cursor={start + _PAGE}>; rel="next"'}
        return self._send(200, link if entries[start + _PAGE :] else {}, entries[start : start + _PAGE])

    def _send_file(self, file):
        hub = self.server
        fault = hub.faults.pop(0) if hub.faults else None
        if isinstance(fault, int) or not file.is_file():
            return self._send(fault or 404, {"Retry-After": 7} if fault == 429 else {})
        if fault and fault.startswith("http"):
            return self._send(302, {"Location": fault})
        size, tag = file.stat().st_size, f'"{file.stat().st_mtime_ns}"'
        if self.headers["If-Match"] not in (None, tag):
            return self._send(412)
        asked = hub.takes_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        start, end = (int(asked[1]), int(asked[2]) + 1) if asked else (0, size)
        headers = {"Content-Length": end - start} | ({"ETag": tag} if hub.has_versions else {})
        self._begin(
            206 if asked else 200, headers | ({"Content-Range": f"bytes {start}-{end - 1}/{size}"} if asked else {})
        )
        end = (start + end) // 2 if fault in ("cut", "stall") else end
        with file.open("rb") as source, contextlib.suppress(OSError):
            source.seek(start)
            while piece := source.read(min(2**18, end - source.tell())):
                while hub.allowance is not None and sum(hub.sent) >= hub.allowance:
                    time.sleep(0.02)
                hub.sent.append(len(piece))
                self.wfile.write(piece[:-1] + bytes([piece[-1] ^ 1]) if fault == "corrupt" else piece)
            if fault == "stall":
                self.rfile.read(1)  # Until the client hangs up.
        return None

    def _send(self, status, headers=None, body=None):
        content = json.dumps(body).encode()
        self._begin(status, {"Content-Length": len(content), **(headers or {})})
        self.wfile.write(content)

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
