"""What a model can do, as `/v1/models` and Ollama's routes tell it. Pods and the gateway word it in the same way."""

from typing import Literal, NotRequired

from pydantic import BaseModel
from typing_extensions import TypedDict

from modelserver_core.spec.resource import Task


class ModelListFields(TypedDict):
    task: Task
    input_modalities: list[Literal["text", "image", "audio"]]
    context_window: NotRequired[int]
    max_input_tokens: NotRequired[int]


class Description(BaseModel):
    """A model's abilities. Zero and false also stand for what is not known."""

    task: Task
    backend: str
    context_length: int = 0
    reads_images: bool = False
    reasons: bool = False
    fills_in_the_middle: bool = False

    def model_list_fields(self) -> ModelListFields:
        fields: ModelListFields = {
            "task": self.task,
            "input_modalities": ["audio"] if self.task == "transcribe" else ["text"],
        }
        if self.reads_images:
            fields["input_modalities"].append("image")
        if self.context_length:
            min_output_tokens = 1 if self.task == "generate" else 0
            fields["context_window"] = self.context_length
            fields["max_input_tokens"] = self.context_length - min_output_tokens
        return fields
