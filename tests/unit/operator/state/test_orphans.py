import copy
from dataclasses import replace

from modelserver_operator.state.orphans import former_identity, orphans_of
from tests.support.plans import READY, claim, live_template, owned_by, plan_for, reconciled, running


def successor_of(observed, owner):
    """The state after the ModelServer was made again with a new uid. `owner` is that of the old one's objects."""
    observed = copy.deepcopy(observed)
    observed.resource["metadata"]["uid"] = "new"
    for item in (observed.deployment, observed.service, *observed.revisions):
        item["metadata"]["ownerReferences"] = owned_by(owner)["ownerReferences"] if owner else []
    return replace(observed)


def test_only_objects_without_an_owner_are_orphans():
    observed = running(READY)
    assert len(orphans_of(successor_of(observed, None), None)) == 4
    assert orphans_of(successor_of(observed, "u"), None) == []

    foreign = successor_of(observed, None)
    del foreign.service["metadata"]["annotations"]
    assert foreign.service not in orphans_of(foreign, None)


def test_claim_that_the_spec_only_names_is_left_without_an_owner():
    kept = claim("ReadWriteOnce") | {"metadata": {"annotations": {"modelserver.dev/owner": "test"}}}
    observed = replace(running(READY), claims={"kept": kept})
    assert orphans_of(observed, None) == []
    assert orphans_of(observed, "kept") == [kept]


def test_adopted_revisions_keep_their_names_and_the_pods_their_template():
    before = running(READY)
    assert former_identity(before) is None
    adopted = successor_of(before, "new")
    adopted.resource["status"] = {"adoptedFrom": former_identity(adopted)}
    plan = plan_for(adopted)
    assert (plan.job, plan.removals, plan.rollout.history.candidate) == (None, (), None)
    assert live_template(reconciled(adopted)) == live_template(before)
