"""Serves /v1/models, in one body that both OpenAI's and Anthropic's SDKs accept."""

import time
from datetime import UTC, datetime
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from modelserver_core.spec.resource import Task
from modelserver_serving.api.request_context import RequestContext
from modelserver_serving.backends.base import ServedModel

_STARTED_AT = int(time.time())


class Model(TypedDict):
    id: str
    object: Literal["model"]
    type: Literal["model"]
    display_name: str
    owned_by: str
    created: int
    created_at: str
    lifecycle: Literal["active"]
    context_window: NotRequired[int]
    max_input_tokens: NotRequired[int]
    task: Task
    parent: NotRequired[str]
    """For an adapter: the model that it adapts."""
    input_modalities: list[Literal["text", "image", "audio"]]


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
    info = model.info()
    description: Model = {
        "id": model.name,
        "object": "model",
        "type": "model",
        "display_name": model.name,
        "owned_by": "modelserver",
        "created": _STARTED_AT,
        "created_at": datetime.fromtimestamp(_STARTED_AT, UTC).isoformat(),
        "lifecycle": "active",
        "task": info.task,
        "input_modalities": ["audio"] if info.task == "transcribe" else ["text"],
    }
    if info.reads_images:
        description["input_modalities"].append("image")
    if model.adapter:
        description["parent"] = model.names[0]
    if info.context_length:
        min_output_tokens = 1 if info.task == "generate" else 0
        description["context_window"] = info.context_length
        description["max_input_tokens"] = info.context_length - min_output_tokens
    return description
