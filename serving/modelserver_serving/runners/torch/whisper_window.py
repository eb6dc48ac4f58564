"""A second pass over one window of a finished transcript, which gives its scores and the times of its words."""

import contextlib
import zlib
from itertools import accumulate
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor
from transformers.models.whisper.generation_whisper import _dynamic_time_warping, _median_filter
from transformers.models.whisper.tokenization_whisper import _combine_tokens_into_words

from modelserver_serving.runners.torch.tokenizer import TransformersTokenizer
from modelserver_serving.runners.transcript import Segment, Word

FRAMES_PER_SECOND: Final = 100
WINDOW_FRAMES: Final = 30 * FRAMES_PER_SECOND

_POSITIONS_PER_SECOND = 50


class Window:
    """The segments that the model heard in the first 30 s of `features`."""

    def __init__(
        self,
        model: Any,
        tokenizer: TransformersTokenizer,
        features: Tensor,
        start_tokens: list[int],
        segments: list[Segment],
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._start_tokens = start_tokens
        self._segments = segments
        features = features[..., :WINDOW_FRAMES]
        self._encoded = model.get_encoder()(torch.nn.functional.pad(features, (0, WINDOW_FRAMES - features.shape[-1])))

    def score(self) -> None:
        """Fill in the segments' scores, which are the same for all in one window."""
        tokens = [token for segment in self._segments for token in segment.tokens]
        logprobs = self._decode(self._start_tokens + tokens).float().log_softmax(-1)
        chosen = logprobs[len(self._start_tokens) - 1 : -1][range(len(tokens)), tokens]
        no_speech_token = self._model.generation_config.no_timestamps_token_id - 1
        text = "".join(segment.text for segment in self._segments).encode()
        for segment in self._segments:
            segment.avg_logprob = float(chosen.mean())
            segment.no_speech_prob = float(logprobs[0, no_speech_token].exp())
            segment.compression_ratio = len(text) / len(zlib.compress(text))

    def align_words(self, language: str) -> list[Word]:
        """Time each word by where the model's alignment heads listen while it writes that word."""
        end_token = self._tokenizer.inner.eos_token_id
        tokens = [token for segment in self._segments for token in segment.tokens if token < end_token]
        start_tokens = [*self._start_tokens, self._model.generation_config.no_timestamps_token_id]
        offset = self._segments[0].seek / FRAMES_PER_SECOND
        positions = max(2, round((self._segments[-1].end - offset) * _POSITIONS_PER_SECOND))

        # The row before a token is the one that predicts it, and the last row predicts the end.
        weights = self._cross_attention(start_tokens + tokens, positions)[:, len(start_tokens) - 1 :]
        weights = (weights - weights.mean(1, keepdim=True)) / weights.std(1, keepdim=True, correction=0).clamp(min=1e-9)
        matrix = _median_filter(weights[None], self._model.config.median_filter_width)[0].mean(0)
        rows, columns = _dynamic_time_warping(-matrix.double().cpu().numpy())
        times = offset + columns[np.diff(rows, prepend=-1) > 0] / _POSITIONS_PER_SECOND

        with self._tokenizer.lock:
            words, word_tokens, _ = _combine_tokens_into_words(self._tokenizer.inner, tokens, language)
        bounds = [round(float(times[index]), 2) for index in accumulate(map(len, word_tokens), initial=0)]
        return [Word(word.strip(), bounds[number], bounds[number + 1]) for number, word in enumerate(words)]

    def _decode(self, tokens: list[int]) -> Tensor:
        ids = torch.tensor([tokens], device=self._model.device)
        logits: Tensor = self._model(encoder_outputs=self._encoded, decoder_input_ids=ids, use_cache=False).logits[0]
        return logits

    def _cross_attention(self, tokens: list[int], positions: int) -> Tensor:
        """Return the alignment heads' weights as (heads, tokens, positions). All heads' would take a gigabyte."""
        attentions = [layer.encoder_attn for layer in self._model.get_decoder().layers]
        queries: dict[torch.nn.Module, Tensor] = {}
        with contextlib.ExitStack() as hooks:
            for attention in attentions:
                hooks.enter_context(
                    attention.q_proj.register_forward_hook(lambda layer, _, output: queries.update({layer: output}))
                )
            self._decode(tokens)
        weights = []
        for layer, head in self._alignment_heads():
            attention = attentions[layer]
            own = slice(head * attention.head_dim, (head + 1) * attention.head_dim)
            keys = self._encoded.last_hidden_state[0, :positions] @ attention.k_proj.weight[own].T
            weights.append((queries[attention.q_proj][0, :, own] @ keys.T * attention.scaling).float().softmax(-1))
        return torch.stack(weights)

    def _alignment_heads(self) -> list[tuple[int, int]]:
        config = self._model.config
        # A model that names none aligns best in the heads of its last layers.
        last_layers = range(max(0, config.decoder_layers - 2), config.decoder_layers)
        fallback = [(layer, head) for layer in last_layers for head in range(config.decoder_attention_heads)]
        return getattr(self._model.generation_config, "alignment_heads", None) or fallback
