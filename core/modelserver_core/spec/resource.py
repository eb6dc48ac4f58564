"""The ModelServer resource. Field docstrings become the text of `kubectl explain` and docs/resource.md."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from modelserver_core.spec.adapters import MAX_ADAPTERS, Adapter
from modelserver_core.spec.backends import Remote, Sharding, Sidecar
from modelserver_core.spec.images import Images
from modelserver_core.spec.quantity import Quantity
from modelserver_core.spec.reference import (
    REFERENCE_FORMS,
    REFERENCE_PATTERN,
    ClaimReference,
    HubReference,
    PathReference,
    ProviderReference,
    Reference,
    UrlReference,
    parse_reference,
)
from modelserver_core.spec.responses import Responses
from modelserver_core.spec.schema import Rule, Schema
from modelserver_core.spec.workload import (
    Autoscaling,
    CommonMetadata,
    InferencePool,
    ObjectName,
    Pod,
    Resources,
    Rollout,
    SecretRef,
    Service,
    Storage,
)

# The backends that run the model in our own engine.
Runtime = Literal["llama-cpp", "transformers"]
Backend = Literal[Runtime, "sidecar", "remote"]
Task = Literal["generate", "embed", "rerank", "transcribe"]
Pooling = Literal["mean", "cls", "last"]
TokenCount = Annotated[int, Field(ge=1, le=2**24)]


class Download(Schema):
    """Credentials and integrity checks for downloading the weights."""

    secret_ref: SecretRef | None = None
    """A Secret with download credentials. Its keys become environment variables, such as `HF_TOKEN` or
    `AWS_ACCESS_KEY_ID`."""
    sha256: str | None = Field(default=None, pattern=r"^[0-9a-fA-F]{64}$")
    """The expected SHA-256 digest of the model. Only for a model that is a single GGUF file."""


class Defaults(Schema):
    """Default values for parameters that a request does not set."""

    system: str | None = Field(default=None, max_length=32768)
    """The system prompt for conversations that have none."""
    temperature: float | None = Field(default=None, ge=0, le=2)
    """The sampling temperature. 0 means greedy decoding. Default: the model's own, or 1."""
    top_p: float | None = Field(default=None, ge=0, le=1)
    """Nucleus sampling: sample only from the likeliest tokens whose probabilities add up to this. Default: the
    model's own, or 1."""
    top_k: int | None = Field(default=None, ge=0, le=2**24)
    """Sample only from this many of the likeliest tokens. 0 means all tokens. Default: the model's own, or 0."""
    min_p: float | None = Field(default=None, ge=0, le=1)
    """Drop tokens whose probability is below this fraction of the likeliest token's. Default: the model's own, or
    0."""
    model_sampling: bool = True
    """Whether the sampling parameters that the model's authors recommend, in generation_config.json or the GGUF header,
    apply where neither the request nor these defaults give a value. Default: true."""
    max_tokens: TokenCount | None = None
    """The maximum number of tokens to generate. Default: as many as fit in the context after the prompt."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables to pass to the chat template, such as `enable_thinking`."""


class Parking(Schema):
    """Where idle conversations go when the KV cache is full, so that their next turn need not be computed again."""

    rules = (
        Rule(
            "parking in memory needs a size",
            "!has(self.medium) || self.medium != 'memory' || has(self.size)",
            lambda parking: parking.medium != "memory" or parking.size is not None,
        ),
    )

    medium: Literal["disk", "memory"] = "disk"
    """The pod's ephemeral storage, or its memory. The size is added to the computed request for either. Default:
    disk."""
    size: Quantity | None = None
    """The most that parked conversations may take. 0 turns parking off. Default: four times the KV cache, up to
    4Gi."""


