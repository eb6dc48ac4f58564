"""The informer cache: the latest known version of each watched object. Reading it costs the API server nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from modelserver_core import names
from modelserver_core.kube.objects import Object, ObjectRef, ref_of, resource_version

ChangeHandler = Callable[[Object | None, Object | None], None]
"""Called with an object as it was cached and as it is now. The first is None if it is new, the second if it is gone."""

_LabelKey = tuple[str, str, str]
"""A kind, a namespace and a value of the name label."""


class Version(NamedTuple):
    """Identifies one state of one object."""

    uid: str
    resource_version: int


class _Entry(NamedTuple):
    version: Version
    label: str
    encoded: bytes
    """As dictionaries, a large fleet would take several times the memory, and slow down garbage collections."""

    def decode(self) -> Object:
        item: Object = msgspec.json.decode(self.encoded)
        return item


class InformerCache:
    """Holds objects by kind, namespace and name, with an index on the name label. Each read gives a new copy.

    `transform` returns the part of an object that is worth its memory, which must include the kind and the metadata
    that identifies it. `on_change` still gets the new object whole.
    """

    def __init__(self, on_change: ChangeHandler, transform: Callable[[Object], Object] = lambda item: item) -> None:
        self._on_change = on_change
        self._transform = transform
        self._entries: dict[ObjectRef, _Entry] = {}
        self._names_by_label: defaultdict[_LabelKey, set[str]] = defaultdict(set)

    def get(self, kind: str, namespace: str, name: str) -> Object | None:
        entry = self._entries.get(ObjectRef(kind, namespace, name))
        return entry.decode() if entry else None

    def with_label(self, kind: str, namespace: str, *values: str) -> list[Object]:
        """Return the objects whose name label has one of these values, sorted by name."""
        found: list[str] = []
        for value in values:
            found += self._names_by_label.get((kind, namespace, value), ())
        return [self._entries[ObjectRef(kind, namespace, name)].decode() for name in sorted(found)]

    def all(self, kind: str) -> Iterator[Object]:
        return (entry.decode() for ref, entry in self._entries.items() if ref.kind == kind)

    def version_of(self, ref: ObjectRef) -> Version | None:
        entry = self._entries.get(ref)
        return entry.version if entry else None

    def versions(self, kind: str, namespace: str) -> dict[ObjectRef, Version]:
        """Return the version of each object of a kind. No namespace means the whole cluster."""
        entries = self._entries.items()
        return {ref: entry.version for ref, entry in entries if ref.kind == kind and namespace in ("", ref.namespace)}

    def put(self, item: Object) -> None:
        """Store an object if it is newer than the cached one.

        The reply to a write and the watch event for that write can arrive in either order.
        """
        cached = self.version_of(ref_of(item))
        if cached is None or resource_version(item) > cached.resource_version:
            self.replace(item)

    def replace(self, item: Object) -> None:
        """Store an object, whatever the cached one's version."""
        ref = ref_of(item)
        old = self._pop(ref) if ref in self._entries else None
        kept = self._transform(item)
        label = kept["metadata"].get("labels", {}).get(names.NAME_LABEL, "")
        version = Version(item["metadata"]["uid"], resource_version(item))
        self._entries[ref] = _Entry(version, label, msgspec.json.encode(kept))
        self._names_by_label[ref.kind, ref.namespace, label].add(ref.name)
        self._on_change(old, item)

    def remove(self, item: Object) -> None:
        """Forget an object, unless another one has taken its name since."""
        self.forget(ref_of(item), item["metadata"]["uid"])

    def forget(self, ref: ObjectRef, uid: str) -> None:
        """Like `remove`, for an object that is known only by name and uid."""
        cached = self.version_of(ref)
        if cached and cached.uid == uid:
            self._on_change(self._pop(ref), None)

    def _pop(self, ref: ObjectRef) -> Object:
        entry = self._entries.pop(ref)
        key = ref.kind, ref.namespace, entry.label
        self._names_by_label[key].discard(ref.name)
        if not self._names_by_label[key]:
            del self._names_by_label[key]
        return entry.decode()
