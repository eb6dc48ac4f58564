"""Builds a model's InferencePool, through which a gateway of the Gateway API Inference Extension reaches its pods."""

from modelserver_core import names
from modelserver_core.spec.workload import InferencePool
from modelserver_operator.manifests.child import build_child, selector_labels
from modelserver_operator.state.objects import Object

API_VERSION = "inference.networking.k8s.io/v1"


def build_inference_pool(resource: Object, pool: InferencePool) -> Object:
    spec: Object = {
        "selector": {"matchLabels": selector_labels(resource["metadata"]["name"])},
        "targetPorts": [{"number": names.PORT}],
    }
    if picker := pool.endpoint_picker:
        spec["endpointPickerRef"] = {
            "name": picker.name,
            "port": {"number": picker.port},
            "failureMode": picker.failure_mode,
        }
    return build_child(resource, API_VERSION, "InferencePool", {"spec": spec})
