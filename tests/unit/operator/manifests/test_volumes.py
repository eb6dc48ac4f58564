from dataclasses import replace

from modelserver_core.spec.resource import Spec
from modelserver_operator.manifests.volumes import cache_claim_name
from tests.support.plans import plan_for, resolved, resource, template


def claim_for(live, storage, **settings):
    name = cache_claim_name("test", Spec.model_validate(resource(storage=storage)["spec"]))
    return plan_for(replace(resolved(storage=storage), claims={name: live}), **settings).changes[1]


def test_claim_grows_and_neither_shrinks_nor_changes_class():
    live = claim_for(None, {"size": "20Gi"}, storageClassName="fast")
    assert claim_for(live, {"size": "10Gi"}, storageClassName="other")["kind"] != "PersistentVolumeClaim"
    grown = claim_for(live, {"size": "30Gi"})["spec"]
    assert grown["resources"]["requests"]["storage"] == "30Gi"
    assert grown["storageClassName"] == "fast"


def test_node_cache_has_a_folder_for_each_namespace():
    pod = template({"nodeCachePath": "/cache"})["spec"]
    assert [volume["hostPath"]["path"] for volume in pod["volumes"] if "hostPath" in volume] == ["/cache/ns"]
    only_parking = "4096Mi"
    assert pod["containers"][0]["resources"]["requests"]["ephemeral-storage"] == only_parking
