"""Leads a request to its route. Only the public routes of core's table are proxied, so a pod's log never is."""

import contextlib
import re
import time
from urllib.parse import quote

from aiohttp import web

from modelserver_core import playground
from modelserver_core.protocol import internal, ollama
from modelserver_core.protocol.access import EXPOSED_HEADERS
from modelserver_core.protocol.errors import RequestError, unknown_route
from modelserver_core.protocol.routes import HEALTH_PATHS, OTHER_PATHS, PUBLIC_ROUTES, UPLOAD_PATHS, Route
from modelserver_gateway.auth.callers import Client
from modelserver_gateway.auth.key_holders import KeyHolder
from modelserver_gateway.gateway import Gateway
from modelserver_gateway.http import responses
from modelserver_gateway.http.body import read_body, read_upload
from modelserver_gateway.http.connections import Connection
from modelserver_gateway.http.forwarding import forward
from modelserver_gateway.http.replica_headers import INERT_HEADERS
from modelserver_gateway.http.wake_port import WakePort
from modelserver_gateway.http.websocket import WebSocketHandler
from modelserver_gateway.proxy.memory_budget import Reservation
from modelserver_gateway.routing.catalog import Model
from modelserver_gateway.routing.request_fields import RequestFields
from modelserver_gateway.usage import UsageRecord

_PUBLIC_PATHS = frozenset(route.path for route in PUBLIC_ROUTES)
_POST_PATHS = frozenset(route.path for route in PUBLIC_ROUTES if route.method == "POST")
_METHODS = frozenset(route.method for route in PUBLIC_ROUTES)
_MODELS_PATH = Route.LIST_MODELS.path
_OLLAMA_GET_PATHS = (Route.OLLAMA_TAGS.path, Route.OLLAMA_PS.path, Route.OLLAMA_VERSION.path)
_STORED_RESPONSE_PATH = re.compile(r"/v1/responses/(?P<id>[\w-]+)", re.ASCII)
_PATH_WITH_MODEL = re.compile(r"/models/(?P<model>[^/]+/[^/]+)(?P<path>/.*)")


