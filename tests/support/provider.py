"""An OpenAI-compatible server that says, and misbehaves, as a test scripts it."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def saying(text):
    return [delta(content=text), delta("stop"), "[DONE]"]


class Provider(ThreadingHTTPServer):
    def __init__(self, name):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.name = name
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = []
        """For each request, a status with headers and a body, or a stream's events. "stall" or "pings" stops it."""
        self.listing = 200
        self.checks = 0
        self.seen = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.checks += 1
        self._reply(self.server.listing, {}, {"data": []})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append((self.headers, body))
        step = self.server.script.pop(0) if self.server.script else saying(self.server.name)
        if isinstance(step, tuple):
            return self._reply(*step)
        self._reply(200, {"content-type": "text/event-stream"})
        with contextlib.suppress(OSError):
            for event in step:
                while event == "pings":
                    self.wfile.write(b": ping\n\n")
                    time.sleep(0.1)
                if event == "stall":
                    return self.rfile.read(1)
                self.wfile.write(f"data:{event if isinstance(event, str) else json.dumps(event)}\r\n\r\n".encode())
        return None

    def _reply(self, status, headers, body=None):
        self.send_response(status)
        for name, value in ({"content-type": "application/json"} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() if body else b"")
