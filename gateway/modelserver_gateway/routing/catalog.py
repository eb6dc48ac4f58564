"""The models, their replicas, and the names under which callers find them."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from modelserver_core.protocol import internal
from modelserver_core.protocol.access import normalize_origins
from modelserver_core.protocol.description import Description
from modelserver_core.protocol.ollama import DEFAULT_TAG
from modelserver_gateway.routing.hub_names import hub_names, normalize_hub_name
from modelserver_gateway.routing.load_balancer import Replica
from modelserver_gateway.routing.traffic_split import Canary, TrafficSplit

WAKE_PORT_GRACE_SECONDS = 30
"""How long after a model has woken its Service may still send requests to the gateway."""


@dataclass(frozen=True)
class ModelFacts:
    """What the gateway needs to know of a ModelServer."""

    namespace: str
    name: str
    uid: str
    identity: str
    """See `internal.identity_of`."""
    peer_token: str
    created: int
    """In seconds since the epoch."""
    aliases: Sequence[str]
    origins: Sequence[str]
    is_protected: bool
    """Whether it needs a model key."""
    is_stopped: bool
    """Whether it has no replicas, and no request would bring one."""
    target_concurrency: int | None
    wake_port: int | None
    """The gateway's port to which the model's own Service leads while the model is scaled to zero."""
    is_asleep: bool
    """False only while the status shows an autoscaled model with replicas and a ready pod."""
    context_length: int | None
    wanted_replicas: int
    uses_canaries: bool
    """Whether a canary has traffic, or a later one may."""
    canary: Canary
    adapters: Sequence[str] = ()
    hub_names: Sequence[str] = ()
    served_name: str | None = None

    @classmethod
    def of(cls, resource: Mapping[str, Any]) -> "ModelFacts":
        """Read a ModelServer as plain JSON, so that fields of a newer release do no harm."""
        metadata = resource["metadata"]
        spec = resource["spec"]
        status = resource.get("status") or {}
        autoscaling_status = status.get("autoscaling", {})
        rollout = status.get("rollout", {})
        canary = Canary(rollout.get("revision", ""), rollout.get("weight", 0))
        return cls(
            namespace=metadata["namespace"],
            name=metadata["name"],
            uid=metadata["uid"],
            identity=internal.identity_of(resource),
            peer_token=internal.peer_token(internal.identity_of(resource)),
            created=int(datetime.fromisoformat(metadata["creationTimestamp"]).timestamp()),
            aliases=_aliases(spec),
            origins=normalize_origins(spec.get("corsOrigins", ())),
            is_protected="auth" in spec,
            is_stopped=spec.get("replicas") == 0 and "autoscaling" not in spec,
            target_concurrency=spec.get("autoscaling", {}).get("targetConcurrency"),
            wake_port=autoscaling_status.get("wakePort"),
            is_asleep=not status.get("readyReplicas") or not autoscaling_status.get("replicas"),
            context_length=status.get("sizing", {}).get("contextLength"),
            wanted_replicas=autoscaling_status.get("replicas", spec.get("replicas", 1)),
            uses_canaries="canary" in spec.get("rollout", {}) or canary.weight > 0,
            canary=canary,
            adapters=[adapter["name"] for adapter in spec.get("adapters", ())],
            hub_names=hub_names(spec),
            served_name=spec.get("servedName"),
        )

    @property
    def id(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def other_names(self) -> tuple[Sequence[str], ...]:
        return self.aliases, self.adapters, self.hub_names

    def adapter_named(self, name: str | None) -> str:
        """Return the adapter that a request's `model` means, with or without its namespace, or an empty string."""
        adapter = (name or "").removeprefix(f"{self.namespace}/")
        if adapter not in self.adapters:
            adapter = adapter.removesuffix(DEFAULT_TAG)
        is_the_model_itself = adapter == self.name or adapter in self.aliases
        return adapter if adapter in self.adapters and not is_the_model_itself else ""


def _aliases(spec: Mapping[str, Any]) -> list[str]:
    aliases = []
    if spec.get("servedName"):
        aliases.append(spec["servedName"])
    aliases += spec.get("aliases", ())
    for upstream in spec.get("remote", {}).get("upstreams", ()):
        aliases += upstream.get("models", ())
    return aliases


