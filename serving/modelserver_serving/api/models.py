"""/v1/models, in one body that both OpenAI's and Anthropic's SDKs accept."""

import time
from datetime import UTC, datetime
from typing import Literal

from typing_extensions import TypedDict

from modelserver_serving.api.exchange import Exchange

_STARTED = int(time.time())


class Model(TypedDict):
    id: str
    object: Literal["model"]
    type: Literal["model"]
    display_name: str
    owned_by: str
    created: int
    created_at: str
    lifecycle: Literal["active"]
    context_window: int
    max_input_tokens: int
    task: Literal["generate", "embed", "rerank"]


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]
    has_more: Literal[False]
    first_id: str
    last_id: str


async def get_model(exchange: Exchange) -> Model:
    """Describe this server's model. As on every route, it answers to any name."""
    name, info = exchange.model.name, exchange.model.info()
    return {
        "id": name,
        "object": "model",
        "type": "model",
        "display_name": name,
        "owned_by": "modelserver",
        "created": _STARTED,
        "created_at": datetime.fromtimestamp(_STARTED, UTC).isoformat(),
        "lifecycle": "active",
        "context_window": info.context_length,
        "max_input_tokens": info.context_length - (info.task == "generate"),
        "task": info.task,
    }


async def list_models(exchange: Exchange) -> ModelList:
    """List this server's one model."""
    model = await get_model(exchange)
    return {
        "object": "list",
        "data": [model],
        "has_more": False,
        "first_id": model["id"],
        "last_id": model["id"],
    }
