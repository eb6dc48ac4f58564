"""Stores responses, brings them back into later requests, and serves `/v1/responses/{id}`."""

import logging
import zlib
from collections.abc import Awaitable
from typing import Literal, TypeVar

import msgspec
from fastapi import Response
from typing_extensions import TypedDict

from modelserver_core.protocol import response_ids
from modelserver_core.protocol.errors import MAX_BODY_BYTES, NotStoredHereError, RequestError
from modelserver_serving.api.body import JsonReply
from modelserver_serving.api.field_types import MAX_MESSAGES, Items
from modelserver_serving.api.memory_costs import BodyCost, body_cost
from modelserver_serving.api.openai.responses_object import ModelResponse
from modelserver_serving.api.openai.responses_request import InputItem, ResponsesRequest
from modelserver_serving.api.parsing import RequestSchema, parse_request
from modelserver_serving.api.request_context import RequestContext
from modelserver_serving.chat.request import unsupported
from modelserver_serving.response_store.store import Part, Record, StoreUnavailableError

log = logging.getLogger(__name__)

T = TypeVar("T")

_QUICKEST_COMPRESSION = 1


class _StoredItems(RequestSchema):
    """Either part of a record."""

    input: Items[InputItem] = []
    output: Items[InputItem] = []


class DeletedResponse(TypedDict):
    id: str
    object: Literal["response.deleted"]
    deleted: Literal[True]


class RetrieveQuery(RequestSchema):
    stream: bool = False
    """Refused."""


async def get_response(query: RetrieveQuery, context: RequestContext) -> ModelResponse | Response:
    """Return a stored response."""
    if query.stream:
        raise unsupported("Streaming a stored response", "stream")
    response_id = _id_in_path(context)
    data = await _read(context, response_id, "response")
    if data is None:
        raise _not_found(context, response_id, "response_not_found", 404)
    context.memory.hold("reply", len(data))
    return JsonReply(data)


async def delete_response(context: RequestContext) -> DeletedResponse:
    """Delete a stored response."""
    response_id = _id_in_path(context)
    store = context.app.response_store
    if not (response_ids.is_response_id(response_id) and await _or_503(store.delete(context.owner, response_id))):
        raise _not_found(context, response_id, "response_not_found", 404)
    return {"id": response_id, "object": "response.deleted", "deleted": True}


async def load_history(body: ResponsesRequest, context: RequestContext) -> list[InputItem]:
    """Return the whole conversation: that of the previous response, and then the input with its references resolved."""
    loader = _Loader(context)
    items: list[InputItem] = []
    if previous_id := body.previous_response_id:
        parts = [await loader.load(previous_id, "input"), await loader.load(previous_id, "response")]
        for part in parts:
            if part is None:
                raise _not_found(context, previous_id, "previous_response_not_found", 400, "previous_response_id")
            items += part.input + part.output
    for item in body.items:
        items.append(await loader.resolve(item.id) if item.is_reference else item)
    if len(items) > MAX_MESSAGES:
        raise RequestError(f"With what is stored, the input has more than {MAX_MESSAGES} items.", param="input")
    return items


async def store_response(response: ModelResponse, history: list[InputItem], context: RequestContext) -> None:
    """Store a finished response. If that fails, the client still gets its answer, which then says `store: false`."""

    def pack() -> Record:
        items = [item.model_dump(exclude_unset=True) for item in history]
        parts = (msgspec.json.encode(response), msgspec.json.encode({"input": items}))
        return Record(*(zlib.compress(part, _QUICKEST_COMPRESSION) for part in parts))

    if not response["store"]:
        return
    record = await context.compute(pack)
    try:
        if record.size > context.model.spec.responses.max_bytes:
            raise StoreUnavailableError("it is larger than spec.responses.maxSize")
        await context.app.response_store.put(context.owner, response["id"], record)
    except StoreUnavailableError as error:
        log.warning("The response to %s is not stored: %s", context.id, error, extra={"owner": context.log_owner})
        response["store"] = False


class _Loader:
    """Parses what one request refers to, within the limits and the memory that its own body has."""

    def __init__(self, context: RequestContext) -> None:
        self._context = context
        self._items_by_id: dict[str, InputItem] = {}

    async def load(self, response_id: str, part: Part) -> _StoredItems | None:
        context = self._context
        whole = await _read(context, response_id, part)
        if whole is None:
            return None
        await context.begin_preparing(len(whole))
        # Most of a response repeats the request's tools.
        data = msgspec.json.encode(msgspec.json.decode(whole, type=_Output)) if part == "response" else whole
        self._count(await context.compute(lambda: body_cost(data)))
        return await context.compute(lambda: parse_request(data, _StoredItems))

    async def resolve(self, item_id: str) -> InputItem:
        """Return a referenced item. Each is handed out once for each loading, so a repeated one is counted again."""
        response_id = response_ids.response_of_item(item_id)
        if response_id and item_id not in self._items_by_id and (stored := await self.load(response_id, "response")):
            self._items_by_id |= {item.id: item for item in stored.output}
        if item_id not in self._items_by_id:
            raise _not_found(self._context, item_id, "item_not_found", 404, "input")
        return self._items_by_id.pop(item_id)

    def _count(self, cost: BodyCost) -> None:
        context = self._context
        context.body_cost += cost
        if context.body_cost.length > MAX_BODY_BYTES:
            message = f"With what is stored, the request is larger than {MAX_BODY_BYTES // 2**20} MiB."
            raise RequestError(message, "request_too_large", 413)
        context.memory.add("parsed", cost.parsed)


class _Output(msgspec.Struct):
    output: msgspec.Raw


async def _read(context: RequestContext, response_id: str, part: Part) -> bytes | None:
    if not response_ids.is_response_id(response_id):
        return None
    data = await _or_503(context.app.response_store.get(context.owner, response_id, part))
    return None if data is None else zlib.decompress(data)


async def _or_503(operation: Awaitable[T]) -> T:
    try:
        return await operation
    except StoreUnavailableError as error:
        message = f"The store of spec.responses.redis cannot be used: {error}."
        raise RequestError(message, "store_unavailable", 503) from None


def _id_in_path(context: RequestContext) -> str:
    return context.path.rpartition("/")[2]


def _not_found(context: RequestContext, name: str, code: str, status: int, param: str | None = None) -> RequestError:
    message = f"{name[:100]} is not found: it was not stored, has expired or been deleted, or is another key's."
    if context.app.response_store.is_shared:
        return RequestError(message, code, status, param)
    message += (
        " Each replica keeps only its own responses, until it stops. "
        "To share them between replicas and across restarts, set spec.responses.redis."
    )
    return NotStoredHereError(message, code, status, param)
