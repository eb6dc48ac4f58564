"""Serves /v1/models, in one body that both OpenAI's and Anthropic's SDKs accept."""

import time
from datetime import UTC, datetime
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from modelserver_core.protocol.description import ModelListFields
from modelserver_serving.api.request_context import RequestContext
from modelserver_serving.backends.base import ServedModel

STARTED_AT = int(time.time())


class _Parent(TypedDict):
    parent: NotRequired[str]
    """For an adapter: the model that it adapts."""


class Model(ModelListFields, _Parent):
    id: str
    object: Literal["model"]
    type: Literal["model"]
    display_name: str
    owned_by: str
    created: int
    created_at: str
    lifecycle: Literal["active"]


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]
    has_more: Literal[False]
    first_id: str
    last_id: str


async def list_models(context: RequestContext) -> ModelList:
    """List this server's model, its adapters, and the models that its providers offer."""
    models = [_describe(context.model.named(name)) for name in context.model.names]
    return {
        "object": "list",
        "data": models,
        "has_more": False,
        "first_id": models[0]["id"],
        "last_id": models[-1]["id"],
    }


async def get_model(context: RequestContext) -> Model:
    """Describe this server's model. As on every route, it answers to any name."""
    name = context.path.removeprefix("/v1/models/")
    return _describe(await context.model.for_request(name))


def _describe(model: ServedModel) -> Model:
    parent: _Parent = {"parent": model.names[0]} if model.adapter else {}
    return {
        "id": model.name,
        "object": "model",
        "type": "model",
        "display_name": model.name,
        "owned_by": "modelserver",
        "created": STARTED_AT,
        "created_at": datetime.fromtimestamp(STARTED_AT, UTC).isoformat(),
        "lifecycle": "active",
        **model.describe().model_list_fields(),
        **parent,
    }
