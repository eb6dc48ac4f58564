"""Names the handler of each route in `modelserver_core.protocol.routes`.

`app` adds the two that answer neither JSON nor a stream of it: the metrics and the WebSocket.
"""

from modelserver_core.protocol.routes import Route
from modelserver_serving.api import checks, internal, models, rerank, siblings
from modelserver_serving.api.anthropic import messages
from modelserver_serving.api.endpoint import Endpoint
from modelserver_serving.api.inspect import health, prompts, tokens
from modelserver_serving.api.ollama import answers as ollama_answers
from modelserver_serving.api.ollama import embeddings as ollama_embeddings
from modelserver_serving.api.ollama import models as ollama_models
from modelserver_serving.api.openai import audio, chat, completions, embeddings, responses, stored_responses

ENDPOINTS = (
    Endpoint(Route.CHAT_COMPLETIONS, chat.chat_completions),
    Endpoint(Route.COMPLETIONS, completions.completions),
    Endpoint(Route.RESPONSES, responses.responses),
    Endpoint(Route.GET_RESPONSE, stored_responses.get_response),
    Endpoint(Route.DELETE_RESPONSE, stored_responses.delete_response),
    Endpoint(Route.EMBEDDINGS, embeddings.embeddings),
    Endpoint(Route.RERANK, rerank.rerank),
    Endpoint(Route.TRANSCRIPTIONS, audio.transcriptions),
    Endpoint(Route.TRANSLATIONS, audio.translations),
    Endpoint(Route.MESSAGES, messages.messages),
    Endpoint(Route.COUNT_TOKENS, messages.count_tokens),
    Endpoint(Route.COUNT_INPUT_TOKENS, prompts.count_input_tokens),
    Endpoint(Route.RENDER_CHAT, prompts.render_chat),
    Endpoint(Route.RENDER_RESPONSE, prompts.render_response),
    Endpoint(Route.RENDER_MESSAGES, prompts.render_messages),
    Endpoint(Route.LIST_MODELS, models.list_models),
    Endpoint(Route.GET_MODEL, models.get_model),
    Endpoint(Route.TOKENIZE, tokens.tokenize),
    Endpoint(Route.DETOKENIZE, tokens.detokenize),
    Endpoint(Route.PROBE_CONTEXT_SLICES, tokens.probe_context_slices),
    Endpoint(Route.OLLAMA_CHAT, ollama_answers.ollama_chat),
    Endpoint(Route.OLLAMA_GENERATE, ollama_answers.ollama_generate),
    Endpoint(Route.OLLAMA_EMBED, ollama_embeddings.ollama_embed),
    Endpoint(Route.OLLAMA_EMBEDDINGS, ollama_embeddings.ollama_embeddings),
    Endpoint(Route.OLLAMA_SHOW, ollama_models.ollama_show),
    Endpoint(Route.OLLAMA_TAGS, ollama_models.ollama_tags),
    Endpoint(Route.OLLAMA_PS, ollama_models.ollama_ps),
    Endpoint(Route.OLLAMA_VERSION, ollama_models.ollama_version),
    Endpoint(Route.DESCRIBE, health.describe),
    Endpoint(Route.HEALTH, health.health),
    Endpoint(Route.LIVEZ, health.livez),
    Endpoint(Route.READYZ, health.readyz),
    Endpoint(Route.LOGS, health.logs),
    Endpoint(Route.LOAD, internal.report_load),
    Endpoint(Route.ADAPTERS, internal.report_adapters),
    Endpoint(Route.WEIGHTS, siblings.list_weights),
    Endpoint(Route.WEIGHTS_FILE, siblings.send_weights_file),
    Endpoint(Route.ENGINE, internal.engine_liveness),
    Endpoint(Route.GENERATE_STREAM, internal.generate_stream),
    Endpoint(Route.CHECK, checks.run_check),
)
