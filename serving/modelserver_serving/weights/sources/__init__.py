"""The places that weights come from.

A new source is a module with an `open_source`, a line in `_MODULES`, and its folder in the cache's `_ENTRY_PATTERNS`.
"""

import importlib

from modelserver_core.spec import reference
from modelserver_core.spec.resource import Spec
from modelserver_serving.weights.errors import reject_malformed, source_changed
from modelserver_serving.weights.sources.source import Source

# Modules are listed by name, so that only the one in use is imported.
_MODULES = {
    reference.HubReference: "hub",
    reference.UrlReference: "url",
    reference.S3Reference: "s3",
    reference.GcsReference: "gcs",
    reference.AzureReference: "azure",
    reference.ImageReference: "oci",
    reference.ClaimReference: "local",
    reference.PathReference: "local",
}


def open_source(spec: Spec, pin: str | None) -> Source:
    """Open the source that spec.model names. Raises SourceChanged if it no longer has the revision `pin`."""
    module = importlib.import_module(f"{__name__}.{_MODULES[type(spec.reference)]}")
    with reject_malformed(f"The answer for {spec.reference}"):
        source: Source = module.open_source(spec, spec.reference, pin)
    if pin and source.pin != pin:
        raise source_changed(spec.reference)
    return source
