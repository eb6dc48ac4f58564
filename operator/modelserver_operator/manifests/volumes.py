"""Builds the volumes for a model's weights: the weights cache with its claim, and the source of a `pvc://` model."""

from modelserver_core import names
from modelserver_core.spec.quantity import parse_quantity
from modelserver_core.spec.reference import ClaimReference
from modelserver_core.spec.resource import Spec
from modelserver_operator.manifests.child import build_child
from modelserver_operator.settings import Settings
from modelserver_operator.state.hashing import digest
from modelserver_operator.state.objects import Key, Object

CACHE_VOLUME = "modelserver-cache"
_SOURCE_VOLUME = "modelserver-model"
_DEFAULT_ACCESS_MODE = "ReadWriteOnce"


def cache_claim_name(name: str, spec: Spec) -> str | None:
    """Return the name of the claim for the weights cache: the user's, ours, or None without `spec.storage`."""
    storage = spec.storage
    if storage is None:
        return None
    if storage.claim_name:
        return storage.claim_name
    # A claim's class and access mode cannot be changed, so other values get another claim.
    suffix = digest([storage.storage_class_name, storage.access_mode or _DEFAULT_ACCESS_MODE])[:6]
    return f"{names.child_name(name)}-cache-{suffix}"


def claim_names(name: str, spec: Spec) -> list[str]:
    """Return the names of all claims that the model's pods cannot do without."""
    source_claim = spec.reference.claim if isinstance(spec.reference, ClaimReference) else None
    return [claim for claim in (cache_claim_name(name, spec), source_claim) if claim]


def adapter_claim_names(name: str, spec: Spec) -> list[str]:
    """Return the names of the further claims that adapters are read from."""
    references = [adapter.reference for adapter in spec.adapters]
    claims = {reference.claim for reference in references if isinstance(reference, ClaimReference)}
    return sorted(claims - set(claim_names(name, spec)))


def claim_folder(name: str, spec: Spec, claim: str) -> str:
    """Return where the container that fetches adapters sees a claim."""
    if claim == cache_claim_name(name, spec):
        return names.CACHE_FOLDER
    return names.CLAIM_FOLDER if claim in claim_names(name, spec) else f"{names.ADAPTER_CLAIMS_FOLDER}/{claim}"


def build_cache_claim(
    resource: Object, spec: Spec, settings: Settings, name: str, live: Object | None
) -> Object | None:
    """Build the claim for the weights cache, if the spec asks us to create one. A live claim can only grow."""
    storage = spec.storage
    if storage is None or storage.size is None:
        return None
    size = storage.size
    storage_class = storage.storage_class_name
    if live:
        size = max(size, live["spec"]["resources"]["requests"]["storage"], key=parse_quantity)
        storage_class = live["spec"].get("storageClassName")
    elif storage_class is None:
        storage_class = settings.storage_class_name
    claim_spec: Object = {
        "accessModes": [storage.access_mode or _DEFAULT_ACCESS_MODE],
        "resources": {"requests": {"storage": size}},
    }
    if storage_class is not None:
        claim_spec["storageClassName"] = storage_class
    return build_child(resource, "v1", "PersistentVolumeClaim", {"spec": claim_spec}, name)


def uses_node_cache(spec: Spec, settings: Settings) -> bool:
    return bool(settings.node_cache_path) and spec.storage is None


def is_downloaded(spec: Spec) -> bool:
    """Return whether the weights come over the network."""
    return not spec.remote and not spec.has_local_files


def weights_outlive_pods(spec: Spec, settings: Settings) -> bool:
    """Return whether a new pod can start without downloading or converting the weights again."""
    is_read_in_place = spec.has_local_files and not spec.wanted_quantization
    return bool(spec.remote or spec.storage or settings.node_cache_path or is_read_in_place)


def cache_volume(key: Key, spec: Spec, settings: Settings) -> Object:
    """Build the volume for the weights cache: a claim, a folder on the node, or the pod's ephemeral storage."""
    if claim := cache_claim_name(key.name, spec):
        return {"name": CACHE_VOLUME, "persistentVolumeClaim": {"claimName": claim}}
    if uses_node_cache(spec, settings):
        # A folder for each namespace, so that no tenant can read or replace another's weights.
        path = f"{settings.node_cache_path}/{key.namespace}"
        return {"name": CACHE_VOLUME, "hostPath": {"path": path, "type": "DirectoryOrCreate"}}
    return {"name": CACHE_VOLUME, "emptyDir": {}}


def source_volumes(spec: Spec, has_cache_volume: bool) -> tuple[list[Object], list[Object]]:
    """Build the volumes and the mounts for a `pvc://` model's files. Both are empty for any other model."""
    if not isinstance(spec.reference, ClaimReference):
        return [], []
    mount = {"name": _SOURCE_VOLUME, "mountPath": names.CLAIM_FOLDER, "readOnly": True}
    if has_cache_volume and spec.storage and spec.storage.claim_name == spec.reference.claim:
        # Reuse the cache's volume: a pod that lists one claim twice never starts.
        return [], [mount | {"name": CACHE_VOLUME}]
    claim = {"claimName": spec.reference.claim, "readOnly": True}
    return [{"name": _SOURCE_VOLUME, "persistentVolumeClaim": claim}], [mount]