class RequestHandler:
    """Answers one HTTP request."""

    def __init__(self, gateway: Gateway, request: web.BaseRequest, wake_port: WakePort | None) -> None:
        """`wake_port` is set if the request came to one, which is where a sleeping model's own Service leads."""
        self._gateway = gateway
        self._request = request
        self._wake_port = wake_port
        self._path = request.path
        """Loses its `/models/{namespace}/{name}` once that has been read."""
        self._record = UsageRecord(Client(request.remote or ""))
        self._is_usage = True
        """False for probes, preflights and the gateway's own pages, and for a WebSocket, whose messages count."""

    @property
    def _holder(self) -> KeyHolder | None:
        return self._record.client.holder

    async def handle(self) -> web.StreamResponse:
        try:
            try:
                response = await self._route()
            except RequestError as error:
                self._record.record_error(error)
                response = responses.error_response(error, self._path, self._request.headers, self._record.request_id)
            if not response.prepared:
                self._before_sending(response)
            return response
        except Exception:
            self._record.outcome = "internal_error"
            raise
        finally:
            if self._is_usage:
                self._gateway.report_usage(self._record)

    async def _route(self) -> web.StreamResponse:
        method = self._request.method
        headers = self._request.headers
        waking_model = self._wake_port.model() if self._wake_port else None
        self._gateway.admission.check_origin(headers, waking_model)
        name_in_path = None
        if waking_model is None and (match := _PATH_WITH_MODEL.fullmatch(self._path)):
            name_in_path = match["model"]
            self._path = match["path"]
        if self._path in OTHER_PATHS:
            self._path = OTHER_PATHS[self._path].path
        self._record.route = _route_label(self._path)

        if any(header.lower().startswith(internal.HEADER_PREFIX) for header in headers):
            raise internal.resume_forbidden()
        if method == "OPTIONS":
            self._is_usage = False
            return responses.preflight_response(headers)
        # Ollama's command line starts with a HEAD.
        if method in ("GET", "HEAD") and name_in_path is None:
            response = await self._answer_without_key()
            if response is not None:
                self._is_usage = False
                return response

        if self._path != Route.GENERATE_WEBSOCKET.path:  # There, each message has a span.
            name = f"{method} {self._record.route}" if self._record.route and method in _METHODS else "HTTP"
            self._record.span = self._gateway.tracing.start_request(name, headers)

        # A model's own Service needs no gateway key, and neither does the wake port that stands in for it.
        model = waking_model
        if model is None:
            self._record.client = Client(self._record.client.address, self._gateway.admission.authenticate(headers))
            Connection.of(self._request).assign_to(self._record.client)
            if name_in_path:
                model = self._gateway.admission.find_model(name_in_path, self._holder)
        self._record.model = model
        return await self._route_to_model(model)

    async def _answer_without_key(self) -> web.Response | None:
        """Answer a GET of the gateway's own pages. Returns None for any other path."""
        if playground.is_requested(self._path, self._request.headers.get("accept", "")):
            page, headers = playground.page()
            return web.Response(body=page, headers=headers)
        if self._path == Route.DESCRIBE.path:
            return responses.json_response(responses.description())
        if self._path in self._gateway.own_pages:
            return await self._gateway.own_pages[self._path](self._request)
        if self._path in HEALTH_PATHS:
            return responses.json_response({"status": "sleeping" if self._wake_port else "ok"})
        return None

    async def _route_to_model(self, model: Model | None) -> web.StreamResponse:
        """Answer on a public route. `model` is None unless the path or the port has named one."""
        method = self._request.method
        path = self._path
        if method == "GET" and path == Route.GENERATE_WEBSOCKET.path:
            websocket = WebSocketHandler(self._gateway, self._request, model, self._wake_port)
            self._is_usage = False
            return await websocket.handle()
        if method == "GET" and (path == _MODELS_PATH or path.startswith(f"{_MODELS_PATH}/")):
            return await self._get_models(model)
        if method == "GET" and path in _OLLAMA_GET_PATHS:
            return await self._get_for_ollama(model)
        if method in ("GET", "DELETE") and path not in _POST_PATHS and (match := _STORED_RESPONSE_PATH.fullmatch(path)):
            model = model or self._gateway.admission.find_model_of_response(match["id"], self._holder)
            self._record.model = model
            return await self._forward_without_body(model, path)
        if path not in _POST_PATHS:
            raise unknown_route(method, path)
        if method != "POST":
            raise unknown_route(method, path, 405)
        return await self._post(model)

    async def _post(self, model: Model | None) -> web.StreamResponse:
        gateway = self._gateway
        record = self._record
        async with contextlib.AsyncExitStack() as stack:
            memory = stack.enter_context(Reservation(gateway.memory_budget, record.client.identity))
            if self._path in UPLOAD_PATHS:
                disk = stack.enter_context(gateway.upload_disk.reservation(record.client.identity))
                upload, model_name = await stack.enter_async_context(read_upload(self._request, disk))
                body, fields = b"", RequestFields(model_name)
            else:
                body = await read_body(self._request, memory)
                upload, fields = None, RequestFields.parse(body)
            if self._path == Route.OLLAMA_SHOW.path:
                fields.model = fields.model or fields.legacy_name
            if self._wake_port:
                model = self._wake_port.model()  # It may have closed during the upload.
            elif model is None:
                model = gateway.admission.find_model(fields.model, self._holder)
            record.model = model
            request = gateway.admit(
                model, record.client, self._request.headers, self._path, body, fields, upload=upload
            )
            # Apps ask this of every model when they start, which should not wake them all.
            if self._path == Route.OLLAMA_SHOW.path and model.description and self._may_see_details(model):
                return self._own_answer(ollama.model_info(model.facts.created, model.description))
            return await forward(gateway, self._request, request, memory, record, self._before_sending)

    async def _get_models(self, model: Model | None) -> web.StreamResponse:
        """Answer `/v1/models` or `/v1/models/{name}`, from the catalog unless a pod can or must answer."""
        admission = self._gateway.admission
        name = self._path.removeprefix(_MODELS_PATH).removeprefix("/")
        if model and (model.replicas or model.facts.is_protected):
            return await self._get_models_from_replica(model, name)
        if name:
            model = model or admission.find_model(name, self._holder)
            return self._own_answer(responses.model_entry(name, model, self._may_see_details))
        return self._own_answer(responses.model_list(self._listed_models(model), self._may_see_details))

    async def _get_for_ollama(self, model: Model | None) -> web.StreamResponse:
        """Answer `/api/tags`, `/api/ps` or `/api/version`, by the same rule as `/v1/models`."""
        if model and (model.replicas or model.facts.is_protected):
            return await self._forward_without_body(model, self._path)
        if self._path == Route.OLLAMA_VERSION.path:
            return self._own_answer({"version": ollama.API_VERSION})
        only_loaded = self._path == Route.OLLAMA_PS.path
        return self._own_answer(responses.ollama_list(self._listed_models(model), self._may_see_details, only_loaded))

    def _may_see_details(self, model: Model) -> bool:
        return self._gateway.admission.may_see_details(model, self._request.headers)

    def _listed_models(self, model: Model | None) -> dict[str, Model]:
        if model:
            return dict.fromkeys((model.facts.name, *model.facts.adapters), model)
        return dict(self._gateway.admission.listed_models(self._holder))

    def _own_answer(self, body: object) -> web.Response:
        self._record.outcome = "ok"
        return responses.json_response(body)

    async def _get_models_from_replica(self, model: Model, name: str) -> web.StreamResponse:
        # The name is quoted, and dropped if it is only dots, so that it cannot lead to another of the pod's routes.
        path = f"{_MODELS_PATH}/{quote(name, safe='')}" if name.strip(".") else _MODELS_PATH
        return await self._forward_without_body(model, path)

    async def _forward_without_body(self, model: Model, path: str) -> web.StreamResponse:
        record = self._record
        headers = self._request.headers
        request = self._gateway.admit(model, record.client, headers, path, b"", RequestFields(), self._request.method)
        with Reservation(self._gateway.memory_budget, record.client.identity) as memory:
            return await forward(self._gateway, self._request, request, memory, record, self._before_sending)

    def _before_sending(self, response: web.StreamResponse) -> None:
        record = self._record
        record.status = response.status
        # A pod of an earlier release answers with an id of its own, which its log has too.
        record.request_id = response.headers.setdefault("x-request-id", record.request_id)
        if self._request.method == "POST":
            seconds = time.perf_counter() - record.started_at
            self._gateway.metrics.record_response(record.model, response.status, seconds)
        self._add_headers(response)
        # The client's next request should reach the pod that has woken, or a gateway that is not stopping.
        if self._wake_port or self._gateway.stopping.is_set():
            response.force_close()

    def _add_headers(self, response: web.StreamResponse) -> None:
        """Add the rate limit headers, those of CORS, and those that keep a browser from running the response."""
        for name, value in INERT_HEADERS.items():
            response.headers.setdefault(name, value)  # The playground has a policy of its own.
        rate_limit_headers = self._holder.rate_limiter.headers() if self._holder else {}
        response.headers.update(rate_limit_headers)
        origin = self._request.headers.get("origin")
        if origin and response.status != 403:
            response.headers["access-control-allow-origin"] = origin
            response.headers["access-control-expose-headers"] = ", ".join((*EXPOSED_HEADERS, *rate_limit_headers))
            response.headers["vary"] = "Origin"


def _route_label(path: str) -> str:
    """Return the public route that a path belongs to, or an empty string. The path itself is a client's text."""
    if path in _PUBLIC_PATHS:
        return path
    if path.startswith(f"{_MODELS_PATH}/"):
        return Route.GET_MODEL.path
    if _STORED_RESPONSE_PATH.fullmatch(path):
        return Route.GET_RESPONSE.path
    return ""
