"""Builds the container of the user's own engine, from `spec.sidecar`."""

from modelserver_core import names
from modelserver_core.protocol import internal
from modelserver_core.sizing.resolution import Resolution
from modelserver_core.spec.backends import Sidecar
from modelserver_core.spec.workload import Pod
from modelserver_operator.manifests import pod_base
from modelserver_operator.manifests.pod_defaults import merge_lists
from modelserver_operator.settings import Settings
from modelserver_operator.state.objects import Object

# Here `fetch` links to the weights, under names that the engine can rely on.
LINKS_MOUNT = {"name": "modelserver-links", "mountPath": names.LINKS_FOLDER}
VOLUMES: list[Object] = [
    {"name": LINKS_MOUNT["name"], "emptyDir": {}},
    {"name": "engine-tmp", "emptyDir": {}},
    # An engine's processes share tensors through /dev/shm, and a container's default one has only 64 MiB.
    {"name": "engine-shm", "emptyDir": {"medium": "Memory"}},
]


def build_engine_container(
    sidecar: Sidecar, resolution: Resolution, pod: Pod, weights_mounts: list[Object], settings: Settings
) -> Object:
    """Build the engine as a native sidecar, which Kubernetes stops only after the server has finished its answers."""
    is_gguf = resolution.resolved.backend == "llama-cpp"
    weights_path = f"{names.LINKS_FOLDER}/{names.link_names(is_gguf, resolution.parts)[0]}"
    variables = names.engine_variables(weights_path, sidecar.port) | {"HOME": "/tmp", "USER": "modelserver"}
    security_context = pod_base.RESTRICTED_CONTAINER | {"readOnlyRootFilesystem": False}
    if "runAsUser" not in pod.security_context and not settings.is_openshift:
        # Most engines' images would run as root. OpenShift allows only a user of its choice.
        security_context["runAsUser"] = pod_base.IMAGE_USER
    mounts = [
        {"name": "engine-tmp", "mountPath": "/tmp"},
        {"name": "engine-shm", "mountPath": "/dev/shm"},
        *weights_mounts,
        LINKS_MOUNT | {"readOnly": True},
    ]
    return {
        "name": "engine",
        "image": sidecar.image,
        "imagePullPolicy": settings.pull_policy,
        "restartPolicy": "Always",
        "command": sidecar.command,
        "args": sidecar.args,
        "env": merge_lists([{"name": name, "value": value} for name, value in variables.items()], sidecar.env),
        "securityContext": security_context,
        # The kubelet cannot reach the engine on loopback, so it asks the server, which starts after the engine.
        "livenessProbe": {
            "httpGet": {"path": internal.ENGINE_PATH, "port": names.PORT},
            "initialDelaySeconds": 20,
            "periodSeconds": 5,
            "timeoutSeconds": 5,
            "terminationGracePeriodSeconds": 2,
        },
        "volumeMounts": merge_lists(mounts, pod.volume_mounts),
    }
