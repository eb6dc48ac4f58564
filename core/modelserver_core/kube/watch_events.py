"""What a list-watch loop reports to the informer."""

from dataclasses import dataclass
from typing import NamedTuple

from modelserver_core.kube.objects import Object


class Watch(NamedTuple):
    """Identifies one list-watch loop. An empty namespace means the whole cluster."""

    kind: str
    namespace: str


@dataclass(frozen=True)
class ListStarted:
    """The first page of a list is about to be requested."""

    watch: Watch


@dataclass(frozen=True)
class ListPage:
    """One page of a list has arrived."""

    watch: Watch
    items: list[Object]
    is_last: bool


@dataclass(frozen=True)
class ObjectChanged:
    """An object was added, modified or deleted."""

    watch: Watch
    item: Object
    is_deleted: bool


@dataclass(frozen=True)
class WatchRequested:
    """The watch is about to be opened, or opened again. This shows that the loop of a quiet kind still runs."""

    watch: Watch


WatchEvent = ListStarted | ListPage | ObjectChanged | WatchRequested
