"""The memory for open requests, in a pod's size and in its environment."""

import pytest

from modelserver_core.sizing.kv_cache import MIB
from modelserver_core.sizing.request_budget import BUDGET_VARIABLE, DEFAULT_BUDGET, budget_within
from modelserver_core.spec.quantity import parse_quantity
from tests.support.plans import live_template, plan_for, resolved, running


def budget_in_pod(memory_limit):
    observed = running(resources={"limits": {"memory": str(memory_limit)}})
    server, _ = live_template(observed)["spec"]["containers"]
    values = {variable["name"]: variable.get("value") for variable in server["env"]}
    return int(values.get(BUDGET_VARIABLE, DEFAULT_BUDGET))


def test_computed_memory_holds_the_whole_budget_beside_the_whole_context():
    computed = plan_for(resolved()).sizing
    without_budget = int(parse_quantity(computed.limits["memory"])) - DEFAULT_BUDGET
    limited = plan_for(resolved(resources={"limits": {"memory": str(without_budget)}})).sizing
    assert limited.context_length == computed.context_length


def test_budget_grows_with_what_the_users_limit_leaves_beside_the_model():
    computed = int(parse_quantity(plan_for(resolved()).sizing.limits["memory"]))
    assert budget_in_pod(computed + 1024 * MIB) == pytest.approx(DEFAULT_BUDGET + 1024 * MIB, abs=MIB)


@pytest.mark.parametrize(("limit_mib", "budget_mib"), [(500, 48), (4000, 200)])
def test_limit_that_the_model_fills_leaves_requests_its_headroom(limit_mib, budget_mib):
    assert budget_within(limit_mib * MIB, other_bytes=9000 * MIB) == budget_mib * MIB
