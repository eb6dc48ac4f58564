"""Names, paths and ports that the operator, the pods and users rely on."""

import hashlib
import re
from typing import Final

GROUP: Final = "modelserver.dev"
VERSION: Final = "v1alpha1"
KIND: Final = "ModelServer"
PLURAL: Final = "modelservers"
API_VERSION: Final = f"{GROUP}/{VERSION}"

NAME_LABEL: Final = f"{GROUP}/name"
REFRESH_ANNOTATION: Final = f"{GROUP}/refresh"
RESTART_ANNOTATION: Final = f"{GROUP}/restart"
PAUSED_ANNOTATION: Final = f"{GROUP}/paused"
# Each of these three acts only while its value is `status.rollout.id`, so one that is left behind never hits a later
# rollout. Abort wins over promote, and promote over pause.
PAUSE_ROLLOUT_ANNOTATION: Final = f"{GROUP}/pause-rollout"
"""Holds a canary at its step, where it is still judged. Removing the annotation resumes it."""
PROMOTE_ROLLOUT_ANNOTATION: Final = f"{GROUP}/promote-rollout"
"""Skips the remaining canary steps. The first run of the checks and the soak still apply."""
ABORT_ROLLOUT_ANNOTATION: Final = f"{GROUP}/abort-rollout"
"""Rolls back to the last good revision, at any time until the new one is good."""
GPU_RESOURCE: Final = "nvidia.com/gpu"

# Shared by the operator and the serving image.
PORT: Final = 8000
MANIFEST_FILE: Final = "/etc/modelserver/manifest/modelserver.json"
KEYS_FOLDER: Final = "/etc/modelserver/keys"
CACHE_FOLDER: Final = "/var/cache/modelserver"
CLAIM_FOLDER: Final = "/mnt/modelserver"
SECRETS_FOLDER: Final = "/etc/modelserver/secrets"
ADAPTER_LIST_FILE: Final = "/etc/modelserver/adapters/adapters.json"
ADAPTER_CLAIMS_FOLDER: Final = "/mnt/modelserver-adapters"
ADAPTER_SYNC_FOLDER: Final = "/run/modelserver"
"""Where the server sees the `sync-adapters` container's /tmp."""
ADAPTER_SYNC_CONTAINER: Final = "sync-adapters"
FETCHED_ADAPTERS_NAME: Final = "fetched-adapters.json"
TEMPLATE_SUFFIX: Final = ".jinja"
"""Added to a GGUF file's name, it names a chat template that takes the place of the file's own."""
LINKS_FOLDER: Final = "/model"
WORKER_PORT: Final = 50052
HEAD_VARIABLE: Final = "MODELSERVER_HEAD"
POD_UID_VARIABLE: Final = "MODELSERVER_POD_UID"
FOR_SIDECAR_VARIABLE: Final = "MODELSERVER_FOR_SIDECAR"
"""Tells the resolve Job that the user's own engine will load the weights."""
WANTED_CORES_VARIABLE: Final = "MODELSERVER_WANTED_CORES"
"""Set where the CPU request was cut to fit the resolve Job's node, which may be smaller than the pod's own."""
CA_VARIABLE: Final = "MODELSERVER_CA_BUNDLE"
SIBLING_TOKEN_VARIABLE: Final = "MODELSERVER_SIBLING_TOKEN"
"""What a model's pods show each other to get the weights."""

# Shared by the operator, the gateway and the chart.
GATEWAY: Final = "modelserver-gateway"
GATEWAY_CONTROL_PORT: Final = 8081
# The gateway opens one of these for each sleeping model. They lie below Linux's range of ephemeral ports.
WAKE_PORTS: Final = range(20000, 30000)

_SERVICE_NAME = re.compile(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?")


def child_name(name: str) -> str:
    """Return the name of a ModelServer's Service and Deployment.

    The rules for a Service's name are stricter than those for a ModelServer's. A name that breaks them is rewritten,
    and a hash of the original keeps it unique.
    """
    if _SERVICE_NAME.fullmatch(name):
        return name
    stem = name.replace(".", "-")
    if not name[0].isalpha():
        stem = f"m-{stem}"
    # With the dash and the suffix, that makes the 63 characters that a Service's name may have.
    return f"{stem[:54].rstrip('-')}-{_short_hash(name)}"


def canary_name(name: str) -> str:
    """Return the name of the Deployment and the headless Service of a ModelServer's canary."""
    return f"{child_name(name)[:45].rstrip('-')}-canary-{_short_hash(name)}"


def canary_label(name: str) -> str:
    """Return the value of NAME_LABEL on a canary's pods and Service, and so on that Service's EndpointSlices.

    The gateway finds a model's own pods in the slices labelled `child_name(name)`, and its canary's in those labelled
    with this. It sends the canary `status.rollout.weight` percent of the traffic. While the weight is 0 or absent, the
    canary must get nothing, even if no other pod is ready: it may not have passed its checks.

    The value has a dot, which no Service's name has, so no model's own Service selects these pods.
    """
    stem, _, suffix = canary_name(name).rpartition("-")
    return f"{stem}.{suffix}"


def adapter_list_name(name: str) -> str:
    """Return the name of the ConfigMap that lists a ModelServer's adapters."""
    return f"{child_name(name)[:44].rstrip('-')}-adapters-{_short_hash(name)}"


def group_name(name: str, head_uid: str) -> str:
    """Return the name of the Service and the Deployment of one head's workers."""
    return f"{child_name(name)[:45].rstrip('-')}-workers-{head_uid[:8]}"


def link_names(is_gguf: bool, parts: int) -> list[str]:
    """Return the names of the symbolic links in LINKS_FOLDER through which a sidecar finds the weights."""
    if parts > 1:
        # llama.cpp finds the parts of a split file by this pattern.
        return [f"model-{part:05}-of-{parts:05}.gguf" for part in range(1, parts + 1)]
    return ["model.gguf" if is_gguf else "weights"]


def engine_variables(weights: str, port: int) -> dict[str, str]:
    """Return the environment variables that tell a sidecar's engine where the weights are and where to listen."""
    return {"MODEL_PATH": weights, "HOST": "127.0.0.1", "PORT": str(port)}


def _short_hash(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:8]
