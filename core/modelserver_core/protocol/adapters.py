"""How a pod learns which adapters to serve, and reports how far it is with them.

The operator writes an `AdapterList` into a ConfigMap. The pod's `sync-adapters` container fetches each entry, and
leaves `FetchedAdapters` in a file. The server loads those, and tells the operator in an `AdapterReport`.

Programs of different releases read all three, so no key may change its spelling.
"""

import hashlib
import json
from typing import Annotated, Final, Literal

from pydantic import BaseModel, Field

from modelserver_core.spec.adapters import MAX_ADAPTERS, Adapter
from modelserver_core.spec.status import Problem

ADAPTERS_PATH: Final = "/internal/adapters"
"""On a pod: its `AdapterReport`."""

NAME_IN_USE: Final = Problem.of("NameInUse", "The model itself has this name: give the adapter another.")

Pin = Annotated[str, Field(pattern=r"^(sha256:[0-9a-f]{64}|[0-9a-f]{40})$")]
"""A commit or a digest."""


class WantedAdapter(BaseModel, frozen=True):
    """One adapter for the pods to serve."""

    id: str
    """It changes whenever the adapter must be looked up again."""
    name: str
    model: str
    pin: Pin | None = None
    """The version that the first pod found, which all others must fetch too."""

    @classmethod
    def of(cls, adapter: Adapter, refresh: str | None = None) -> "WantedAdapter":
        """`refresh` is the value of the ModelServer's annotation."""
        model = adapter.model.strip()
        return cls(id=_short_hash(json.dumps([adapter.name, model, refresh])), name=adapter.name, model=model)


class AdapterList(BaseModel, frozen=True):
    """All the adapters for the pods to serve."""

    adapters: list[WantedAdapter] = []

    @property
    def digest(self) -> str:
        return _short_hash(json.dumps([[adapter.id, adapter.pin] for adapter in self.adapters]))


class FetchedAdapter(BaseModel, frozen=True):
    """The outcome of fetching one adapter: its files, or a problem."""

    id: str
    pin: Pin | None = None
    path: str = ""
    """A GGUF file, or a folder in PEFT's format."""
    digest: str = ""
    """A hash of the files' content."""
    cache_key: str = ""
    problem: Problem | None = None

    def answers(self, wanted: WantedAdapter) -> bool:
        return self.id == wanted.id and wanted.pin in (None, self.pin)


class FetchedAdapters(BaseModel, frozen=True):
    """The outcomes so far."""

    adapters: list[FetchedAdapter] = []

    def find(self, wanted: WantedAdapter) -> FetchedAdapter | None:
        return next((fetched for fetched in self.adapters if fetched.answers(wanted)), None)


class AdapterProgress(BaseModel, frozen=True):
    """How far one pod is with one adapter."""

    id: str
    state: Literal["Loading", "Ready", "Failed"]
    pin: Pin | None = None
    problem: Problem | None = None


class AdapterReport(BaseModel, frozen=True):
    """How far one pod is with all its adapters."""

    list_digest: str
    """The digest of the `AdapterList` that it has seen last."""
    adapters: list[AdapterProgress] = Field(max_length=MAX_ADAPTERS)


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
