"""The one table of a model's routes. A pod's router and the gateway's allow-list are both made from it.

To add a route, add a line to `Route`, and its handler to `modelserver_serving.api.routes`. The gateway proxies a new
public POST route with no further change.
"""

from enum import Enum, auto, unique

from modelserver_core.protocol import siblings
from modelserver_core.protocol.adapters import ADAPTERS_PATH
from modelserver_core.protocol.checks import CHECK_PATH
from modelserver_core.protocol.internal import ENGINE_PATH, GENERATE_PATH, LOAD_PATH

WEBSOCKET = "WebSocket"
"""Stands in place of the HTTP method for a WebSocket route."""


class Exposure(Enum):
    """Who may reach a route."""

    PUBLIC = auto()
    """Clients, through the model's own Service or through the gateway."""
    POD_ONLY = auto()
    """Clients, through the model's own Service only. The gateway never proxies these, such as a pod's log."""
    INTERNAL = auto()
    """The gateway, the operator, the kubelet, Prometheus or a new pod. These are left out of the OpenAPI document."""


@unique
class Route(Enum):
    """A route of a model's pod, in the order in which `GET /` lists them."""

    CHAT_COMPLETIONS = "POST", "/v1/chat/completions", Exposure.PUBLIC
    COMPLETIONS = "POST", "/v1/completions", Exposure.PUBLIC
    RESPONSES = "POST", "/v1/responses", Exposure.PUBLIC
    GET_RESPONSE = "GET", "/v1/responses/{id}", Exposure.PUBLIC
    DELETE_RESPONSE = "DELETE", "/v1/responses/{id}", Exposure.PUBLIC
    EMBEDDINGS = "POST", "/v1/embeddings", Exposure.PUBLIC
    RERANK = "POST", "/v1/rerank", Exposure.PUBLIC
    TRANSCRIPTIONS = "POST", "/v1/audio/transcriptions", Exposure.PUBLIC
    TRANSLATIONS = "POST", "/v1/audio/translations", Exposure.PUBLIC
    MESSAGES = "POST", "/v1/messages", Exposure.PUBLIC
    COUNT_TOKENS = "POST", "/v1/messages/count_tokens", Exposure.PUBLIC
    COUNT_INPUT_TOKENS = "POST", "/v1/responses/input_tokens", Exposure.PUBLIC
    RENDER_CHAT = "POST", "/v1/chat/completions/render", Exposure.PUBLIC
    RENDER_RESPONSE = "POST", "/v1/responses/render", Exposure.PUBLIC
    RENDER_MESSAGES = "POST", "/v1/messages/render", Exposure.PUBLIC
    LIST_MODELS = "GET", "/v1/models", Exposure.PUBLIC
    GET_MODEL = "GET", "/v1/models/{id}", Exposure.PUBLIC
    TOKENIZE = "POST", "/v1/tokenize", Exposure.PUBLIC
    DETOKENIZE = "POST", "/v1/detokenize", Exposure.PUBLIC
    PROBE_CONTEXT_SLICES = "POST", "/v1/probe_context_slices", Exposure.PUBLIC
    OLLAMA_CHAT = "POST", "/api/chat", Exposure.PUBLIC
    OLLAMA_GENERATE = "POST", "/api/generate", Exposure.PUBLIC
    OLLAMA_EMBED = "POST", "/api/embed", Exposure.PUBLIC
    OLLAMA_EMBEDDINGS = "POST", "/api/embeddings", Exposure.PUBLIC
    OLLAMA_SHOW = "POST", "/api/show", Exposure.PUBLIC
    OLLAMA_TAGS = "GET", "/api/tags", Exposure.PUBLIC
    OLLAMA_PS = "GET", "/api/ps", Exposure.PUBLIC
    OLLAMA_VERSION = "GET", "/api/version", Exposure.PUBLIC
    DESCRIBE = "GET", "/", Exposure.POD_ONLY
    HEALTH = "GET", "/health", Exposure.POD_ONLY
    LIVEZ = "GET", "/livez", Exposure.POD_ONLY
    READYZ = "GET", "/readyz", Exposure.POD_ONLY
    LOGS = "GET", "/logs", Exposure.POD_ONLY
    GENERATE_WEBSOCKET = WEBSOCKET, "/ws/generate", Exposure.PUBLIC
    METRICS = "GET", "/metrics", Exposure.INTERNAL
    LOAD = "GET", LOAD_PATH, Exposure.INTERNAL
    ADAPTERS = "GET", ADAPTERS_PATH, Exposure.INTERNAL
    WEIGHTS = "GET", siblings.LISTING_PATH, Exposure.INTERNAL
    WEIGHTS_FILE = "GET", siblings.FILE_PATH, Exposure.INTERNAL
    ENGINE = "GET", ENGINE_PATH, Exposure.INTERNAL
    GENERATE_STREAM = "POST", GENERATE_PATH, Exposure.INTERNAL
    CHECK = "POST", CHECK_PATH, Exposure.INTERNAL

    def __init__(self, method: str, path: str, exposure: Exposure) -> None:
        self.method = method
        self.path = path
        self.exposure = exposure

    def __str__(self) -> str:
        return f"{self.method} {self.path}"


PUBLIC_ROUTES = tuple(route for route in Route if route.exposure is Exposure.PUBLIC)
"""The gateway's allow-list."""
CLIENT_ROUTES = tuple(route for route in Route if route.exposure is not Exposure.INTERNAL)
"""The routes that a pod lists and documents."""
OTHER_PATHS = dict.fromkeys(("/v2/rerank", "/rerank", "/v1/reranking"), Route.RERANK)
"""The paths under which other servers offer a route, and at which their clients therefore look for it."""
HEALTH_PATHS = (Route.LIVEZ.path, Route.READYZ.path, Route.HEALTH.path)
INFERENCE_ROUTES = (
    Route.CHAT_COMPLETIONS,
    Route.COMPLETIONS,
    Route.RESPONSES,
    Route.EMBEDDINGS,
    Route.RERANK,
    Route.TRANSCRIPTIONS,
    Route.TRANSLATIONS,
    Route.MESSAGES,
    Route.PROBE_CONTEXT_SLICES,
    Route.OLLAMA_CHAT,
    Route.OLLAMA_GENERATE,
    Route.OLLAMA_EMBED,
    Route.OLLAMA_EMBEDDINGS,
    Route.GENERATE_STREAM,
)
"""The HTTP routes that run the model. A rollout is judged by how their requests end."""
UPLOAD_PATHS = (Route.TRANSCRIPTIONS.path, Route.TRANSLATIONS.path)
"""The routes whose body is a form with a file, and not JSON."""

PREFIX_ROUTED_PATHS = (
    Route.CHAT_COMPLETIONS.path,
    Route.COMPLETIONS.path,
    Route.RESPONSES.path,
    Route.MESSAGES.path,
    Route.OLLAMA_CHAT.path,
    Route.OLLAMA_GENERATE.path,
    Route.GENERATE_STREAM.path,
)
"""The routes that generate text, for which the gateway prefers a replica that has the prompt in its prefix cache."""
