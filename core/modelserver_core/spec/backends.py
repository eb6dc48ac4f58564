"""The parts of the spec that run the model outside the server container: sharding, sidecar and remote."""

from typing import Annotated

from pydantic import Field

from modelserver_core.names import PORT
from modelserver_core.spec.schema import Rule, Schema
from modelserver_core.spec.workload import Native, Resources, SecretRef

ModelName = Annotated[str, Field(min_length=1, max_length=253)]


class Sharding(Schema):
    """Settings for splitting each replica's layers across worker pods."""

    workers: int = Field(ge=1, le=16)
    """The number of worker pods for each replica. The model's layers are divided evenly among them."""
    resources: Resources = Resources()
    """Each worker's resource requests and limits. Values that you leave out are computed from its share of the
    layers."""


class Sidecar(Schema):
    """An inference engine that runs as a sidecar container in the model's pod."""

    rules = (
        Rule(
            f"port {PORT} is the server's own: give the engine another",
            f"!has(self.port) || self.port != {PORT}",
            lambda sidecar: sidecar.port != PORT,
        ),
    )

    image: str = Field(min_length=1)
    """The container image of an inference engine that serves the OpenAI API."""
    command: list[str] = Field(default_factory=list)
    """The engine's command, as on a container."""
    args: list[str] = Field(default_factory=list)
    """The engine's arguments, as on a container. `$(MODEL_PATH)` expands to the path of the weights. The engine must
    listen on `$(HOST)` and `$(PORT)`."""
    port: int = Field(default=8080, ge=1024, le=65535)
    """The loopback port on which the engine listens. Default: 8080."""
    env: list[Native] = Field(default_factory=list)
    """The engine's environment variables, as on a container."""
    resources: Resources = Resources()
    """The engine's resource requests and limits. Default: requests computed from the model, and no limits."""
    timeout_seconds: int = Field(default=300, ge=1, le=86400)
    """How long requests may wait with no output to any of them before the engine is restarted. Default: 300."""


class KeyRef(SecretRef):
    """A reference to one entry of a Secret."""

    key: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_-][A-Za-z0-9_.-]*$", max_length=253)
    """The entry of the Secret to use. Default: the Secret's only entry."""


class Upstream(Schema):
    """A hosted provider that serves the OpenAI API."""

    url: str = Field(max_length=2048, pattern=r"^https?://[^/@?#\s]+(/[^?#\s]*)?$")
    """The provider's base URL, as an OpenAI client takes it, such as `https://api.openai.com/v1`."""
    model: ModelName | None = None
    """This provider's name for the model. Default: `spec.model`."""
    models: list[ModelName] = Field(default_factory=list, max_length=256)
    """Additional models of this provider. A request selects one by its name."""
    secret_ref: KeyRef | None = None
    """A Secret with the provider's API key."""


class Remote(Schema):
    """The hosted providers that run the model, and how requests fail over between them."""

    upstreams: list[Upstream] = Field(min_length=1, max_length=16)
    """The providers, in failover order."""
    retries: int = Field(default=2, ge=0, le=16)
    """How many times to retry a request that fails before the first byte of its response. Default: 2."""
    health_seconds: int = Field(default=30, ge=1, le=3600)
    """The interval between health checks of each upstream. Default: 30."""
    timeout_seconds: int = Field(default=120, ge=1, le=86400)
    """How long an upstream may send nothing before the request fails. Default: 120."""
