"""The plain words that `status` and `deploy` print for a status that the operator has written."""

import pytest

from modelserver_cli.explanation import explain
from tests.support.plans import READY, resource, running, status_of

FETCHING = {"initContainerStatuses": [{"name": "fetch", "state": {"running": {}}}]}
# The message starts with an escape sequence, which must not reach the terminal.
UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": "\x1b[2Jfull"}]}


@pytest.mark.parametrize(
    ("pods", "spec", "state", "words"),
    [
        ([READY], {}, "well", "answers at http://test.ns.svc/v1"),
        ([], {"replicas": 0}, "well", "kubectl scale"),
        ([FETCHING], {}, "working", "fetching its weights"),
        ([UNSCHEDULABLE], {}, "failing", ": [2Jfull"),
    ],
)
def test_status_is_put_in_words(pods, spec, state, words):
    observed = running(*pods, **spec)
    status = status_of(observed)[0].model_dump(exclude_none=True)
    explanation = explain(observed.resource | {"status": status})
    assert explanation.state == state
    assert words in explanation.text()


@pytest.mark.parametrize(("age", "state"), [(5, "working"), (60, "failing")])
def test_model_that_no_operator_sees_fails_after_a_while(age, state):
    unseen = resource() | {"status": {"observedGeneration": -1, "phase": "Unseen"}}
    unseen["metadata"]["creationTimestamp"] = "1970-01-01T00:00:00Z"
    explanation = explain(unseen, now=age)
    assert explanation.state == state
    assert "watchNamespaces" in explanation.text()


def test_deletion_is_put_down_to_its_finalizer_and_not_to_the_operator():
    deleting = resource()
    deleting["metadata"] |= {"deletionTimestamp": "2027-01-01T00:00:00Z", "finalizers": ["example.com/hold"]}
    assert explain(deleting).text() == "ns/test is being deleted.\n  It waits for its finalizers: example.com/hold."
