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
_PAGE_SIZE = 3
_CHUNK_BYTES = 2**18
_ROUTE = re.compile(r"(?:/api/models)?/(?P<repo>[^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)")


@functools.cache
def _listing_entry(path, file, _modified_at):
    """Describe a file as the Hub does. The modification time is only a part of the cache key."""
    content = file.read_bytes()
    entry = {"type": "file", "path": path, "size": len(content)}
    entry["oid"] = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    if file.suffix in (".gguf", ".safetensors"):
        entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 134}
    return entry


class Hub(ThreadingHTTPServer):
    """Serves the Hub's API inside a `with` block. Its attributes record requests and script its behaviour."""

    def __init__(self, root, host="127.0.0.1", tls=None):
        super().__init__((host, 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.root = Path(root)
        self.url = f"{'https' if tls else 'http'}://{host}:{self.server_port}"
        self.requests = []
        """The path and the headers of each request."""
        self.sent = []
        """The size of each chunk of a file that has been sent."""
        self.faults = []
        """For each next download: None, "cut", "stall", "silence", "corrupt", "rate limit", a status or a URL."""
        self.tokens = {}
        """For each gated repository, the Authorization header that opens it."""
        self.moved = {}
        """For a repository whose main has moved on, the new commit and the repository that holds its files."""
        self.extra_entries = []
        """Added to every listing."""
        self.supports_ranges = True
        self.sends_etags = True
        self.allowance = None
        """If set, downloads pause once this many bytes have been sent."""
        self.is_down = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.allowance = None
        self.shutdown()
        self.server_close()

    def add(self, repo, files):
        """Add or replace a repository's files. Each is given as bytes, or as a path to link to."""
        for name, content in files.items():
            path = self.root / repo / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            if isinstance(content, bytes):
                path.write_bytes(content)
            else:
                path.symlink_to(content)

    def downloads(self):
        """Return the headers of each request for a file."""
        return [headers for path, headers in self.requests if "/resolve/" in path]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server
        url = urlsplit(self.path)
        path = unquote(url.path)
        hub.requests.append((path, self.headers))
        if hub.is_down:
            return self._send_json(503)

        match = _ROUTE.fullmatch(path)
        if not match or not (hub.root / match["repo"]).is_dir():
            return self._send_json(404, {"X-Error-Code": "RepoNotFound"})
        repo, route, revision, name = match.groups()
        if hub.tokens.get(repo) not in (None, self.headers["Authorization"]):
            return self._send_json(401, {"X-Error-Code": "GatedRepo"})
        latest_commit, latest_repo = hub.moved.get(repo, (COMMIT, repo))
        if revision not in ("main", latest_commit, COMMIT):
            return self._send_json(404, {"X-Error-Code": "RevisionNotFound"})

        folder = hub.root / (repo if revision == COMMIT else latest_repo)
        if route == "revision":
            return self._send_json(200, body={"id": repo, "sha": latest_commit})
        if route == "resolve":
            return self._answer_download(folder / name)
        cursor = int(parse_qs(url.query).get("cursor", [0])[0])
        return self._send_listing_page(folder, cursor)

    def _send_listing_page(self, folder, start):
        files = sorted(file for file in folder.rglob("*") if file.is_file())
        entries = [_listing_entry(str(file.relative_to(folder)), file, file.stat().st_mtime_ns) for file in files]
        entries += self.server.extra_entries
        end = start + _PAGE_SIZE
        headers = {}
        if end < len(entries):
            # A mirror's link may name another host, so a client must use only its query.
            headers["Link"] = f'<https://elsewhere.invalid/?cursor={end}>; rel="next"'
        self._send_json(200, headers, entries[start:end])

    def _answer_download(self, file):
        hub = self.server
        fault = hub.faults.pop(0) if hub.faults else None
        if fault == "silence":
            return self.rfile.read(1)  # Blocks until the client disconnects.
        if fault == 429:
            return self._send_json(429, {"Retry-After": 7})
        if fault == "rate limit":
            return self._send_json(429, {"RateLimit": '"resolvers";r=0;t=55'})
        if isinstance(fault, int) or not file.is_file():
            return self._send_json(fault or 404)
        if fault and fault.startswith("http"):
            return self._send_json(302, {"Location": fault})

        size = file.stat().st_size
        etag = f'"{file.stat().st_mtime_ns}"'
        if self.headers["If-Match"] not in (None, etag):
            return self._send_json(412)
        headers = {"ETag": etag} if hub.sends_etags else {}
        requested = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if requested and hub.supports_ranges:
            status, start, end = 206, int(requested[1]), int(requested[2]) + 1
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        else:
            status, start, end = 200, 0, size
        self._send_headers(status, {"Content-Length": end - start, **headers})
        return self._send_bytes(file, start, end, fault)

    def _send_bytes(self, file, start, end, fault):
        hub = self.server
        if fault in ("cut", "stall"):
            end = (start + end) // 2
        with file.open("rb") as source, contextlib.suppress(OSError):
            source.seek(start)
            while chunk := source.read(min(_CHUNK_BYTES, end - source.tell())):
                while hub.allowance is not None and sum(hub.sent) >= hub.allowance:
                    time.sleep(0.02)
                hub.sent.append(len(chunk))
                if fault == "corrupt":
                    chunk = chunk[:-1] + bytes([chunk[-1] ^ 1])
                self.wfile.write(chunk)
            if fault == "stall":
                self.rfile.read(1)  # Blocks until the client disconnects.

    def _send_json(self, status, headers=None, body=None):
        content = json.dumps(body).encode()
        self._send_headers(status, {"Content-Length": len(content), **(headers or {})})
        self.wfile.write(content)

    def _send_headers(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
