from modelserver_operator.kube.watches import has_external_autoscaler, make_cache, namespace_rules
from modelserver_operator.kube.work_queue import Priority
from modelserver_operator.state.objects import Key
from tests.support.api_server import make_object


def test_change_of_a_model_or_of_its_child_enqueues_the_model():
    enqueued = []
    cache = make_cache(lambda key, _: enqueued.append(key))
    child = make_object("Service", "child", annotations={"modelserver.dev/owner": "b"})
    cache.put(make_object("ModelServer", "a"))
    cache.put(make_object("Service", "someone-elses"))
    cache.put(child)
    cache.remove(child)
    assert enqueued == [Key("ns", "a"), Key("ns", "b"), Key("ns", "b")]


def test_managed_fields_are_not_cached_when_there_is_nothing_to_reclaim():
    cache = make_cache(lambda *_: None)
    cache.put(make_object("Pod", "a", managedFields=[{"manager": "kubelet"}]))
    assert "managedFields" not in cache.get("Pod", "ns", "a")["metadata"]


def test_edit_is_urgent_and_a_new_status_is_not():
    priorities = []
    cache = make_cache(lambda _, priority: priorities.append(priority))
    cache.put(make_object("ModelServer", "a") | {"spec": {"replicas": 1}})
    cache.put(make_object("ModelServer", "a", version=2) | {"spec": {"replicas": 1}, "status": {}})
    assert set(priorities) == {Priority.NORMAL}
    cache.put(make_object("ModelServer", "a", version=3) | {"spec": {"replicas": 2}})
    assert priorities[-1] == Priority.URGENT


def test_quota_enqueues_its_namespaces_models_when_its_rules_change_and_not_when_its_use_does():
    enqueued = []
    cache = make_cache(lambda key, _: enqueued.append(key))
    cache.put(make_object("ModelServer", "a"))
    cache.put(make_object("ModelServer", "b", namespace="other"))
    enqueued.clear()
    quota = make_object("ResourceQuota", "q", labels={"modelserver.dev/name": "x"}) | {"spec": {"hard": {"pods": "1"}}}
    cache.put(quota)
    cache.put(quota | make_object("ResourceQuota", "q", version=2) | {"status": {"used": {"pods": "1"}}})
    assert enqueued == [Key("ns", "a")]
    assert [item["spec"] for item in namespace_rules(cache, "ResourceQuota", "ns")] == [quota["spec"]]


def test_only_an_autoscaler_of_the_model_itself_counts():
    cache = make_cache(lambda *_: None)
    for name, kind in (("a", "ModelServer"), ("b", "Deployment")):
        target = {"scaleTargetRef": {"kind": kind, "name": name}}
        cache.put(make_object("HorizontalPodAutoscaler", f"for-{name}") | {"spec": target})
    assert [has_external_autoscaler(cache, Key("ns", name)) for name in "ab"] == [True, False]
