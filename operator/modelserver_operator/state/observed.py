"""The observed state of one ModelServer: the resource and its objects, as last read from the cluster."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from modelserver_core.protocol.adapters import AdapterReport
from modelserver_core.protocol.internal import Load
from modelserver_core.spec.status import FetchProgress, Problem
from modelserver_operator.state.checks import CheckReport
from modelserver_operator.state.claims import Claims
from modelserver_operator.state.namespace_limits import NamespaceLimits
from modelserver_operator.state.objects import (
    REVISION_ANNOTATION,
    Key,
    Object,
    annotation,
    is_deleting,
    is_owned,
    key_of,
    parse_time,
    phase_of,
)
from modelserver_operator.state.pods import (
    download_progress,
    has_finished,
    is_ready,
    is_retrying_image_pull,
    is_waiting_for_sandbox,
)

# Each stuck object costs a list of Events at every reconcile.
_MAX_STUCK_PODS = 3


@dataclass(frozen=True)
class ScalingState:
    """What the autoscaler knows and has decided about one model."""

    replicas: int
    requests_by_pod: Mapping[str, int]
    is_load_unknown: bool
    """Whether a ready pod has not reported its load for a while."""
    wake_port: int | None
    gateway_addresses: Sequence[str]


@dataclass(frozen=True)
class Observed:
    """Everything that a plan and a status are computed from."""

    resource: Object
    deployment: Object | None = None
    service: Object | None = None
    canary_deployment: Object | None = None
    canary_service: Object | None = None
    replica_sets: Sequence[Object] = ()
    labelled_pods: Sequence[Object] = ()
    """The pods with the label of the model, its canary or its resolve Job, whoever owns them."""
    jobs: Sequence[Object] = ()
    revisions: Sequence[Object] = ()
    """The ControllerRevisions, which store pod revisions and resolutions."""
    claims: Claims = field(default_factory=dict)
    """The claims that the spec uses."""
    warning_events: Sequence[Object] = ()
    """The warning Events about `stuck_objects`."""
    fetch_logs: Mapping[str, bytes] = field(default_factory=dict)
    """The last log lines of the pods that are downloading, by pod name."""
    disruption_budget: Object | None = None
    wake_slice: Object | None = None
    network_policy: Object | None = None
    worker_objects: Sequence[Object] = ()
    """The Services, Deployments, ReplicaSets and pods with the label of this model's workers."""
    loads: Mapping[str, Load] = field(default_factory=dict)
    """What heads, a remote model's unready pods, and pods in a rollout report about themselves, by pod name."""
    adapter_list: Object | None = None
    """The ConfigMap that lists the adapters for the pods."""
    adapter_reports: Mapping[str, AdapterReport] = field(default_factory=dict)
    """What the ready pods report about their adapters, by pod name."""
    namespace_limits: NamespaceLimits = field(default_factory=NamespaceLimits)
    nodes: Sequence[Object] = ()
    """The nodes of the model's pods, read only while one of its pods is unschedulable, and if the operator may."""
    inference_pool: Object | None = None
    serves_inference_pools: bool = True
    """False if the model needs that kind, and the cluster lacks its CRD."""
    check_report: CheckReport | None = None
    scaling: ScalingState | None = None
    may_upgrade: bool = True
    """Whether an upgrade slot is free, in case the operator wants new pods for this model."""
    may_resolve: bool = True
    """Whether a slot is free for the resolve Job of a model that has no replicas."""
    deployment_problem: Problem | None = None
    """Why the API server has just rejected the Deployment."""
    now: float = 0

    @property
    def key(self) -> Key:
        return key_of(self.resource)

    @cached_property
    def owned_pods(self) -> list[Object]:
        """All pods of the model's own Deployment and of its canary's."""
        return [*self._pods_of_deployment(self.deployment), *self.owned_canary_pods]

    @cached_property
    def owned_canary_pods(self) -> list[Object]:
        return self._pods_of_deployment(self.canary_deployment)

    @property
    def pods(self) -> list[Object]:
        """The model's active pods: those that are neither terminating nor finished."""
        return [pod for pod in self.owned_pods if not is_deleting(pod) and not has_finished(pod)]

    @property
    def service_pods(self) -> list[Object]:
        """The active pods that the model's Service selects, which are all but the canary's."""
        return [pod for pod in self.pods if not self.is_canary(pod)]

    @property
    def pods_holding_resources(self) -> list[Object]:
        """The active pods and those that are draining. One that is past its deadline is on a lost node."""
        pods = []
        for pod in self.owned_pods:
            deletion_deadline = parse_time(pod["metadata"].get("deletionTimestamp"))
            if not has_finished(pod) and not 0 < deletion_deadline < self.now:
                pods.append(pod)
        return pods

    @property
    def has_ready_pod(self) -> bool:
        """Whether the model's Service has a pod to send requests to."""
        return any(map(is_ready, self.service_pods))

    @property
    def evicted_pods(self) -> list[Object]:
        return [pod for pod in self.owned_pods if pod.get("status", {}).get("reason") == "Evicted"]

    @property
    def stuck_objects(self) -> list[Object]:
        """Jobs with no pod, claims with no volume, and scheduled pods with no sandbox or image. Only Events say why."""
        jobs = self.owned(self.jobs)
        pods = self.pods
        for job in jobs:
            pods += self.pods_of_job(job)
        pods += self.workers_of(*self.pods)

        stuck = [job for job in jobs if not self.pods_of_job(job)]
        if pods:  # A claim may be pending only because it waits for its first pod.
            stuck += [claim for claim in self.claims.values() if claim and phase_of(claim) == "Pending"]
        stuck_pods = [*filter(is_waiting_for_sandbox, pods), *filter(is_retrying_image_pull, pods)]
        return stuck + stuck_pods[:_MAX_STUCK_PODS]

    def owned(self, items: Sequence[Object]) -> list[Object]:
        """Return those of `items` that the ModelServer owns and that are not being deleted."""
        return [item for item in items if is_owned(item, self.resource) and not is_deleting(item)]

    def is_canary(self, pod: Object) -> bool:
        return any(pod is canary_pod for canary_pod in self.owned_canary_pods)

    def stored_revision(self, name: str) -> Object | None:
        """Return the ModelServer's ControllerRevision of this name."""
        return next((item for item in self.owned(self.revisions) if item["metadata"]["name"] == name), None)

    def pods_of_revision(self, revision_id: str) -> list[Object]:
        return [pod for pod in self.pods if annotation(pod, REVISION_ANNOTATION) == revision_id]

    def pods_of_other_revisions(self, revision_id: str) -> list[Object]:
        """Return the pods behind the model's Service that are not of this revision."""
        return [pod for pod in self.service_pods if annotation(pod, REVISION_ANNOTATION) != revision_id]

    def replica_sets_of_revision(self, revision_id: str) -> list[Object]:
        replica_sets = [*self._replica_sets_of(self.deployment), *self._replica_sets_of(self.canary_deployment)]
        return [
            item for item in replica_sets if annotation(item["spec"]["template"], REVISION_ANNOTATION) == revision_id
        ]

    def pods_of_job(self, job: Object) -> list[Object]:
        return [pod for pod in self.labelled_pods if is_owned(pod, job)]

    def download_progress_of(self, pod: Object) -> FetchProgress | None:
        return download_progress(self.fetch_logs.get(pod["metadata"]["name"], b""))

    def worker_deployments_of(self, head: Object) -> list[Object]:
        return self._worker_objects_owned_by(head, "Deployment")

    def workers_of(self, *heads: Object) -> list[Object]:
        """Return the worker pods of these heads, except those that are terminating."""
        workers = []
        for head in heads:
            for deployment in self.worker_deployments_of(head):
                for replica_set in self._worker_objects_owned_by(deployment, "ReplicaSet"):
                    workers += self._worker_objects_owned_by(replica_set, "Pod")
        return [pod for pod in workers if not is_deleting(pod)]

    def _pods_of_deployment(self, deployment: Object | None) -> list[Object]:
        """Find a Deployment's pods by ownership, since anyone can put our label on a pod."""
        replica_sets = self._replica_sets_of(deployment)
        return [pod for pod in self.labelled_pods if any(is_owned(pod, item) for item in replica_sets)]

    def _replica_sets_of(self, deployment: Object | None) -> list[Object]:
        if deployment is None or not is_owned(deployment, self.resource):
            return []
        return [item for item in self.replica_sets if is_owned(item, deployment)]

    def _worker_objects_owned_by(self, owner: Object, kind: str) -> list[Object]:
        return [item for item in self.worker_objects if item["kind"] == kind and is_owned(item, owner)]
