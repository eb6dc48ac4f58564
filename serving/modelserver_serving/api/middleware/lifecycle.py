"""Gives each request its context and id, cancels it when the client disconnects, and records how it ended."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modelserver_core.protocol import internal
from modelserver_serving.api.access_log import record_request
from modelserver_serving.api.errors import error_response
from modelserver_serving.api.request_context import SCOPE_KEY, AppState, RequestContext
from modelserver_serving.api.sender import Sender, identify


class RequestLifecycleMiddleware:
    """The outermost middleware. All others rely on the context that it makes."""

    def __init__(self, app: ASGIApp, state: AppState) -> None:
        self._app = app
        self._state = state

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = RequestContext(self._state, scope["path"], self._sender(scope))
        scope[SCOPE_KEY] = context
        if scope["type"] == "http":
            await _HttpRequest(context, receive, send).run(self._app, scope)
        else:
            async with context.cleanup:
                await self._app(scope, receive, send)

    def _sender(self, scope: Scope) -> Sender:
        address, _ = scope.get("client") or ("", 0)
        return identify(Headers(scope=scope), address, self._state.model.peer_token, self._state.credential_digest)


class _HttpRequest:
    """Runs one HTTP request, standing between the server and the application to see what each sends."""

    def __init__(self, context: RequestContext, receive: Receive, send: Send) -> None:
        self._context = context
        self._server_receive = receive
        self._server_send = send
        self._status: int | None = None
        self._is_response_complete = False
        # A timeout with no deadline serves as a cancel scope: it cancels this request, and only this one, on demand.
        self._cancel_scope = asyncio.timeout(None)

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        context = self._context
        try:
            async with self._cancel_scope, context.cleanup:
                await app(scope, self._receive, self._send)
        except Exception:
            if self._cancel_scope.expired():
                context.outcome = "client_left"
                return
            error = context.report_unexpected_error()
            if self._status is not None:
                raise  # The response has begun, so all that is left is for the server to close the connection.
            await error_response(error, scope)(scope, self._server_receive, self._send)
        finally:
            record_request(context, scope["method"], self._status)

    async def _receive(self) -> Message:
        message = await self._server_receive()
        if not message.get("more_body"):
            watcher = asyncio.create_task(self._cancel_on_disconnect())
            self._context.cleanup.callback(watcher.cancel)
        return message

    async def _cancel_on_disconnect(self) -> None:
        # After the body, the only message left is the disconnect. It also comes when the response is complete.
        await self._server_receive()
        if not self._is_response_complete:
            self._cancel_scope.reschedule(0)

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
            request_id = self._context.id.encode()
            # OpenAI's SDK reads the first of these, and Anthropic's the second.
            message["headers"] = [*message["headers"], (b"x-request-id", request_id), (b"request-id", request_id)]
            if adapter := self._context.named_adapter:  # The gateway must know that the name was not ignored.
                message["headers"].append((internal.ADAPTER_HEADER.encode(), adapter.encode("latin-1")))
        else:
            self._is_response_complete = not message.get("more_body")
        await self._server_send(message)
