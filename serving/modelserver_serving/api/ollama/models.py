"""Serves /api/tags, /api/ps, /api/show and /api/version."""

from modelserver_core.protocol import ollama
from modelserver_serving.api.models import STARTED_AT
from modelserver_serving.api.parsing import RequestSchema
from modelserver_serving.api.request_context import RequestContext


class OllamaShowRequest(RequestSchema):
    model: str = ""


async def ollama_tags(context: RequestContext) -> ollama.OllamaModelList:
    """List the same models as /v1/models, as Ollama does."""
    description = context.model.describe()
    return {"models": [ollama.listed_model(name, STARTED_AT, description) for name in context.model.names]}


async def ollama_ps(context: RequestContext) -> ollama.OllamaModelList:
    """List the models that are loaded, as Ollama does."""
    description = context.model.describe()
    return {"models": [ollama.loaded_model(name, STARTED_AT, description, None) for name in context.model.names]}


async def ollama_show(body: OllamaShowRequest, context: RequestContext) -> ollama.OllamaModelInfo:
    """Say what the model can do, as Ollama does."""
    return ollama.model_info(STARTED_AT, context.model.describe())


async def ollama_version(context: RequestContext) -> ollama.OllamaVersion:
    """Name the version of Ollama whose API this is."""
    return {"version": ollama.API_VERSION}
