"""What `run` uses instead of a cluster's Secrets, container images and namespaces."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from modelserver_core.spec.resource import ModelServer, Spec
from modelserver_core.spec.status import ModelServerError


@dataclass(frozen=True)
class ClusterSubstitutes:
    """The options of `run` that replace something in a cluster."""

    api_keys: Path | None = None
    """A file that replaces the Secret of `spec.auth`."""
    secrets: Path | None = None
    """A folder that replaces the Secrets of `spec.remote` and `spec.responses`."""
    engine: str | None = None
    """A program that replaces the image of `spec.sidecar`."""

    def as_flags(self) -> list[str]:
        """Return the flags that pass these options on to a child process."""
        values = {"--api-keys": self.api_keys, "--secrets": self.secrets, "--engine": self.engine}
        return [f"{flag}={value}" for flag, value in values.items() if value]

    def check_covers(self, resource: ModelServer) -> None:
        """Raise ModelServerError if `resource` needs something from a cluster that has no substitute here."""
        spec = resource.spec
        if spec.auth and self.api_keys is None:
            missing = "spec.auth, and there is no cluster to hold the Secret: pass --api-keys FILE"
        elif spec.server_secrets and self.secrets is None:
            missing = "a secretRef, and there is no cluster to hold the Secret: pass --secrets FOLDER"
        elif spec.sidecar and not self._engine_is_installed():
            missing = "spec.sidecar, and no container is run here: pass --engine with a program that is installed"
        else:
            return
        raise ModelServerError("InvalidSpec", f"The ModelServer {resource.metadata.name} sets {missing}.")

    def _engine_is_installed(self) -> bool:
        return bool(self.engine and shutil.which(self.engine))


def namespace_of(resource: ModelServer) -> str:
    return resource.metadata.namespace or "default"


def id_of(resource: ModelServer) -> str:
    return f"{namespace_of(resource)}/{resource.metadata.name}"


def requested_replicas(spec: Spec) -> int:
    """Return the replicas of a model that is awake. More than the minimum would only divide the same cores."""
    return max(1, spec.autoscaling.min_replicas if spec.autoscaling else spec.replicas)


def can_sleep(spec: Spec) -> bool:
    return spec.autoscaling is not None and spec.autoscaling.min_replicas == 0
