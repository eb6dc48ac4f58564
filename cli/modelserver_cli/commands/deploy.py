"""`modelserver deploy`: applies ModelServers, and waits until each is ready or is stuck."""

import contextlib
import sys
import time
from dataclasses import asdict, replace
from typing import Any

from modelserver_cli.explanation import Explanation, exit_code, explain
from modelserver_cli.kubectl import Kubectl
from modelserver_cli.terminal.output import print_data, strip_control_characters
from modelserver_cli.terminal.output_format import OutputFormat
from modelserver_cli.terminal.status_bar import StatusBar
from modelserver_core.spec.reference import PathReference
from modelserver_core.spec.resource import ModelServer
from modelserver_core.spec.status import ModelServerError

_POLL_SECONDS = 1
_METADATA_TO_APPLY = ("name", "namespace", "labels", "annotations")
# These problems often clear by themselves, so `deploy` waits this long before it gives up on one.
_GRACE_SECONDS = {
    "OOMKilled": 10,
    "UpstreamUnavailable": 15,
    "AdapterFailed": 45,
    "ImageUnavailable": 45,
    "RateLimited": 45,
    "Unreachable": 45,
    "Unseen": 45,
    "ClaimNotShareable": 300,
    "ClaimPending": 300,
    "Unschedulable": 300,
    "VolumeUnavailable": 300,
}


def manifest_to_apply(resource: ModelServer, namespace: str | None) -> dict[str, Any]:
    """Return the manifest for `kubectl apply`. If it came from `kubectl get`, the API server's fields are dropped."""
    if isinstance(resource.spec.reference, PathReference) and not resource.spec.pod.volume_mounts:
        raise ModelServerError(
            "InvalidSpec", f"Pods cannot see {resource.spec.model}: use pvc://, oci://, a bucket or an address."
        )
    given = resource.as_given()
    metadata = {field: given["metadata"][field] for field in _METADATA_TO_APPLY if field in given["metadata"]}
    metadata.get("annotations", {}).pop("kubectl.kubernetes.io/last-applied-configuration", None)
    if namespace:
        metadata.setdefault("namespace", namespace)
        if metadata["namespace"] != namespace:
            raise ModelServerError(
                "InvalidSpec", f"{metadata['name']} is for the namespace {metadata['namespace']}, not {namespace}."
            )
    return {"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata, "spec": given["spec"]}


def apply_and_wait(manifests: list[dict[str, Any]], kubectl: Kubectl, timeout: float, output: OutputFormat) -> int:
    """Apply all manifests, wait for each model in turn, and print the outcomes. Returns the exit code."""
    deadline = time.monotonic() + timeout
    resources = [kubectl.apply(manifest) for manifest in manifests]
    outcomes = [_wait_for(resource, kubectl, deadline) for resource in resources]
    if output == OutputFormat.text:
        print("\n".join(outcome.text() for outcome in outcomes))
    elif len(outcomes) == 1:
        print_data(asdict(outcomes[0]), output)
    else:
        print_data([asdict(outcome) for outcome in outcomes], output)
    return exit_code(outcomes)


def _wait_for(resource: dict[str, Any], kubectl: Kubectl, deadline: float) -> Explanation:
    """Poll one model and show its progress, until it is well, stuck or paused, or the deadline passes."""
    kubectl = replace(kubectl, namespace=resource["metadata"]["namespace"])
    last_stage = None
    reason_changed_at = 0.0
    with contextlib.closing(StatusBar()) as bar:
        while True:
            explanation = explain(resource)
            now = time.monotonic()
            line = strip_control_characters(f"{explanation.name} {explanation.summary}")
            status = resource.get("status", {})
            stage = (explanation.reason, status.get("rollout", {}).get("step"))
            if stage != last_stage:
                last_stage = stage
                reason_changed_at = now
                if not bar.is_visible and explanation.state == "working":
                    print(line, file=sys.stderr)
            needs_no_wait = explanation.state == "well" or explanation.reason == "CanaryPaused"
            if needs_no_wait or now >= deadline or _is_stuck(explanation, now - reason_changed_at):
                return explanation

            bar.show(line, status.get("download", {}).get("percent"))
            time.sleep(_POLL_SECONDS)
            resource = kubectl.get_model_server(explanation.name)


def _is_stuck(explanation: Explanation, seconds_with_this_reason: float) -> bool:
    """Return whether the model has been failing, or unnoticed by the operator, for longer than its grace period."""
    has_problem = explanation.state == "failing" or explanation.reason == "Unseen"
    return has_problem and seconds_with_this_reason >= _GRACE_SECONDS.get(explanation.reason, 0)
