"""The autoscaler: polls each model's pods for their load, and enqueues the model when it should scale."""

import asyncio
import itertools
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import aiohttp

from modelserver_core import names
from modelserver_core.kube.cache import InformerCache
from modelserver_core.kube.client import KubeClient
from modelserver_core.protocol import internal
from modelserver_core.spec.workload import Autoscaling
from modelserver_operator.autoscaling.gateways import GatewayMonitor
from modelserver_operator.autoscaling.policy import LoadSample, ScalingPolicy
from modelserver_operator.autoscaling.wake_ports import WakePorts
from modelserver_operator.kube.pod_load import fetch_load
from modelserver_operator.kube.work_queue import Enqueue, Priority
from modelserver_operator.settings import Settings
from modelserver_operator.state.objects import Key, Object
from modelserver_operator.state.observed import Observed, ScalingState
from modelserver_operator.state.pods import is_ready

_POLL_SECONDS = 1
_POLLS_PER_GATEWAY_REFRESH = 2
# The status warns once a pod has not reported its load for this long.
_LOAD_UNKNOWN_SECONDS = 15


@dataclass
class _TrackedModel:
    """What the autoscaler keeps about one model."""

    rules: Autoscaling
    token: str
    policy: ScalingPolicy
    ready_pods: list[Object] = field(default_factory=list)
    loads: dict[str, internal.Load] = field(default_factory=dict)
    """The latest replies, by pod name."""
    all_reported_at: float = field(default_factory=time.monotonic)
    """When every ready pod last reported its load."""
    is_load_unknown: bool = False
    is_starting_revision: bool = False
    """Whether a rollout waits for pods or checks. If the model fell asleep now, that work would start over."""
    poll_task: asyncio.Task[None] | None = None


class Autoscaler:
    """Decides the replicas of every model with `spec.autoscaling`. The reconcile then applies that number."""

    def __init__(self, client: KubeClient, cache: InformerCache, settings: Settings, enqueue: Enqueue) -> None:
        self._settings = settings
        self._enqueue = enqueue
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self._models: dict[Key, _TrackedModel] = {}
        self._gateways = GatewayMonitor(client, self._session, settings.namespace, self._on_waiting_request)
        self._wake_ports = WakePorts(cache.all(names.KIND), settings.wake_ports)

    def track(self, observed: Observed, rules: Autoscaling) -> ScalingState:
        """Start or go on autoscaling a model with its present pods and rules, and return the current decision."""
        key = observed.key
        token = internal.peer_token(internal.identity_of(observed.resource))
        model = self._models.get(key)
        if model is None or model.token != token:  # Another token means that the ModelServer is a new one.
            model = _TrackedModel(rules, token, ScalingPolicy(_initial_replicas(observed), time.monotonic()))
            self._models[key] = model
        model.rules = rules
        model.ready_pods = [pod for pod in observed.pods if is_ready(pod)]
        rollout_state = observed.resource.get("status", {}).get("rollout", {}).get("state")
        model.is_starting_revision = rollout_state in ("Starting", "Checking", "Promoting")

        min_replicas = rules.min_replicas
        if not self._settings.has_gateway:  # Nothing could wake the model.
            min_replicas = max(min_replicas, 1)
        model.policy.replicas = min(max(model.policy.replicas, min_replicas), rules.max_replicas)
        return ScalingState(
            replicas=model.policy.replicas,
            requests_by_pod={name: load.requests for name, load in model.loads.items()},
            is_load_unknown=model.is_load_unknown,
            wake_port=self._wake_ports.allocate(key) if min_replicas == 0 else None,
            gateway_addresses=self._gateways.ready_addresses,
        )

    @property
    def reaches_gateway(self) -> bool:
        return self._gateways.is_connected

    def forget(self, key: Key) -> None:
        self._models.pop(key, None)
        self._wake_ports.release(key)

    async def run(self) -> None:
        """Poll every model until cancelled."""
        for tick in itertools.count():
            for key, model in self._models.items():
                if not model.ready_pods and not model.policy.replicas:
                    continue  # It sleeps, as most of a large fleet does, until a gateway reports a request.
                if not model.ready_pods:
                    self._decide(key, model, LoadSample(has_no_ready_pod=True))
                elif model.poll_task is None or model.poll_task.done():
                    model.poll_task = asyncio.create_task(self._poll(key, model))
            await asyncio.sleep(_POLL_SECONDS)
            if tick % _POLLS_PER_GATEWAY_REFRESH == 0:
                await self.refresh_gateways()

    async def refresh_gateways(self) -> None:
        """Look up the gateway's pods and, if they have changed, enqueue the models whose Services may lead to them."""
        if not self._settings.has_gateway:
            return
        addresses_before = self._gateways.ready_addresses
        await self._gateways.refresh()
        if self._gateways.ready_addresses != addresses_before:
            for key in self._wake_ports.by_model:
                self._enqueue(key, Priority.BACKGROUND)

    def _on_waiting_request(self, key: Key) -> None:
        model = self._models.get(key)
        if model and not model.ready_pods:
            self._decide(key, model, LoadSample(has_no_ready_pod=True))

    async def _poll(self, key: Key, model: _TrackedModel) -> None:
        pods = model.ready_pods
        previous_loads = model.loads
        started_at = time.monotonic()
        replies = await asyncio.gather(*(fetch_load(self._session, pod, model.token) for pod in pods))
        model.loads = {pod["metadata"]["name"]: load for pod, load in zip(pods, replies, strict=True) if load}

        have_all_reported = all(replies)
        if have_all_reported:
            model.all_reported_at = started_at
        is_load_unknown = started_at > model.all_reported_at + _LOAD_UNKNOWN_SECONDS
        if is_load_unknown != model.is_load_unknown:
            model.is_load_unknown = is_load_unknown
            self._enqueue(key, Priority.NORMAL)

        sample = LoadSample(
            requests=sum(load.requests for load in model.loads.values()),
            slots=min((load.slots for load in model.loads.values()), default=1),
            is_active=_has_started_requests(previous_loads, model.loads),
            is_incomplete=not have_all_reported,
        )
        self._decide(key, model, sample)

    def _decide(self, key: Key, model: _TrackedModel, sample: LoadSample) -> None:
        """Give the policy a sample, with the gateways' waiting requests added, and enqueue the model if it scales."""
        sample = replace(
            sample,
            is_active=sample.is_active or self._gateways.has_verified_request(key),
            has_waiting_request=self._gateways.has_waiting_request(key),
        )
        now = time.monotonic()
        if not model.ready_pods:  # With no pod to ask, no report is missing.
            model.all_reported_at = now
        may_sleep = self._gateways.is_connected and key in self._wake_ports.by_model and not model.is_starting_revision
        replicas_before = model.policy.replicas
        if model.policy.update(sample, model.rules, may_sleep, now) != replicas_before:
            self._enqueue(key, Priority.URGENT)


def _initial_replicas(observed: Observed) -> int:
    """Return the replicas to start from: the last decision, else the Deployment's, else one.

    So a new model starts awake, which proves that it works and fills its weights cache.
    """
    fallback = observed.deployment["spec"]["replicas"] if observed.deployment else 1
    replicas: int = observed.resource.get("status", {}).get("autoscaling", {}).get("replicas", fallback)
    return replicas


def _has_started_requests(previous: Mapping[str, internal.Load], current: Mapping[str, internal.Load]) -> bool:
    """Return whether any pod has started a request between two polls."""
    for name, load in current.items():
        started_before = previous[name].begun if name in previous else 0
        if load.begun != started_before:
            return True
    return False