class Engine(Schema):
    """Overrides for settings that the inference engine otherwise chooses by itself."""

    threads: int | None = Field(default=None, ge=1, le=512)
    """The number of compute threads. Using more threads than the CPU limit is several times slower. Default: the CPU
    limit, else the CPU request, else the number of physical cores."""
    batch_tokens: int | None = Field(default=None, ge=16, le=16384)
    """The maximum number of tokens in one engine step, prefill and decode together. Default: 512, or 2048 on a GPU."""
    gpu_layers: int | None = Field(default=None, ge=0, le=4096)
    """The number of layers to offload to the GPU. Only for llama-cpp. Default: all layers, if there is a GPU."""
    cpu_expert_layers: int | None = Field(default=None, ge=0, le=4096)
    """The number of layers, from the first, whose experts stay on the CPU, so that a large mixture-of-experts model
    fits its GPU. Only for llama-cpp. Default: none."""
    flash_attention: bool | None = None
    """Whether to use flash attention. Only for llama-cpp. Default: on, if the model and the device support it."""
    kv_cache_type: Literal["f32", "f16", "bf16", "q8_0", "q4_0"] | None = None
    """The data type of the KV cache. Only for llama-cpp. Default: f16."""
    windowed_cache: bool = True
    """Whether sliding-window layers keep only each sequence's last window, where that saves memory. If false, they keep
    every token. Only for llama-cpp. Default: true."""
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    """The data type of the weights. Only for transformers. Default: auto, which picks a type that is fast on the
    device."""
    speculation: bool = True
    """Whether to use speculative decoding. Draft tokens come from text that repeats, and are tried only while that
    saves time. Default: true."""
    kernels: bool = True
    """Whether to use ModelServer's own CPU kernels where they apply. If false, llama.cpp uses its own kernels and NumPy
    does the sampling. Default: true."""
    lora: bool = True
    """Whether the pods can load `adapters`. If false, they run without the small container that fetches those. Default:
    true."""
    parking: Parking = Parking()
    """Where idle conversations go when the KV cache is full, so that their next turn need not be computed again."""


class Embedding(Schema):
    """Settings for embedding and reranking models."""

    pooling: Pooling | None = None
    """How the token vectors are pooled into one embedding. Default: the model's own setting."""
    normalize: bool | None = None
    """Whether to scale embeddings to unit length. Default: the model's own setting, or true if it has none."""
    truncate: bool = False
    """Whether to truncate input that is longer than the context, instead of rejecting it. Default: false."""
    accept_token_ids: bool = False
    """Whether to accept token ids as input. The ids must come from this model's tokenizer. Default: false."""


class Limits(Schema):
    """Limits on what clients can ask of one replica."""

    max_queue: int = Field(default=256, ge=0, le=2**20)
    """The maximum number of generations that may wait in one replica's queue. A request for `n` choices counts as `n`.
    When the queue is full, requests get HTTP 429. Default: 256."""
    queue_seconds: float | None = Field(default=None, gt=0, le=86400)
    """How long a request may wait in the queue before it gets HTTP 429. Default: no limit, or 30 for the remote and
    sidecar backends."""
    stream_idle_seconds: float = Field(default=60, gt=0, le=86400)
    """How long a client may stop reading a response before it is disconnected. Default: 60."""
    max_tokens: TokenCount | None = None
    """The maximum number of tokens generated for one request, whatever the request asks for. Default: no limit."""


class Auth(Schema):
    """API-key authentication for the model."""

    secret_ref: SecretRef
    """A Secret with one API key in each entry. While the Secret is empty or missing, every request is rejected."""


def _has_valid_model(spec: "Spec") -> bool:
    if spec.remote:
        return True
    if not re.fullmatch(REFERENCE_PATTERN, spec.model, re.ASCII):
        return False
    # This raises ValueError for the few malformed URLs that the pattern lets through.
    parse_reference(spec.model)
    return True


def _backend_matches_its_field(name: str) -> Rule:
    """Return the rule that `spec.NAME` is set if, and only if, the backend is NAME."""
    return Rule(
        f"backend: {name} and spec.{name} go together",
        f"has(self.{name}) == (has(self.backend) && self.backend == '{name}')",
        lambda spec: (getattr(spec, name) is not None) == (spec.backend == name),
    )


