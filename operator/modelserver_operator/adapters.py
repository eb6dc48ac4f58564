"""Plans the list of adapters that a model's pods follow, and sums up what they report about it. Pure."""

import contextlib
from dataclasses import dataclass
from pathlib import PurePosixPath

from pydantic import ValidationError

from modelserver_core import names
from modelserver_core.protocol.adapters import NAME_IN_USE, AdapterList, AdapterProgress, WantedAdapter
from modelserver_core.sizing.resolution import Resolution
from modelserver_core.spec.adapters import Adapter
from modelserver_core.spec.reference import ClaimReference
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import AdapterStatus, Problem
from modelserver_operator.manifests import volumes
from modelserver_operator.manifests.child import annotate_pod, build_child
from modelserver_operator.state.claims import missing_claim_problem
from modelserver_operator.state.objects import REVISION_ANNOTATION, Object, annotation
from modelserver_operator.state.observed import Observed
from modelserver_operator.state.pods import is_ready

_FILE_NAME = PurePosixPath(names.ADAPTER_LIST_FILE).name
_NUDGE_ANNOTATION = f"{names.GROUP}/adapters"
_NUDGE_SECONDS = 3
_NOT_A_GENERATOR = Problem.of("UnsupportedAdapter", "This model does not generate text, so it takes no adapters.")
_NO_REPORT = f"A pod does not tell: let the operator's namespace reach port {names.PORT} of the model's pods."
_OLD_POD = f"A pod cannot load adapters. If no rollout replaces it, set the annotation {names.RESTART_ANNOTATION}."


@dataclass(frozen=True)
class AdapterPlan:
    """What to write for a model's adapters, and their state."""

    objects: tuple[tuple[Object, Object | None], ...] = ()
    """Each desired object, with its live one."""
    statuses: tuple[AdapterStatus, ...] = ()
    is_changing: bool = False
    """Whether a pod is still following a change. No watched object says when it is done."""

    @property
    def problem(self) -> Problem | None:
        failed = [status for status in self.statuses if status.state == "Failed"]
        if not failed:
            return None
        first = failed[0]
        others = f" {len(failed) - 1} more have failed: see status.adapters." if failed[1:] else ""
        return Problem.of(
            "AdapterFailed", f"The adapter {first.name} has failed with {first.reason}.{others} {first.message}"
        )


def plan_adapters(observed: Observed, spec: Spec, resolution: Resolution | None) -> AdapterPlan:
    if not spec.adapters and observed.adapter_list is None:
        return AdapterPlan()
    stored = _stored_list(observed)
    wanted = AdapterList(adapters=[_wanted(adapter, observed, spec, stored) for adapter in spec.adapters])
    body = {"data": {_FILE_NAME: wanted.model_dump_json(exclude_none=True)}}
    # It stays when it is empty, since the kubelet would leave a deleted ConfigMap's file in place for some time.
    config_map = build_child(observed.resource, "v1", "ConfigMap", body, names.adapter_list_name(observed.key.name))

    reports = observed.adapter_reports
    behind = [name for name, report in reports.items() if report.list_digest != wanted.digest]
    nudges = [(_nudge(pod, observed.now), pod) for pod in observed.pods if pod["metadata"]["name"] in behind]
    statuses = []
    for adapter, entry in zip(spec.adapters, wanted.adapters, strict=True):
        statuses.append(_status(entry, _known_problem(adapter, observed, spec, resolution), observed))
    is_loading = any(progress.state == "Loading" for report in reports.values() for progress in report.adapters)
    objects = ((config_map, observed.adapter_list), *(nudges if stored == wanted else ()))
    return AdapterPlan(objects, tuple(statuses), is_changing=bool(behind) or is_loading)


def _stored_list(observed: Observed) -> AdapterList:
    with contextlib.suppress(ValidationError):
        return AdapterList.model_validate_json((observed.adapter_list or {}).get("data", {}).get(_FILE_NAME, ""))
    return AdapterList()


