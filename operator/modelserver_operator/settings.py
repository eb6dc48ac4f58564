"""The settings that the Helm chart passes to the operator."""

from typing import Literal

from pydantic import Field

from modelserver_core.spec.schema import Schema
from modelserver_core.spec.workload import Pod

SETTINGS_VARIABLE = "MODELSERVER_OPERATOR_SETTINGS"


class Settings(Schema):
    """The operator's settings. The chart's values.yaml explains them."""

    serving_image: str
    serving_cuda_image: str
    pull_policy: Literal["Always", "IfNotPresent", "Never"] = "IfNotPresent"
    hub_endpoint: str = ""
    proxy: str = ""
    no_proxy: str = ""
    ca_bundle: str = ""
    node_cache_path: str = ""
    storage_class_name: str | None = None
    model_defaults: Pod = Pod()
    namespace: str = "default"
    watch_namespaces: list[str] = Field(default_factory=list)
    concurrent_upgrades: int = Field(default=3, ge=1)
    wake_ports: dict[str, list[int]] = Field(default_factory=dict)
    """The first and the last wake port of each namespace that has a range of its own. `*` stands for all others."""
    has_gateway: bool = False
    waits_for_gateway: bool = False
    """Whether the leader is ready only once it has reached a gateway pod."""
    architectures: list[str] = Field(default_factory=lambda: ["amd64"], min_length=1)
    """Those for which the serving image exists."""
    is_autopilot: bool = False
    """Not from the chart: the operator finds out whether the cluster is GKE Autopilot."""
    is_openshift: bool | None = None
    """Whether the cluster chooses each pod's user and group. With None, the operator finds out."""
    peer_secret: bytes = Field(default=b"", repr=False)
    """Not from the chart: the operator reads it from its Secret when it starts to lead."""