class Spec(Schema):
    """The model to serve, and how to serve it."""

    rules = (
        Rule(
            f"model {REFERENCE_FORMS}",
            f"has(self.remote) || self.model.matches(r'{REFERENCE_PATTERN}')",
            _has_valid_model,
        ),
        _backend_matches_its_field("remote"),
        _backend_matches_its_field("sidecar"),
        Rule(
            "sharding needs the llama-cpp backend",
            "!has(self.sharding) || !has(self.backend) || self.backend in ['auto', 'llama-cpp']",
            lambda spec: spec.sharding is None or spec.backend in ("auto", "llama-cpp"),
        ),
        Rule(
            "the remote backend has no weights: remove quantization and storage",
            "!has(self.remote) || !has(self.quantization) && !has(self.storage)",
            lambda spec: not (spec.remote and (spec.quantization or spec.storage)),
        ),
        Rule(
            "chatTemplate is the other server's business on the remote and sidecar backends",
            "!has(self.chatTemplate) || !has(self.remote) && !has(self.sidecar)",
            lambda spec: not (spec.chat_template and (spec.remote or spec.sidecar)),
        ),
        Rule(
            "quantization needs the llama-cpp backend: remove it, or remove backend",
            "!has(self.quantization) || !has(self.backend) || self.backend != 'transformers'",
            lambda spec: spec.quantization is None or spec.backend != "transformers",
        ),
        Rule(
            "chatTemplate must be chatml, plain or Jinja text",
            "!has(self.chatTemplate) || self.chatTemplate in ['chatml', 'plain'] || self.chatTemplate.contains('{{')",
            lambda spec: spec.chat_template in (None, "chatml", "plain") or "{{" in spec.chat_template,
        ),
        Rule(
            "adapters need the llama-cpp or transformers backend, the task generate, and engine.lora",
            "!has(self.adapters) || size(self.adapters) == 0 || !has(self.remote) && !has(self.sidecar) "
            "&& (!has(self.task) || self.task in ['auto', 'generate']) "
            "&& (!has(self.engine) || !has(self.engine.lora) || self.engine.lora)",
            lambda spec: not spec.adapters or spec.allows_adapters,
        ),
        Rule(
            "two adapters have the same name",
            "!has(self.adapters) || self.adapters.all(a, self.adapters.exists_one(b, b.name == a.name))",
            lambda spec: len({adapter.name for adapter in spec.adapters}) == len(spec.adapters),
        ),
        Rule(
            "task: transcribe needs the transformers backend",
            "!has(self.task) || self.task != 'transcribe' || !has(self.backend) "
            "|| self.backend in ['auto', 'transformers']",
            lambda spec: spec.task != "transcribe" or spec.backend in ("auto", "transformers"),
        ),
    )

    model: str = Field(min_length=1, max_length=4096)
    """Where the weights are. One of: `hf://org/repo[@revision][/file.gguf]`, `[hf.co/]org/repo[:Q4_K_M]`, a
    huggingface.co URL, the http(s) URL of a GGUF file, `s3://bucket/path`, `gs://bucket/path`,
    `az://container/path`, `pvc://claim/path`, `oci://image`, or a local path. For the remote backend, this is the
    provider's name for the model."""
    download: Download = Download()
    """Credentials and integrity checks for downloading the weights."""
    backend: Literal["auto", Backend] = "auto"
    """What runs the model. Default: auto, which picks llama-cpp if the model is GGUF, if `quantization` or `sharding`
    is set, or if only llama.cpp knows the architecture, and transformers otherwise."""
    quantization: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,31}$")
    """The GGUF quantization to serve, such as `q8_0`, `Q4_K_M` or `UD-Q4_K_XL`. If the repository has no such file,
    its safetensors are converted. Default, among several GGUF files: Q4_K_M, else Q8_0."""
    task: Literal["auto", Task] = "auto"
    """Whether the model generates text, computes embeddings, reranks documents or transcribes speech. Default: auto,
    which detects the task from the model."""
    adapters: list[Adapter] = Field(default_factory=list, max_length=MAX_ADAPTERS)
    """LoRA adapters, which requests select by name. Running pods follow changes to this list."""
    images: Images = Images()
    """Settings for images in requests."""
    served_name: str | None = Field(default=None, min_length=1, max_length=253)
    """The model name in responses, whichever name the request used. Default: the name of this resource."""
    aliases: list[Annotated[str, Field(min_length=1, max_length=253)]] = Field(default_factory=list, max_length=64)
    """Additional model names that the gateway routes to this model."""
    context_length: int | None = Field(default=None, ge=16, le=2**24)
    """The maximum number of tokens in one request, prompt and output together. Default: the model's own context length,
    capped at 32,768 and at what fits in memory."""
    max_concurrency: int | None = Field(default=None, ge=1, le=128)
    """The maximum number of requests that one replica runs at once. Default: 16 on a CPU and 64 on a GPU, or fewer if
    memory is short; 64 for the remote and sidecar backends."""
    chat_template: str | None = Field(default=None, min_length=1, max_length=65536)
    """The chat template: Jinja source, or the built-in `chatml` or `plain`. Default: the model's own template, or
    `plain` if it has none."""
    defaults: Defaults = Defaults()
    """Default values for parameters that a request does not set."""
    engine: Engine = Engine()
    """Overrides for settings that the inference engine otherwise chooses by itself."""
    embedding: Embedding = Embedding()
    """Settings for embedding and reranking models."""
    limits: Limits = Limits()
    """Limits on what clients can ask of one replica."""
    responses: Responses = Responses()
    """Where the Responses API keeps responses, for `previous_response_id` and item references."""
    replicas: int = Field(default=1, ge=0, le=2**31 - 1)
    """The number of replicas. The scale subresource exposes this field, so `kubectl scale` and external autoscalers
    work. Default: 1."""
    autoscaling: Autoscaling | None = None
    """Scales the number of replicas with the load. If this is set, `replicas` is ignored."""
    rollout: Rollout = Rollout()
    """How pods are replaced when the spec changes."""
    sharding: Sharding | None = None
    """Splits each replica's layers across several worker pods."""
    sidecar: Sidecar | None = None
    """The inference engine to run as a sidecar container. Only for the sidecar backend."""
    remote: Remote | None = None
    """The hosted providers that run the model. Only for the remote backend."""
    resources: Resources = Resources()
    """Each replica's resource requests and limits, as on a container. Values that you leave out are computed from the
    model."""
    storage: Storage | None = None
    """The volume that caches downloaded weights. Default: the node's cache if the Helm chart enables it, else the pod's
    ephemeral storage."""
    auth: Auth | None = None
    """Requires an API key on requests. Default: no key is required."""
    cors_origins: list[str] = Field(default_factory=list, max_length=256)
    """The browser origins that may call the API (CORS), such as `https://app.example.com`, or `*` for all."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The log level of the model's pods. Default: info."""
    service: Service = Service()
    """Settings for the model's Service."""
    inference_pool: InferencePool | None = None
    """Also publishes the model's pods as an InferencePool of the Gateway API Inference Extension. `{}` is enough."""
    common_metadata: CommonMetadata = CommonMetadata()
    """Labels and annotations for every object that the operator creates. Pods take theirs from `pod`, so a change here
    replaces none."""
    pod: Pod = Pod()
    """Settings for the model's pods."""

    @property
    def reference(self) -> Reference:
        """`model`, parsed."""
        return ProviderReference() if self.remote else parse_reference(self.model)

    @property
    def has_local_files(self) -> bool:
        """Whether `model` names a path or a claim, whose files need no download."""
        return isinstance(self.reference, PathReference | ClaimReference)

    @property
    def server_secrets(self) -> list[str]:
        """The names of the Secrets that the server reads, apart from that of `auth`."""
        references = [upstream.secret_ref for upstream in self.remote.upstreams] if self.remote else []
        if self.responses.redis:
            references.append(self.responses.redis.secret_ref)
        return [reference.name for reference in references if reference]

    @property
    def allows_adapters(self) -> bool:
        """Whether `adapters` may be set, as far as the spec alone tells."""
        has_own_engine = self.remote is None and self.sidecar is None
        return has_own_engine and self.task in ("auto", "generate") and self.engine.lora

    def without_images(self) -> Self:
        """Return this spec, with `images.enabled` false."""
        return self.model_copy(update={"images": self.images.model_copy(update={"enabled": False})})

    @property
    def for_weights(self) -> "Spec":
        """This spec, with `backend` and `images` set to the values that decide which weight files to fetch."""
        if self.sharding:
            return self.model_copy(update={"backend": "llama-cpp"})
        if self.sidecar:
            return self.model_copy(update={"backend": "auto"}).without_images()
        return self

    @property
    def wanted_quantization(self) -> str | None:
        """The quantization in upper case, from `quantization` or else from a tag as in `org/repo:Q4_K_M`."""
        reference = self.reference
        tag = reference.quantization if isinstance(reference, HubReference) else None
        chosen = self.quantization or tag
        return chosen.upper() if chosen else None

    @property
    def known_backend(self) -> Backend | None:
        """The backend, if the spec alone decides it. None if it depends on the model's files."""
        if self.backend != "auto":
            return self.backend
        is_gguf = isinstance(self.reference, UrlReference) or self.reference.path.lower().endswith(".gguf")
        if is_gguf or self.sharding or self.wanted_quantization:
            return "llama-cpp"
        return None


class Metadata(Schema):
    """The standard metadata of a Kubernetes object."""

    name: ObjectName
    namespace: str | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)
    # The API server adds these. They are accepted so that the output of `kubectl get -o yaml` is a valid manifest.
    uid: str | None = None
    generation: int | None = None
    generate_name: str | None = None
    resource_version: str | None = None
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    deletion_grace_period_seconds: int | None = None
    finalizers: list[str] | None = None
    managed_fields: list[Any] | None = None
    owner_references: list[Any] | None = None


class ModelServer(Schema):
    """A whole ModelServer resource, as a manifest gives it."""

    api_version: Literal["modelserver.dev/v1alpha1"]
    kind: Literal["ModelServer"]
    metadata: Metadata
    spec: Spec
    status: dict[str, Any] | None = None

    @property
    def served_name(self) -> str:
        """The model name that responses carry."""
        return self.spec.served_name or self.metadata.name
