"""The parts of the spec that shape Kubernetes objects rather than the model."""

from typing import Annotated, Any, Literal

from pydantic import Field

from modelserver_core.names import GROUP
from modelserver_core.spec.canary import Canary, Check
from modelserver_core.spec.quantity import Quantity, parse_quantity
from modelserver_core.spec.schema import Rule, Schema

# A native Kubernetes object. It has no schema here: those of a pod would make the CRD too large for `kubectl apply`.
Native = dict[str, Any]
ObjectName = Annotated[
    str, Field(max_length=253, pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$")
]


# Whole, time-sliced (`gpu.shared`) and MIG GPUs. NVIDIA's network devices are under the same domain.
_NVIDIA_GPU_PREFIXES = ("nvidia.com/gpu", "nvidia.com/mig-")
_OTHER_ACCELERATOR_PREFIXES = (
    "amd.com/gpu",
    *(f"amd.com/{partition}_" for partition in ("spx", "dpx", "qpx", "cpx")),
    "aws.amazon.com/neuron",
    "google.com/tpu",
    "gpu.intel.com/",
    "habana.ai/",
    "huawei.com/Ascend",
)


class SecretRef(Schema):
    """A reference to a Secret in the same namespace."""

    name: ObjectName
    """The name of a Secret in the same namespace."""


class DeviceClaim(Schema):
    """A container's use of one of the pod's resource claims."""

    name: str = Field(min_length=1, max_length=63)
    """The name of an entry in `pod.resourceClaims`."""
    request: str | None = Field(default=None, max_length=63)
    """The one request of the claim to use. Default: all of them."""


class Resources(Schema):
    """A container's resource requests and limits."""

    requests: dict[str, Quantity] = Field(default_factory=dict)
    """The resources that the container is guaranteed. If there is no CPU limit, the CPU request sets the number of
    threads."""
    limits: dict[str, Quantity] = Field(default_factory=dict)
    """The most that the container may use. A limit of `nvidia.com/gpu`, `nvidia.com/gpu.shared` or `nvidia.com/mig-*`
    runs the model on the GPU."""
    claims: list[DeviceClaim] = Field(default_factory=list, max_length=16)
    """The NVIDIA GPUs to use through Dynamic Resource Allocation. A claim runs the model on the GPU."""

    @property
    def wants_gpu(self) -> bool:
        return bool(self.claims or self._devices(_NVIDIA_GPU_PREFIXES))

    @property
    def other_accelerators(self) -> list[str]:
        """The names of the wanted accelerators that are not NVIDIA's."""
        return self._devices(_OTHER_ACCELERATOR_PREFIXES)

    def _devices(self, prefixes: tuple[str, ...]) -> list[str]:
        return [name for name, count in self.limits.items() if name.startswith(prefixes) and parse_quantity(count) > 0]


def _has_only_claim_name_or_size(storage: "Storage") -> bool:
    if storage.claim_name:
        return storage.model_fields_set == {"claim_name"}
    return storage.size is not None


class Storage(Schema):
    """The PersistentVolumeClaim that caches the weights: an existing one, or one that the operator creates."""

    rules = (
        Rule(
            "storage takes either claimName, or size with storageClassName and accessMode",
            "has(self.claimName) ? !has(self.size) && !has(self.storageClassName) && !has(self.accessMode)"
            " : has(self.size)",
            _has_only_claim_name_or_size,
        ),
    )

    claim_name: ObjectName | None = None
    """The name of an existing PersistentVolumeClaim to use. The operator never deletes it."""
    size: Quantity | None = None
    """The size of a PersistentVolumeClaim for the operator to create. The claim is deleted with the ModelServer."""
    storage_class_name: str | None = Field(default=None, max_length=253)
    """The storage class of the created claim. Default: the class set in the Helm chart, else the cluster's default."""
    access_mode: Literal["ReadWriteOnce", "ReadWriteMany", "ReadWriteOncePod"] | None = None
    """The access mode of the created claim. Default: ReadWriteOnce, which keeps all replicas on one node."""


class Autoscaling(Schema):
    """Settings for scaling the number of replicas with the load."""

    rules = (
        Rule(
            "minReplicas must not be above maxReplicas",
            "!has(self.minReplicas) || !has(self.maxReplicas) || self.minReplicas <= self.maxReplicas",
            lambda scaling: scaling.min_replicas <= scaling.max_replicas,
        ),
    )

    min_replicas: int = Field(default=1, ge=0, le=10000)
    """The minimum number of replicas. With 0, an idle model scales to zero (it sleeps), and the next request wakes it.
    Default: 1."""
    max_replicas: int = Field(ge=1, le=10000)
    """The maximum number of replicas."""
    target_concurrency: int | None = Field(default=None, ge=1, le=2**20)
    """The number of requests per replica, running and queued, that the autoscaler aims for. Default: as many as one
    replica runs at once."""
    idle_seconds: int = Field(default=300, ge=1, le=604800)
    """How long the load must stay low before the model scales down. Default: 300."""


class Rollout(Schema):
    """How pods are replaced when the spec changes."""

    strategy: Literal["Auto", "Surge", "Recreate"] = "Auto"
    """Surge starts a new pod before it stops an old one. Recreate stops old pods first. Auto surges, but stops old pods
    first, one at a time, if the cluster has no room for an extra pod. Default: Auto."""
    surge_wait_seconds: int = Field(default=180, ge=0, le=86400)
    """How long the Auto strategy waits for room for an extra pod, such as a node that is being added. Default: 180."""
    drain_seconds: int = Field(default=110, ge=0, le=86400)
    """How long a terminating pod may take to finish its requests in flight. Default: 110."""
    deadline_seconds: int = Field(default=3600, ge=1, le=604800)
    """How long a new pod may take to become ready, download included, before the rollout is rolled back. Default:
    3600."""
    soak_seconds: int = Field(default=60, ge=0, le=604800)
    """How long all replicas of a new revision must be ready before it counts as good. Until then, a crash or too many
    server errors bring the last good revision back. Default: 60."""
    canary: Canary | None = None
    """Gives a new revision a share of the gateway's traffic, in steps, before it replaces the old one."""
    checks: list[Check] = Field(default_factory=list, max_length=16)
    """Requests that a new revision must answer as expected before it gets traffic, and again after each canary step."""
    disruption_budget: bool = True
    """Whether to create a PodDisruptionBudget when there are several replicas. Set it to false to use your own.
    Default: true."""


class Service(Schema):
    """Settings for the model's Service."""

    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """The type of the Service. Default: ClusterIP."""
    annotations: dict[str, str] = Field(default_factory=dict)
    """Annotations to add to the Service."""


def _leaves_our_keys_alone(field: str) -> Rule:
    return Rule(
        f"{field} under {GROUP}/ belong to the operator",
        f"!has(self.{field}) || self.{field}.all(key, !key.startsWith('{GROUP}/'))",
        lambda owner: not any(key.startswith(f"{GROUP}/") for key in getattr(owner, field)),
    )


class CommonMetadata(Schema):
    """Labels and annotations for the objects that the operator creates."""

    rules = (_leaves_our_keys_alone("labels"), _leaves_our_keys_alone("annotations"))

    labels: dict[str, str] = Field(default_factory=dict, max_length=64)
    """Labels to add. The prefix `modelserver.dev/` is reserved for the operator."""
    annotations: dict[str, str] = Field(default_factory=dict, max_length=64)
    """Annotations to add. The prefix `modelserver.dev/` is reserved for the operator."""


class EndpointPicker(Schema):
    """The Service of an endpoint picker, which chooses the pod for each request."""

    name: ObjectName
    """The name of the picker's Service, in the same namespace."""
    port: int = Field(default=9002, ge=1, le=65535)
    """The port of that Service. Default: 9002."""
    failure_mode: Literal["FailClose", "FailOpen"] = "FailClose"
    """Whether requests fail, or go to any pod, while the picker does not answer. Default: FailClose."""


class InferencePool(Schema):
    """Settings for the model's InferencePool."""

    endpoint_picker: EndpointPicker | None = None
    """The endpoint picker. Default: none, which only newer versions of the InferencePool CRD accept."""


class Pod(Schema):
    """Settings for the model's pods. Most have the same meaning as in a pod spec."""

    rules = (_leaves_our_keys_alone("labels"),)

    labels: dict[str, str] = Field(default_factory=dict, max_length=64)
    """Labels to add to the pods. The prefix `modelserver.dev/` is reserved for the operator."""
    annotations: dict[str, str] = Field(default_factory=dict)
    """Annotations to add to the pods."""
    image: str | None = None
    """The serving image. Default: the image set in the Helm chart."""
    env: list[Native] = Field(default_factory=list)
    """Environment variables, as on a container. They apply to ModelServer's own containers, including the resolve
    Job's."""
    env_from: list[Native] = Field(default_factory=list)
    """Sources of environment variables, as on a container. They apply to ModelServer's own containers."""
    volume_mounts: list[Native] = Field(default_factory=list)
    """Volume mounts, as on a container. They apply to every container."""
    volumes: list[Native] = Field(default_factory=list)
    """Additional volumes, as in a pod spec."""
    security_context: Native = Field(default_factory=dict)
    """The pod's security context. It is merged over defaults that meet the `restricted` Pod Security Standard."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """The node selector, as in a pod spec."""
    tolerations: list[Native] = Field(default_factory=list)
    """Tolerations, as in a pod spec."""
    affinity: Native = Field(default_factory=dict)
    """Affinity rules, as in a pod spec."""
    topology_spread_constraints: list[Native] = Field(default_factory=list)
    """Topology spread constraints, as in a pod spec."""
    service_account_name: ObjectName | None = None
    """The pods' service account. Its API token is never mounted."""
    image_pull_secrets: list[SecretRef] = Field(default_factory=list)
    """Secrets for pulling images, as in a pod spec."""
    priority_class_name: ObjectName | None = None
    """The priority class, as in a pod spec."""
    runtime_class_name: ObjectName | None = None
    """The runtime class, as in a pod spec."""
    resource_claims: list[Native] = Field(default_factory=list)
    """Resource claims, as in a pod spec. A pod gets only those that its containers' `resources.claims` name."""