class Model:
    """One ModelServer with its ready replicas, and the counts for its metrics."""

    def __init__(self, facts: ModelFacts) -> None:
        self.facts = facts
        self.replicas: dict[str, Replica] = {}
        """The model's own ready pods, and its canary's."""
        self.has_unready_pods = False
        """Whether a pod is starting or restarting, so that another replica is to be expected."""
        self.split = TrafficSplit()
        self.is_trying_suspect = False
        """Whether a request that may be killing its replicas is running. Such requests take turns."""
        self.is_deleted = False
        # Only `modelserver run` knows the next three.
        self.description: Description | None = None
        self.problem: str | None = None
        """Why no replica is to be expected."""
        self.sleeps_at: float | None = None
        """When it goes to sleep if no request comes, in seconds since the epoch."""
        self.status_counts: Counter[int] = Counter()
        self.split_counts: Counter[str] = Counter()
        """How many new conversations have been dealt to the `stable` revision, and to the `canary`."""
        self.failovers = 0
        self.streams_cut = 0
        self._last_asleep_at = -math.inf
        self._changed = asyncio.Event()

    @property
    def own_replicas(self) -> list[Replica]:
        """The replicas behind the model's Service, which a canary's are not."""
        return [replica for replica in self.replicas.values() if not replica.is_canary]

    @property
    def has_serving_canary(self) -> bool:
        """Whether a canary should get traffic, and has a healthy replica for it."""
        return self.facts.canary.weight > 0 and any(
            replica.is_canary and not replica.is_ejected for replica in self.replicas.values()
        )

    @property
    def needs_wake_port(self) -> bool:
        """Whether its Service may lead to the wake port, which bypasses gateway keys and network policies."""
        has_just_woken = time.monotonic() < self._last_asleep_at + WAKE_PORT_GRACE_SECONDS
        return self.facts.is_asleep or not self.own_replicas or has_just_woken

    def update(self, facts: ModelFacts) -> None:
        if self.facts.is_asleep:
            self._last_asleep_at = time.monotonic()
        self.facts = facts
        self.notify_change()

    def set_replicas(self, urls: Mapping[str, str], canary_uids: Collection[str] = ()) -> None:
        """Replace the ready replicas. They are keyed by pod uid, since a new pod may get an old one's address."""
        self.replicas = {uid: self.replicas.get(uid) or Replica(url) for uid, url in urls.items()}
        for uid, replica in self.replicas.items():
            replica.is_canary = uid in canary_uids
        self.notify_change()

    def notify_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def wait_for_change(self, seconds: float) -> None:
        """Return when the model or its replicas have changed, or after `seconds`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()


class Catalog:
    """All known models. Only those in `namespaces` have a name at the gateway. The others can only be woken."""

    def __init__(self, namespaces: Sequence[str]) -> None:
        self.namespaces = namespaces
        self.models: dict[str, Model] = {}
        self.by_wake_port: dict[int, Model] = {}
        self.on_wake_port_change: Callable[[int], None] = lambda port: None
        self.removed_names: set[str] = set()
        """Under `modelserver run`, the names of models that an edit has taken away."""
        self._names: dict[str, Model] | None = None
        self._by_hub_name: dict[str, list[Model]] = {}

    def put(self, facts: ModelFacts) -> Model:
        """Add or update a model. A resource that was deleted and created again is a new model."""
        model = self.models.get(facts.id)
        if model is None or model.facts.uid != facts.uid:
            self.remove(facts.id)
            model = Model(facts)
            self.models[facts.id] = model
            self._names = None
        elif model.facts == facts:
            return model
        elif model.facts.other_names != facts.other_names:
            self._names = None
        self._release_wake_port(model)
        model.update(facts)
        if facts.wake_port:
            self.by_wake_port[facts.wake_port] = model
            self.on_wake_port_change(facts.wake_port)
        return model

    def set_namespaces(self, namespaces: Sequence[str]) -> None:
        self.namespaces = namespaces
        self._names = None

    def remove(self, model_id: str) -> None:
        model = self.models.pop(model_id, None)
        if model is None:
            return
        model.is_deleted = True
        model.set_replicas({})
        self._names = None
        self._release_wake_port(model)

    def _release_wake_port(self, model: Model) -> None:
        port = model.facts.wake_port
        if port and self.by_wake_port.get(port) is model:
            del self.by_wake_port[port]
            self.on_wake_port_change(port)

    @property
    def names(self) -> dict[str, Model]:
        """The offered models, by `namespace/name` and by `namespace/alias`. An adapter's name is an alias."""
        if self._names is None:
            self._names = self._index_names()
        return self._names

    def find(self, name: str) -> Model | None:
        """Look a name up in the offered namespace that it begins with, or else in the first namespace.

        The name alone decides the namespace, so no tenant's alias can catch the requests and keys meant for another's.
        """
        namespace, slash, rest = name.partition("/")
        if slash and namespace in self.namespaces:
            name = rest
        elif self.namespaces:
            namespace = self.namespaces[0]
        for spelling in (name, name.removesuffix(DEFAULT_TAG), name + DEFAULT_TAG):
            if model := self.names.get(f"{namespace}/{spelling}"):
                return model
        # Two models from one repository may differ in any way, so that name then finds neither.
        from_repository = self._by_hub_name.get(f"{namespace}/{normalize_hub_name(name)}", [])
        return from_repository[0] if len(from_repository) == 1 else None

    def short_name(self, name: str) -> str:
        """Return one of `names` without its namespace, if it is found that way too."""
        short = name.removeprefix(f"{self.namespaces[0]}/")
        return short if self.find(short) is self.names[name] else name

    def _index_names(self) -> dict[str, Model]:
        """Index the offered models. A resource's name wins over an alias, and of two aliases the older model's."""
        offered = [model for model in self.models.values() if model.facts.namespace in self.namespaces]
        names = {model.facts.id: model for model in offered}
        self._by_hub_name = {}
        for model in sorted(offered, key=lambda model: (model.facts.created, model.facts.name)):
            for hub_name in model.facts.hub_names:
                self._by_hub_name.setdefault(f"{model.facts.namespace}/{hub_name}", []).append(model)
            for alias in (*model.facts.aliases, *model.facts.adapters):
                names.setdefault(f"{model.facts.namespace}/{alias}", model)
        return names
