"""A model's image encoder on transformers.

Each family merges images into a prompt in its own way, but all then call their text model with embeddings. So an image
is encoded by running the model up to that call, and a later step puts the embeddings back in at the same place.
"""

import contextlib
import inspect
import threading
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from modelserver_serving.runners.image_span import ImageLayout, ImageSpan
from modelserver_serving.runners.interface import Bytes, Chunk, EncodedSpan, InvalidInputError, Pause, Positions

# Qwen3-VL also adds parts of the image to the outputs of its first layers. They are kept beside the embeddings.
_LAYER_INPUTS = "deepstack_visual_embeds"
_LAYER_INPUTS_MASK = "visual_pos_masks"


class _TextModelReachedError(Exception):
    """Ends a forward pass. Its argument is what the text model was called with."""


class TransformersProjector:
    """The `Projector` for transformers."""

    def __init__(self, model: Any, processor: Any) -> None:
        self.image_token: int = model.config.image_token_id
        self.bidirectional_layers = _bidirectional_layers(model.config)
        """The kinds of layer in which an image's tokens also attend to its later ones."""
        self.needs_whole_spans = bool(self.bidirectional_layers)
        self._model = model
        self._processor = processor
        self._placeholder = _find_placeholder(processor)
        self._text_model = model.get_decoder()
        text_modules = {*self._text_model.modules(), model.get_output_embeddings()}
        self._encoder_layers = [
            module for module in model.modules() if isinstance(module, nn.Linear) and module not in text_modules
        ]

    def prepare(self, pixels: Bytes) -> "_PreparedImage":
        try:
            inputs = self._processor(
                text=[self._placeholder],
                images=[[Image.fromarray(pixels)]],
                add_special_tokens=False,
                return_tensors="pt",
            )
        except ValueError as error:
            height, width, _ = pixels.shape
            message = f"This model cannot read an image of {width}x{height} pixels: {error}"
            raise InvalidInputError(message, "invalid_image") from None
        prepared = _PreparedImage(self, inputs)
        grid = self._grid_positions(inputs)
        start = 0
        for is_image, run in groupby(inputs["input_ids"][0].tolist(), lambda token: token == self.image_token):
            tokens = list(run)
            if is_image:
                prepared.add_span(start, len(tokens), grid)
            else:
                prepared.layout.append(self._processor.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
            start += len(tokens)
        return prepared

    @torch.inference_mode()
    def embed(self, inputs: Any, pause: Pause) -> Tensor:
        """Return a row for each of the image tokens among the processor's `inputs`."""
        encoding_thread = threading.current_thread()

        def stop(_module: nn.Module, _arguments: object, options: dict[str, Any]) -> None:
            if threading.current_thread() is encoding_thread:  # Steps run meanwhile.
                raise _TextModelReachedError(options)

        inputs = inputs.to(self._model.device, self._model.dtype)
        tokens = inputs["input_ids"]
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(self._text_model.register_forward_pre_hook(stop, with_kwargs=True))
            for layer in self._encoder_layers:
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_: pause()))
            try:
                # Given positions keep a model with M-RoPE from remembering this image's for later steps.
                self._model(**inputs, position_ids=torch.arange(tokens.shape[1])[None].to(tokens), use_cache=False)
            except _TextModelReachedError as reached:
                [options] = reached.args
        embeddings = options["inputs_embeds"][0, tokens[0] == self.image_token]
        return torch.cat([embeddings, *(options.get(_LAYER_INPUTS) or [])], dim=1)

    @contextlib.contextmanager
    def inserting(self, chunks: Sequence[Chunk]) -> Iterator[None]:
        """Put the chunks' embeddings in place of their image tokens while the model computes them, laid end to end."""
        is_image = torch.tensor([token < 0 for chunk in chunks for token in chunk.tokens])
        rows = torch.from_numpy(np.concatenate([rows.embeddings for chunk in chunks for rows in chunk.images]))

        def insert(_module: nn.Module, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            inputs = options["inputs_embeds"]
            embeddings, *layer_inputs = rows.to(inputs).split(inputs.shape[-1], dim=1)
            inputs[0, is_image] = embeddings
            if layer_inputs:
                options = options | {_LAYER_INPUTS: layer_inputs, _LAYER_INPUTS_MASK: is_image[None]}
            return arguments, options

        with self._text_model.register_forward_pre_hook(insert, with_kwargs=True):
            yield

    def _grid_positions(self, inputs: Any) -> Positions | None:
        compute = getattr(self._model.base_model, "get_rope_index", None)
        if compute is None:
            return None
        positions, _ = compute(
            **{name: inputs[name] for name in inspect.signature(compute).parameters if name in inputs}
        )
        grid: Positions = positions[:, 0].T.int().numpy()
        return grid


class _PreparedImage:
    """The processor's output for one image."""

    def __init__(self, projector: TransformersProjector, inputs: Any) -> None:
        self.layout: ImageLayout = []
        self._projector = projector
        self._inputs = inputs
        self._spans: list[tuple[int, Positions | None]] = []

    def add_span(self, start: int, length: int, grid: Positions | None) -> None:
        positions = None if grid is None else grid[start : start + length] - grid[start, 0]
        self.layout.append(ImageSpan(length, length if positions is None else int(positions.max()) + 1))
        self._spans.append((length, positions))

    def encode(self, pause: Pause) -> list[EncodedSpan]:
        rows = self._projector.embed(self._inputs, pause).float().cpu()
        parts = rows.split([length for length, _ in self._spans])
        return [EncodedSpan(part.numpy(), positions) for part, (_, positions) in zip(parts, self._spans, strict=True)]


def _find_placeholder(processor: Any) -> str:
    """Return what the model's chat template writes for an image, which may have tokens around the image's own."""
    if processor.chat_template:
        content = [{"type": "text", "text": "BEFORE"}, {"type": "image"}, {"type": "text", "text": "AFTER"}]
        prompt: str = processor.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
        between = prompt.partition("BEFORE")[2].partition("AFTER")[0]
        if between.strip():
            return between
    return str(processor.image_token)


def _bidirectional_layers(config: Any) -> tuple[str, ...]:
    if config.model_type == "gemma3":
        return ("full_attention", "sliding_attention")
    if getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision":
        return ("sliding_attention",)
    return ()