def _wanted(adapter: Adapter, observed: Observed, spec: Spec, stored: AdapterList) -> WantedAdapter:
    """Return an adapter's entry. It is pinned to the version of the first pod that has loaded it."""
    entry = WantedAdapter.of(adapter, annotation(observed.resource, names.REFRESH_ANNOTATION))
    reference = adapter.reference
    if isinstance(reference, ClaimReference):
        folder = volumes.claim_folder(observed.key.name, spec, reference.claim)
        return entry.model_copy(update={"model": f"{folder}/{reference.path}"})
    pins = [earlier.pin for earlier in stored.adapters if earlier.id == entry.id]
    pins += [progress.pin for progress in _progress_by_pod(entry, observed).values() if progress.state == "Ready"]
    return entry.model_copy(update={"pin": next(filter(None, pins), None)})


def _nudge(pod: Object, now: float) -> Object:
    """Build a change to a pod. The kubelet then updates its volumes at once, and not within a minute or two."""
    return annotate_pod(pod, {_NUDGE_ANNOTATION: str(int(now // _NUDGE_SECONDS))})


def _known_problem(adapter: Adapter, observed: Observed, spec: Spec, resolution: Resolution | None) -> Problem | None:
    """Return why an adapter cannot be served, where no pod needs to be asked."""
    if resolution and not resolution.generates(spec.task):
        return _NOT_A_GENERATOR
    if adapter.name in (observed.key.name, spec.served_name, *spec.aliases):
        return NAME_IN_USE
    if isinstance(adapter.reference, ClaimReference):
        return missing_claim_problem({adapter.reference.claim: observed.claims.get(adapter.reference.claim)})
    return None


def _status(entry: WantedAdapter, known_problem: Problem | None, observed: Observed) -> AdapterStatus:
    ready_pods = {pod["metadata"]["name"]: pod for pod in observed.pods if is_ready(pod)}
    progress = _progress_by_pod(entry, observed)
    # A pod that lacks the adapter's claim is about to be replaced by one that has it.
    reported = [own.problem for name, own in progress.items() if own.problem and _can_reach(ready_pods[name], entry)]
    if len({annotation(pod, REVISION_ANNOTATION) for pod in observed.pods}) > 1:
        # The model may have changed together with its adapters, which the old pods then try in vain.
        reported = [problem for problem in reported if problem.reason != "WrongBaseModel"]
    if problem := next(filter(None, [known_problem, *reported]), None):
        return AdapterStatus(name=entry.name, state="Failed", reason=problem.reason, message=problem.message)
    if not ready_pods:
        return AdapterStatus(name=entry.name, state="Pending", version=entry.pin)
    serving = [name for name, own in progress.items() if own.state == "Ready" and own.pin == entry.pin]
    if len(serving) == len(ready_pods):
        return AdapterStatus(name=entry.name, state="Ready", version=entry.pin)
    message = None
    if not all(map(_has_adapter_sync, ready_pods.values())):
        message = _OLD_POD
    elif len(observed.adapter_reports) < len(ready_pods):
        message = _NO_REPORT
    return AdapterStatus(name=entry.name, state="Loading", version=entry.pin, message=message)


def _has_adapter_sync(pod: Object) -> bool:
    return any(container["name"] == names.ADAPTER_SYNC_CONTAINER for container in pod["spec"].get("containers", ()))


def _progress_by_pod(entry: WantedAdapter, observed: Observed) -> dict[str, AdapterProgress]:
    reports = observed.adapter_reports.items()
    return {name: progress for name, report in reports for progress in report.adapters if progress.id == entry.id}


def _can_reach(pod: Object, entry: WantedAdapter) -> bool:
    if not entry.model.startswith(names.ADAPTER_CLAIMS_FOLDER):
        return True
    mounts = [mount for container in pod["spec"]["containers"] for mount in container.get("volumeMounts", ())]
    return any(entry.model.startswith(f"{mount['mountPath']}/") for mount in mounts)
