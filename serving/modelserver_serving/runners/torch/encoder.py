"""Embedding and reranking on transformers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from modelserver_core.spec.resource import Pooling
from modelserver_core.spec.status import ModelServerError
from modelserver_serving.runners.interface import Floats, Passage
from modelserver_serving.runners.sentence_model import read_json
from modelserver_serving.runners.torch.tokenizer import TransformersTokenizer

# A table, since the repository names the class and must not get to choose any importable one.
_ACTIVATIONS = {"Identity": nn.Identity, "Tanh": nn.Tanh, "ReLU": nn.ReLU, "GELU": nn.GELU}


class TransformersEncoder:
    """The `Encoder` for transformers. Without `pooling`, the model is a classifier and its logits are the result."""

    def __init__(
        self,
        model: Any,
        tokenizer: TransformersTokenizer,
        context_length: int,
        pooling: Pooling | None,
        projections: Sequence[Path] = (),
    ) -> None:
        self.context_length = context_length
        self._model = model
        self._tokenizer = tokenizer
        self._pooling = pooling
        self._projection = nn.Sequential(*map(_load_dense_layer, projections)).to(model.device)
        self._pad_token = getattr(model.config, "pad_token_id", None) or 0

    def tokenize(self, text: str, second: str | None, cut_at: int | None) -> Passage:
        with self._tokenizer.lock:
            encoded = self._tokenizer.inner(
                [text],
                None if second is None else [second],
                truncation=cut_at is not None,
                max_length=cut_at,
                split_special_tokens=True,
                verbose=False,
            )
        token_types = encoded.get("token_type_ids", [[]])[0]
        second_start = token_types.index(1) if 1 in token_types else None
        return Passage(encoded["input_ids"][0], second_start)

    @torch.inference_mode()
    def run(self, passages: Sequence[Passage]) -> Floats:
        device = self._model.device
        longest = max(len(passage.tokens) for passage in passages)
        lengths = torch.tensor([len(passage.tokens) for passage in passages], device=device)
        positions = torch.arange(longest, device=device)
        mask = positions < lengths[:, None]
        padded = [passage.tokens + [self._pad_token] * (longest - len(passage.tokens)) for passage in passages]
        inputs = {"input_ids": torch.tensor(padded, device=device), "attention_mask": mask.long()}
        if any(passage.second_start for passage in passages):
            second_starts = torch.tensor([passage.second_start or longest for passage in passages], device=device)
            inputs["token_type_ids"] = ((positions >= second_starts[:, None]) & mask).long()
        output = self._model(**inputs)
        if self._pooling is None:
            result: Tensor = output.logits.float()
        else:
            result = self._projection(_pool(output.last_hidden_state.float(), self._pooling, mask, lengths))
        return result.cpu().numpy()


def _pool(vectors: Tensor, pooling: Pooling, mask: Tensor, lengths: Tensor) -> Tensor:
    """Reduce each passage's token vectors to one."""
    if pooling == "mean":
        return (vectors * mask[..., None]).sum(1) / lengths[:, None]
    if pooling == "cls":
        return vectors[:, 0]
    return vectors[torch.arange(len(vectors)), lengths - 1]


def _load_dense_layer(folder: Path) -> nn.Module:
    settings = read_json(folder / "config.json")
    activation = settings["activation_function"].rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise ModelServerError(
            "UnsupportedArchitecture", f"The activation {activation} after pooling is not supported."
        )
    linear = nn.Linear(settings["in_features"], settings["out_features"], settings["bias"])
    weights = load_file(folder / "model.safetensors")
    linear.load_state_dict({name.removeprefix("linear."): tensor for name, tensor in weights.items()})
    return nn.Sequential(linear, _ACTIVATIONS[activation]())
