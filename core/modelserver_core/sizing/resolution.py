"""What the resolve Job learns about a model without downloading it.

The operator stores this in a ControllerRevision. It is untrusted input, so every number has bounds.
"""

from typing import Annotated

from pydantic import ConfigDict, Field

from modelserver_core.spec.resource import Task
from modelserver_core.spec.schema import Schema
from modelserver_core.spec.status import ModelServerError, Problem, Resolved

Amount = Annotated[int, Field(ge=0, le=2**50)]
Dimension = Annotated[int, Field(ge=0, le=2**31)]


class _Stored(Schema):
    """A record that another release may have written, so unknown fields are ignored."""

    model_config = ConfigDict(validate_by_name=True, extra="ignore")


class Architecture(_Stored):
    """A model's dimensions, from its headers. Zero means that the headers do not give the value."""

    generates: bool = True
    """True for a text generator, false for any other model."""
    transcribes: bool = False
    """True for a speech model."""
    trained_context: Dimension = 0
    usual_context: Dimension = 0
    """The length to which an embedding model's authors truncate its input."""
    vocabulary_size: Dimension = 0
    layers: Dimension = 0
    width: Dimension = 0
    """The hidden size."""
    feed_forward_width: Dimension = 0
    """The inner size of a feed-forward block, or of an expert."""
    heads: Dimension = 0
    """The number of attention heads."""
    has_window: bool = False
    """Whether the model uses sliding-window attention."""
    token_values: Dimension = 0
    """How many numbers the KV cache holds for one token, over all layers."""
    window_tokens: Dimension = 0
    """The length of the sliding window, if llama.cpp can keep a windowed cache for this model."""
    window_values: Dimension = 0
    """How many of `token_values` are in sliding-window layers."""
    state_values: Dimension = 0
    """How many numbers one sequence's recurrent state holds."""


class ImageEncoder(_Stored):
    """The dimensions of a vision model's image encoder, from its headers."""

    width: Dimension = 0
    layers: Dimension = 0
    patch_size: Dimension = 0
    """The side of one patch, in pixels."""
    tile_size: Dimension = 0
    """The side of a tile, if an image is encoded in tiles of one size."""
    file_bytes: Amount = 0
    """The size of its own GGUF file, if it comes as one."""


class Resolution(_Stored):
    """The resolve Job's report: the weights' pinned version, the model's sizes, and the Job's node."""

    resolved: Resolved
    architecture: Architecture
    image_encoder: ImageEncoder | None = None
    download_bytes: Amount = 0
    """The disk that the download takes, archives included. Zero for files that are used in place."""
    file_bytes: Amount
    """The size of the weights as their source stores them."""
    parameters: Amount = 0
    """The number of weights. Known only for safetensors."""
    mxfp4_parameters: Amount = 0
    """How many of those weights are stored as MXFP4."""
    is_quantized: bool = False
    """Whether the safetensors are quantized. transformers unpacks such weights to half precision."""
    largest_tensor: Amount = 0
    """The number of weights in the largest tensor. Known only for safetensors."""
    converts: bool = False
    """Whether the weights must be converted to GGUF."""
    parts: int = Field(default=1, ge=1, le=999)
    """The number of files of a split GGUF model."""
    node_cores: int = Field(ge=1, le=2**16)
    node_has_bfloat16: bool = False
    own_task: Task | None = None
    """What `task: auto` is expected to find."""
    refused_tasks: dict[str, Problem] = Field(default_factory=dict, max_length=4)
    """For each value of `spec.task` that is certain to fail, the reason. The task can change without a new Job."""

    def generates(self, task: str) -> bool:
        """Return whether the model generates text under a spec with this `task`."""
        return self.architecture.generates if task == "auto" else task == "generate"

    def check_task(self, task: str) -> None:
        """Raise ModelServerError if the model cannot serve this value of `spec.task`."""
        if problem := self.refused_tasks.get(task):
            raise ModelServerError(problem.reason, problem.message)


def task_of_class(name: str) -> Task:
    """Return the task of the transformers class called `name`.

    The resolve Job sizes the pod by this, and the engine loads the model by it, so the two agree.
    """
    if name == "WhisperForConditionalGeneration":
        return "transcribe"
    if name.endswith("ForSequenceClassification"):
        return "rerank"
    is_encoder = name.endswith(("Model", "ForMaskedLM")) and not name.endswith("LMHeadModel")
    return "embed" if is_encoder else "generate"
