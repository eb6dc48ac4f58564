"""Names that the operator, the pods and users rely on."""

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
GPU_RESOURCE: Final = "nvidia.com/gpu"

# What the operator and the serving image agree on.
PORT: Final = 8000
MANIFEST_FILE: Final = "/etc/modelserver/manifest/modelserver.json"
KEYS_FOLDER: Final = "/etc/modelserver/keys"
CACHE_FOLDER: Final = "/var/cache/modelserver"
CLAIM_FOLDER: Final = "/mnt/modelserver"
SECRETS_FOLDER: Final = "/etc/modelserver/secrets"
LINKS_FOLDER: Final = "/model"
WORKER_PORT: Final = 50052
HEAD_VARIABLE: Final = "MODELSERVER_HEAD"
POD_UID_VARIABLE: Final = "MODELSERVER_POD_UID"
CA_VARIABLE: Final = "MODELSERVER_CA_BUNDLE"

# What the operator, the gateway and the chart agree on.
GATEWAY: Final = "modelserver-gateway"
GATEWAY_CONTROL_PORT: Final = 8081
# Below the ports that Linux gives to outgoing connections.
WAKE_PORTS: Final = range(20000, 30000)

_SERVICE_NAME = re.compile(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?")


def child_name(name: str) -> str:
    """Name a ModelServer's Service and Deployment, whose rules are stricter than its own."""
    if _SERVICE_NAME.fullmatch(name):
        return name
    stem = name.replace(".", "-") if name[0].isalpha() else "m-" + name.replace(".", "-")
    return f"{stem[:54].rstrip('-')}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def group_name(name: str, head_uid: str) -> str:
    """Name the Service and the Deployment of one head's workers."""
    return f"{child_name(name)[:45].rstrip('-')}-workers-{head_uid[:8]}"


def link_names(is_gguf: bool, parts: int) -> list[str]:
    """Where a sidecar finds the weights, in LINKS_FOLDER. llama.cpp finds a split file's parts by their names."""
    if parts > 1:
        return [f"model-{part:05}-of-{parts:05}.gguf" for part in range(1, parts + 1)]
    return ["model.gguf" if is_gguf else "weights"]


def engine_variables(weights: str, port: int) -> dict[str, str]:
    return {"MODEL_PATH": weights, "HOST": "127.0.0.1", "PORT": str(port)}
