"""Connects a route to its handler: reads and parses the request, calls the handler, and encodes its reply.

FastAPI could do this, but it would reject nulls and a missing Content-Type, and let NaN through.
"""

import types
import typing
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
from fastapi import Request, Response

from modelserver_core.protocol import internal
from modelserver_core.protocol.routes import INFERENCE_ROUTES, UPLOAD_PATHS, Route
from modelserver_serving.api.body import JsonReply, parse_body, read_json_body
from modelserver_serving.api.form import read_form
from modelserver_serving.api.memory_costs import REQUEST_BYTES
from modelserver_serving.api.parsing import RequestSchema, parse_request
from modelserver_serving.api.request_context import RequestContext, context_of
from modelserver_serving.api.streaming import EventStream


@dataclass(frozen=True)
class Endpoint:
    """A route with its handler.

    A handler takes its `body` or its `query`, if it has one, and then the RequestContext. It returns a Response or a
    value to send as JSON. Its annotations drive both parsing and the OpenAPI document, and its docstring appears there.
    """

    route: Route
    handler: Callable[..., Awaitable[Any]]

    @property
    def router_path(self) -> str:
        """The path as Starlette's router needs it. A model's id may contain slashes."""
        return self.route.path.replace("/models/{id}", "/models/{id:path}")

    @cached_property
    def request_type(self) -> type[RequestSchema] | None:
        hints = typing.get_type_hints(self.handler)
        return hints.get("body") or hints.get("query")

    @property
    def reply_type(self) -> Any:
        """The type of the unstreamed reply, which a handler's annotation names first."""
        return self._return_types[0]

    @property
    def can_stream(self) -> bool:
        return EventStream in self._return_types

    @cached_property
    def _return_types(self) -> tuple[Any, ...]:
        annotation = typing.get_type_hints(self.handler)["return"]
        if typing.get_origin(annotation) in (types.UnionType, typing.Union):
            return typing.get_args(annotation)
        return (annotation,)

    async def respond(self, request: Request) -> Response:
        context = context_of(request.scope)
        context.route_label = self.route.path
        context.user_agent = request.headers.get("user-agent", "")
        context.spans.start(self.route.path, context.model.name, request.headers)
        context.is_judged = self.route in INFERENCE_ROUTES
        if self.request_type is None:
            reply = await self.handler(context)
        else:
            parsed = await self._parse(request, self.request_type, context)
            context.named_adapter = request.headers.get(internal.ADAPTER_HEADER, "")
            await context.select_model(getattr(parsed, "model", ""))
            context.cache_salt = getattr(parsed, "cache_salt", "")
            reply = await self.handler(parsed, context)
        await context.end_preparing()
        if isinstance(reply, Response):
            return reply
        return _json_response(reply, context)

    async def _parse(self, request: Request, schema: type[RequestSchema], context: RequestContext) -> RequestSchema:
        if self.route.method != "POST":
            return parse_request(msgspec.json.encode(dict(request.query_params)), schema)
        _record_arrival(request, context)
        context.memory.hold("request", REQUEST_BYTES)
        if self.route.path in UPLOAD_PATHS:
            context.model.info("transcribe")  # Before a long upload.
            return await read_form(request, schema, context)
        return await parse_body(await read_json_body(request, context), schema, context)


def _record_arrival(request: Request, context: RequestContext) -> None:
    """Note a request for the model in what `internal.report_load` reports."""
    context.app.requests_begun += 1
    if context.sender.is_peer and (prefix := request.headers.get(internal.PREFIX_HEADER)):
        context.app.prefixes.add(prefix)


def _json_response(reply: object, context: RequestContext) -> Response:
    headers = {}
    if context.sender.is_peer:
        headers[internal.USED_TOKENS_HEADER] = str(context.usage.total_tokens)
    body = msgspec.json.encode(reply)
    if len(body) > REQUEST_BYTES:
        # It stays here until the client has read it. Most handlers have counted it already, but not those of a GET.
        context.memory.hold_at_least(len(body))
    return JsonReply(body, context.status, headers)
