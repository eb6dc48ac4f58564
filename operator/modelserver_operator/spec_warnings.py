"""Finds the parts of a spec that work, but probably not as the user intends. Pure."""

from modelserver_core import names
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import Problem
from modelserver_operator.manifests import volumes
from modelserver_operator.settings import Settings
from modelserver_operator.state.observed import Observed


def spec_warnings(observed: Observed, spec: Spec, settings: Settings) -> list[Problem]:
    warnings = _autoscaling_warnings(observed, spec, settings)
    if spec.inference_pool and not observed.serves_inference_pools:
        message = (
            "There is no InferencePool, since the cluster lacks that CRD: install the Gateway API Inference Extension."
        )
        warnings.append(Problem.of("NoInferencePools", message))
    return warnings


def _autoscaling_warnings(observed: Observed, spec: Spec, settings: Settings) -> list[Problem]:
    if spec.autoscaling is None:
        return []
    if observed.scaling is None:
        message = "A HorizontalPodAutoscaler sets spec.replicas, so spec.autoscaling does nothing: remove one of them."
        return [Problem.of("ExternalAutoscaler", message)]
    warnings = []
    # `spec` has the autoscaler's number by now, and the API server fills in 1.
    if (stored_replicas := observed.resource["spec"].get("replicas", 1)) != 1:
        message = (
            f"spec.replicas is {stored_replicas}, perhaps from `kubectl scale`, but does nothing beside "
            "spec.autoscaling: change minReplicas and maxReplicas."
        )
        warnings.append(Problem.of("ReplicasIgnored", message))
    if observed.scaling.is_load_unknown:
        message = (
            "A pod does not tell its load, so none is removed: let the operator's namespace reach port "
            f"{names.PORT} of the model's pods, which must be of this release."
        )
        warnings.append(Problem.of("LoadUnknown", message))
    may_sleep = spec.autoscaling.min_replicas == 0
    if may_sleep and not observed.scaling.gateway_addresses:
        message = "No gateway is there to wake this model, so it is not put to sleep: see the chart's gateway.enabled."
        warnings.append(Problem.of("NoGateway", message))
    if may_sleep and not volumes.weights_outlive_pods(spec, settings):
        message = "Each waking downloads the weights again: set spec.storage, or the chart's nodeCache.enabled."
        warnings.append(Problem.of("NoLastingCache", message))
    return warnings
