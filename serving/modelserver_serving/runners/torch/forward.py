"""Calls a model on chunks that are laid end to end, each with its own adapter, images and positions."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from modelserver_serving.runners.interface import Chunk
from modelserver_serving.runners.torch.adapters import adapters_applied

if TYPE_CHECKING:  # Only a model with images loads Pillow.
    from modelserver_serving.runners.torch.projector import TransformersProjector


def forward(model: Any, projector: "TransformersProjector | None", chunks: Sequence[Chunk], **options: Any) -> Any:
    """Return the model's output. `options` are passed on to it."""
    tokens = np.array([[token for chunk in chunks for token in chunk.tokens]], np.int64)
    with contextlib.ExitStack() as stack:
        stack.enter_context(adapters_applied(chunks))
        if projector and any(chunk.images for chunk in chunks):
            tokens[tokens < 0] = projector.image_token
            stack.enter_context(projector.inserting(chunks))
        return model(input_ids=torch.from_numpy(tokens).to(model.device), **options)


def position_ids(chunks: Sequence[Chunk]) -> Tensor:
    """Return the tokens' positions as (1, tokens) or, if any lie on a grid, as (3, 1, tokens)."""
    counted = [np.arange(chunk.start, chunk.start + len(chunk.tokens)) for chunk in chunks]
    if all(chunk.positions is None for chunk in chunks):
        return torch.from_numpy(np.concatenate(counted))[None]
    grids = [
        np.tile(own, (3, 1)) if chunk.positions is None else chunk.positions.T
        for chunk, own in zip(chunks, counted, strict=True)
    ]
    return torch.from_numpy(np.concatenate(grids, axis=1, dtype=np.int64))[:, None]
