"""Turns a manifest that may be meant for a cluster into the one that runs on this machine."""

import os
import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime

import psutil

from modelserver_cli.local.substitutes import namespace_of, requested_replicas
from modelserver_core.spec.resource import ModelServer, Spec


def replica_count(spec: Spec) -> int:
    """Return how many replicas to run. A manifest for a cluster may ask for more than one machine can use."""
    if spec.sidecar:
        return 1  # Its engine listens on a fixed port.
    return min(requested_replicas(spec), max(2, os.cpu_count() or 1))


@dataclass(frozen=True)
class LocalIdentity:
    """The metadata that an API server would have given a model. It stays the same through all edits."""

    has_api_keys: bool
    uid: str = field(default_factory=lambda: secrets.token_hex(16))
    """Never the manifest's own, since the peer token is derived from it."""
    created_at: str = field(default_factory=lambda: datetime.now(UTC).isoformat())

    def localize(self, resource: ModelServer) -> ModelServer:
        manifest = resource.as_given()
        manifest["metadata"] |= {
            "namespace": namespace_of(resource),
            "uid": self.uid,
            "creationTimestamp": self.created_at,
        }
        manifest.pop("status", None)
        spec = manifest["spec"]
        spec["replicas"] = replica_count(resource.spec)
        if spec["replicas"] > 1:
            # They compute at the same time, and threads that outnumber the cores wait at every barrier.
            cores = psutil.cpu_count(logical=False) or 1
            spec["engine"] = {"threads": max(1, cores // spec["replicas"])} | spec.get("engine", {})
        if self.has_api_keys:
            # `--api-keys` protects every model, as it does when there is only one.
            spec["auth"] = {"secretRef": {"name": "api-keys"}}
        return ModelServer.model_validate(manifest)
