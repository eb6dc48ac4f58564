"""What the operator observes and plans, at each step of a model's life."""

import copy
from dataclasses import replace
from datetime import UTC, datetime

from modelserver_core.resolution import Resolution
from modelserver_core.resource import Spec
from modelserver_operator import resolving
from modelserver_operator.observed import Observed
from modelserver_operator.plan import make_plan
from modelserver_operator.settings import Settings
from modelserver_operator.status import make_status
from tests.support.hub import COMMIT
from tests.support.manifests import manifest

SETTINGS = {"servingImage": "cpu:1", "servingCudaImage": "cuda:1"}
NOW = datetime(2026, 1, 1, tzinfo=UTC)
FETCHED = {"state": {"terminated": {"exitCode": 0}}}
READY = {"conditions": [{"type": "Ready", "status": "True"}], "initContainerStatuses": [{"name": "fetch", **FETCHED}]}
EIGHT_BILLION = {
    "resolved": {"backend": "llama-cpp", "commit": COMMIT},
    "architecture": {"trainedContext": 131072, "vocabularySize": 128256, "width": 4096, "tokenValues": 65536},
    "downloadBytes": 5 * 2**30,
    "fileBytes": 5 * 2**30,
    "nodeCores": 32,
}


def resource(**spec):
    return manifest(**spec) | {"metadata": {"name": "test", "namespace": "ns", "uid": "u", "generation": 3}}


def resolved(**spec):
    given = resource(**spec)
    revision = resolving.revision(given, Spec.model_validate(given["spec"]), Resolution.model_validate(EIGHT_BILLION))
    return Observed(given, revisions=[revision])


def plan_for(observed, **settings):
    spec = Spec.model_validate(observed.resource["spec"])
    return make_plan(observed, spec, Settings.model_validate(SETTINGS | settings))


def kinds(objects):
    return [item["kind"] for item in objects]


def template(settings=None, **spec):
    return plan_for(resolved(**spec), **settings or {}).changes[-1]["spec"]["template"]


def owned_by(uid):
    return {"ownerReferences": [{"uid": uid, "controller": True}]}


def running(*pod_statuses, **spec):
    """What is observed once the planned objects exist and have these pods."""
    service, deployment = copy.deepcopy(plan_for(resolved(**spec)).changes)
    deployment["metadata"]["uid"] = "d"
    metadata = deployment["spec"]["template"]["metadata"]
    pods = [
        {
            "kind": "Pod",
            "metadata": metadata | owned_by("rs") | {"name": str(index)},
            "spec": {"nodeName": "a"},
            "status": status,
        }
        for index, status in enumerate(pod_statuses)
    ]
    sets = [{"metadata": {"uid": "rs", **owned_by("d")}}]
    return replace(resolved(**spec), deployment=deployment, service=service, replica_sets=sets, labelled_pods=pods)


def edited(observed, **spec):
    return replace(observed, resource=resource(**spec))


def status_of(observed, now=NOW):
    status = make_status(observed, plan_for(observed), None, now)
    return status, {condition.type: condition for condition in status.conditions}
