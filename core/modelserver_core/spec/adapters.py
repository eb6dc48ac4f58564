"""The part of the spec that lists LoRA adapters."""

from pydantic import Field, field_validator

from modelserver_core.spec.reference import REFERENCE_PATTERN, Reference, parse_reference
from modelserver_core.spec.schema import Schema

MAX_ADAPTERS = 64
ADAPTER_NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.:-]*$"


class Adapter(Schema):
    """A LoRA adapter of the model."""

    name: str = Field(max_length=128, pattern=ADAPTER_NAME_PATTERN)
    """The name by which a request's `model` selects the adapter."""
    model: str = Field(max_length=4096, json_schema_extra={"pattern": REFERENCE_PATTERN})
    """Where the adapter is, in any form that `spec.model` takes: a folder with PEFT's `adapter_config.json` and
    `adapter_model.safetensors`, or a GGUF file. It is downloaded with the credentials in `download.secretRef`."""

    @field_validator("model")
    @classmethod
    def _check_reference(cls, model: str) -> str:
        parse_reference(model)
        return model

    @property
    def reference(self) -> Reference:
        """`model`, parsed."""
        return parse_reference(self.model)
