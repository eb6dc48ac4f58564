"""An OTLP receiver, over HTTP and over gRPC, made from OpenTelemetry's own protocol definitions."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from tests.support.machine import eventually


class Receiver(service.TraceServiceServicer):
    """Collects `spans` inside a `with` block."""

    def __init__(self, host="127.0.0.1"):
        self.spans = []
        self._http = ThreadingHTTPServer((host, 0), _Handler)
        self._http.receiver = self
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        service.add_TraceServiceServicer_to_server(self, self._grpc)
        self.http_url = f"http://{host}:{self._http.server_port}"
        self.grpc_url = f"http://{host}:{self._grpc.add_insecure_port(f'{host}:0')}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        self._grpc.start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(0)
        self._http.shutdown()
        self._http.server_close()

    def Export(self, request, _):
        for group in request.resource_spans:
            for span in (span for scope in group.scope_spans for span in scope.spans):
                self.spans.append(
                    SimpleNamespace(
                        service=_values(group.resource.attributes)["service.name"],
                        name=span.name,
                        trace=span.trace_id.hex(),
                        id=span.span_id.hex(),
                        parent=span.parent_span_id.hex(),
                        start=span.start_time_unix_nano,
                        end=span.end_time_unix_nano,
                        has_failed=span.status.code == span.status.STATUS_CODE_ERROR,
                        attributes=_values(span.attributes),
                    )
                )
        return messages.ExportTraceServiceResponse()

    def trace(self, trace_id, *names):
        """Wait until the trace has a span of each name, and return its spans in the order of their start."""

        def spans():
            found = sorted((span for span in self.spans if span.trace == trace_id), key=lambda span: span.start)
            return found if set(names) <= {span.name for span in found} else None

        return eventually(spans)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        assert (self.path, self.headers["Content-Type"]) == ("/v1/traces", "application/x-protobuf")
        request = messages.ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.receiver.Export(request, None)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


def _values(attributes):
    return {item.key: _value(item.value) for item in attributes}


def _value(value):
    kind = value.WhichOneof("value")
    return list(map(_value, value.array_value.values)) if kind == "array_value" else getattr(value, kind)
