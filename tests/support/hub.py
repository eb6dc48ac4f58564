"""A small Hub mirror over a folder of ORG/REPO folders. Tests also use it to inject faults."""

import functools
import hashlib
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34


@functools.cache
def _entry(path, file, _modified):
    content = file.read_bytes()
    entry = {"type": "file", "path": path, "size": len(content)}
    entry["oid"] = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    if file.suffix in (".gguf", ".safetensors"):
        entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 134}
    return entry


class Hub(ThreadingHTTPServer):
    def __init__(self, root, address=("127.0.0.1", 0)):
        super().__init__(address, _Handler)
        self.root = Path(root)
        self.url = f"http://{address[0]}:{self.server_port}"
        self.requests = []
        self.faults = []
        """Each spoils one download, in order: "cut", "corrupt", an HTTP status, or an address to redirect to."""
        self.token = None
        self.extra_entries = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def add(self, repo, files):
        for name, content in files.items():
            (self.root / repo / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / repo / name).write_bytes(content)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((path, self.headers))
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)", path)
        if not match or not (folder := hub.root / match[1]).is_dir():
            return self._send(404, code="RepoNotFound")
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._send(401, code="GatedRepo")
        if match[3] not in ("main", COMMIT):
            return self._send(404, code="RevisionNotFound")
        if match[2] == "revision":
            return self._send(200, json.dumps({"id": match[1], "sha": COMMIT}).encode())
        if match[2] == "tree":
            files = [file for file in folder.rglob("*") if file.is_file()]
            entries = [_entry(str(file.relative_to(folder)), file, file.stat().st_mtime_ns) for file in files]
            return self._send(200, json.dumps(entries + hub.extra_entries).encode())
        return self._send_file(folder / match[4])

    def _send_file(self, file):
        fault = self.server.faults.pop(0) if self.server.faults else None
        if isinstance(fault, int) or not file.is_file():
            return self._send(fault or 404)
        if fault and fault.startswith("http"):
            return self._send(302, headers={"Location": fault})
        start = int(re.search(r"\d+", self.headers["Range"] or "0")[0])
        body = file.read_bytes()[start:]
        if fault == "corrupt":
            body = body[:-1] + bytes([body[-1] ^ 1])
        return self._send(206 if start else 200, body, sent=len(body) // 2 if fault == "cut" else None)

    def _send(self, status, body=b"{}", code=None, headers=None, sent=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Error-Code": code, **(headers or {})}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[:sent])


if __name__ == "__main__":
    Hub(sys.argv[1], (sys.argv[2], int(sys.argv[3]))).serve_forever()
