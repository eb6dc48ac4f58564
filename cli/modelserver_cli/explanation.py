"""Explains a ModelServer's status in plain words, with what to do next. It does no I/O."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple

from modelserver_cli.terminal.output import strip_control_characters

State = Literal["well", "working", "failing"]

_EXIT_FAILING = 1
_EXIT_NOT_READY_YET = 3
# Longer than a change of the operator's leader takes.
_UNSEEN_SECONDS = 30

# For these reasons of the Degraded condition, the pods' logs say more than the resource does.
_REASONS_WITH_LOGS = ("ContainerFailed", "EngineCrashed", "EngineHung", "LoadFailed", "UpstreamUnavailable")
# These reasons of the Progressing condition mean that a change is being held back.
_REASONS_ON_HOLD = ("Paused", "UpgradeQueued", "UpgradeHeld")
# These reasons of the Progressing condition mean that a new revision is being judged.
_REASONS_ON_TRIAL = ("Checking", "Canary", "CanaryPaused", "Soaking")
_AUTH_NOT_ENFORCED = "AuthNotEnforced"
_STARTUP_STAGES = {
    "Resolving": "is being resolved: a Job reads the model's headers",
    "Pending": "is waiting for a pod to start",
    "Downloading": "is fetching its weights",
    "Loading": "is loading into memory",
    "Checking": "is running its checks, and gets no traffic until it has passed them",
}


@dataclass(frozen=True)
class Explanation:
    """One model's status for a person. The fields are also the keys of `--output json`."""

    namespace: str
    name: str
    state: State
    reason: str
    summary: str
    """A sentence whose subject is the model's name."""
    advice: list[str]
    url: str | None

    def text(self) -> str:
        lines = [f"{self.namespace}/{self.name} {self.summary}", *self.advice]
        return strip_control_characters("\n  ".join(lines))


class _Assessment(NamedTuple):
    """The part of an Explanation that depends on the model's state."""

    state: State
    reason: str
    summary: str
    advice: list[str]


def explain(resource: dict[str, Any], now: float = 0) -> Explanation:
    """Explain a ModelServer as the API server returns it. `now` is in seconds since the epoch."""
    metadata = resource["metadata"]
    status = resource.get("status", {})
    if "deletionTimestamp" in metadata:
        advice = f"It waits for its finalizers: {', '.join(metadata.get('finalizers', ()))}."
        assessment = _Assessment("working", "Deleting", "is being deleted.", [advice])
    elif status.get("phase") == "Unseen" and now > _created_at(metadata) + _UNSEEN_SECONDS:
        advice = f"Check that the operator runs, and that the chart's watchNamespaces allows {metadata['namespace']}."
        assessment = _Assessment("failing", "Unseen", "has never been seen by an operator.", [advice])
    elif status.get("observedGeneration") == metadata["generation"]:
        assessment = _assess(metadata["namespace"], metadata["name"], status)
    else:
        assessment = _not_reconciled_yet(metadata["namespace"])
    first_lines: list[str] = []
    last_lines: list[str] = []
    for warning in status.get("warnings", ()):
        lines = first_lines if warning["reason"] == _AUTH_NOT_ENFORCED else last_lines
        lines.append(f"Warning: {warning['message']}")
    if first_lines and assessment.state == "well":
        # No rollout is under way that would close the model.
        assessment = assessment._replace(state="failing", reason=_AUTH_NOT_ENFORCED)
    return Explanation(
        namespace=metadata["namespace"],
        name=metadata["name"],
        state=assessment.state,
        reason=assessment.reason,
        summary=assessment.summary,
        advice=[*first_lines, *assessment.advice, *last_lines],
        url=status.get("url"),
    )


def exit_code(explanations: Iterable[Explanation]) -> int:
    """Return the exit code for the worst state among the models."""
    states = {explanation.state for explanation in explanations}
    if "failing" in states:
        return _EXIT_FAILING
    if "working" in states:
        return _EXIT_NOT_READY_YET
    return 0


def _created_at(metadata: dict[str, Any]) -> float:
    return datetime.fromisoformat(metadata["creationTimestamp"]).timestamp()


def _not_reconciled_yet(namespace: str) -> _Assessment:
    advice = f"If this lasts, check that the operator runs, and that the chart's watchNamespaces allows {namespace}."
    return _Assessment("working", "Unseen", "has changed, and the operator has not looked at it yet.", [advice])


