"""The part of the spec that concerns images in requests."""

from typing import Annotated

from pydantic import Field

from modelserver_core.spec.schema import Schema

_HOST_PATTERN = r"^(\*|((\*\.)?[A-Za-z0-9_][A-Za-z0-9_.-]*|\[[0-9A-Fa-f:]+\])(:[0-9]{1,5})?)$"


class Images(Schema):
    """Settings for images in requests."""

    enabled: bool = True
    """Whether a model that can read images does so. If false, its image encoder is not loaded. Default: true."""
    allowed_hosts: list[Annotated[str, Field(max_length=260, pattern=_HOST_PATTERN)]] = Field(
        default_factory=list, max_length=256
    )
    """The hosts from which an image's http(s) address may be fetched: `cdn.example.com`, `minio:9000`,
    `*.example.com`, or `*` for any host with a public address. Default: none, so images must be sent in the request."""
    max_pixels: int = Field(default=2048 * 2048, ge=32 * 32, le=4096 * 4096)
    """A larger image is scaled down to this many pixels before the model's own preprocessing. Default: 4194304."""
