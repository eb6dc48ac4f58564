"""How a new pod takes the weights from a sibling: a ready pod of the same model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from pydantic import BaseModel, Field

from modelserver_core.protocol.internal import HEADER_PREFIX
from modelserver_core.spec.resource import Runtime

LISTING_PATH: Final = "/internal/weights"
"""On a pod: its `Listing`, if it serves the weights with the cache key in the query's `key`."""
FILE_PATH: Final = "/internal/weights/file"
"""On a pod: the listed file with the digest in the query's `sha256`."""
TOKEN_HEADER: Final = f"{HEADER_PREFIX}sibling"
"""On those requests: the token that only the model's pods have. A gateway refuses the header, and so wakes nothing."""


class ListedFile(BaseModel):
    size: int = Field(ge=0)
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")


class Listing(BaseModel):
    """The files that a pod serves its model from. All names are relative paths."""

    backend: Runtime
    files: dict[str, ListedFile]
    path: str
    source: str | None = None
    projector: str | None = None
    has_sought_projector: bool | None = None


@dataclass(frozen=True)
class Siblings:
    """How to reach a model's ready pods."""

    url: str
    token: str = field(repr=False)


@dataclass(frozen=True)
class SharedWeights:
    """What a pod offers its siblings."""

    token: str = field(repr=False)
    key: str
    listing: Listing
    paths_by_digest: dict[str, Path]