def _assess(namespace: str, name: str, status: dict[str, Any]) -> _Assessment:
    """Assess a status that describes the current spec."""
    conditions = {condition["type"]: condition for condition in status["conditions"]}
    ready = conditions["Ready"]
    progressing = conditions["Progressing"]
    degraded = conditions["Degraded"]
    is_ready = ready["status"] == "True"
    serving = _describe_serving(status)
    download = f" ({status['download']['summary']})" if "download" in status else ""
    notes = [progressing["message"]] if progressing["reason"] in _REASONS_ON_HOLD else []

    if degraded["status"] == "True":
        reason = degraded["reason"]
        if reason in _REASONS_WITH_LOGS:
            command = f"kubectl logs -n {namespace} -l {status['selector']} --all-containers"
        else:
            command = f"kubectl describe -n {namespace} modelserver/{name}"
        summary = f"{serving}, but needs attention" if is_ready else "cannot answer"
        lines = [degraded["message"], *_describe_failed_check(status, degraded["message"]), f"For more: {command}"]
        return _Assessment("failing", reason, f"{summary} ({reason}).", lines)

    if is_ready and progressing["reason"] in _REASONS_ON_TRIAL:
        return _assess_trial(f"-n {namespace} {name}", progressing, status)

    if is_ready and progressing["reason"] == "RollingOut":
        summary = f"{serving}, and is getting new pods{download}."
        return _Assessment("working", "RollingOut", summary, [progressing["message"]])

    if loading := [adapter["name"] for adapter in status.get("adapters", ()) if adapter["state"] == "Loading"]:
        return _Assessment("working", "LoadingAdapters", f"{serving}, and is loading {', '.join(loading)}.", notes)

    if is_ready:
        advice = f"To try it: modelserver chat -n {namespace} {name}"
        return _Assessment("well", "Serving", f"{serving}.", [*notes, advice])

    if ready["reason"] != "ScaledToZero":
        stage = _STARTUP_STAGES.get(ready["reason"], "is starting")
        return _Assessment("working", ready["reason"], f"{stage}{download}.", notes)

    if progressing["reason"] == "RollingOut":
        return _Assessment("working", "RollingOut", "is not done yet.", [progressing["message"]])

    if "autoscaling" in status:
        return _Assessment("well", "ScaledToZero", f"sleeps. A request to {status['url']} wakes it.", notes)

    advice = f"To start it: kubectl scale -n {namespace} modelserver/{name} --replicas=1"
    return _Assessment("well", "ScaledToZero", "is stopped, since it has no replicas.", [*notes, advice])


def _assess_trial(target: str, progressing: dict[str, Any], status: dict[str, Any]) -> _Assessment:
    """Assess a model that serves while a new revision is judged. `target` names it on a command line."""
    rollout = status["rollout"]
    reason = progressing["reason"]
    share = f"step {rollout.get('step')} of {rollout.get('steps')}, with {rollout.get('weight')}% of the traffic"
    abort = f"To go back: modelserver rollout abort {target}"
    if reason == "Canary":
        activity = f"has a canary at {share}"
        advice = [progressing["message"], f"To steer it: modelserver rollout pause|promote|abort {target}"]
    elif reason == "CanaryPaused":
        activity = f"has a canary that is paused at {share}" if rollout.get("weight") else "has a paused rollout"
        advice = [f"To go on: modelserver rollout resume {target}", abort]
    else:
        activity = "is checking a new revision" if reason == "Checking" else "is soaking a new revision"
        advice = [progressing["message"], abort]
    return _Assessment("working", reason, f"{_describe_serving(status)}, and {activity}.", advice)


def _describe_failed_check(status: dict[str, Any], said_already: str) -> list[str]:
    """Return lines that say which check failed and what came back, as far as `said_already` does not."""
    check = status.get("rollout", {}).get("failedCheck")
    if not check:
        return []
    lines = []
    if check["message"] not in said_already:
        lines.append(f"The check {check['name']} failed: {check['message']}")
    if check["answer"] and repr(check["answer"]) not in said_already:
        # Quoted, so that a model's answer cannot pass for further lines of advice.
        lines.append(f"What came back: {json.dumps(check['answer'], ensure_ascii=False)}")
    return lines


def _describe_serving(status: dict[str, Any]) -> str:
    count = status.get("readyReplicas", 0)
    noun = "replica" if count == 1 else "replicas"
    return f"answers at {status['url']}, from {count} {noun}"
