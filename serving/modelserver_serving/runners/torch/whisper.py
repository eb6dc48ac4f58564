"""Transcribes with a Whisper model, by the same search as transformers' own pipeline."""

from bisect import bisect_right
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from modelserver_core.sizing.speech import BEAMS
from modelserver_serving.runners.audio import SAMPLE_RATE, decode_audio
from modelserver_serving.runners.interface import InvalidInputError, Pause
from modelserver_serving.runners.torch.spectrogram import log_mel_spectrogram
from modelserver_serving.runners.torch.tokenizer import TransformersTokenizer
from modelserver_serving.runners.torch.whisper_window import FRAMES_PER_SECOND, WINDOW_FRAMES, Window
from modelserver_serving.runners.transcript import Segment, SpeechOptions, Transcript, Word

# With its marker, a prompt may take half of the decoder's 448 positions.
_MAX_PROMPT_TOKENS = 223


class WhisperTranscriber:
    """The `Transcriber` for transformers."""

    def __init__(self, model: Any, tokenizer: TransformersTokenizer, extractor: Any) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._extractor = extractor
        self._is_multilingual = bool(getattr(model.generation_config, "is_multilingual", False))
        model._reorder_cache = _reorder_beams

    @torch.inference_mode()
    def transcribe(self, path: Path, options: SpeechOptions, pause: Pause) -> Transcript:
        language = self._check_language(options)
        samples = decode_audio(path, pause)
        seconds = len(samples) / SAMPLE_RATE
        features = log_mel_spectrogram(samples, self._extractor, self._model.dtype, pause).to(self._model.device)
        del samples
        language = language or self._detect_language(features)
        task = "translate" if options.translates else "transcribe"
        segments = self._search(features, seconds, language, task, options, pause)

        words: list[Word] = []
        if options.with_scores or options.with_words:
            names = ["startoftranscript", language, task] if self._is_multilingual else ["startoftranscript"]
            start_tokens = self._tokenizer.encode("".join(f"<|{name}|>" for name in names), add_special=False)
            for seek, run in groupby(segments, lambda segment: segment.seek):
                pause()
                window = Window(self._model, self._tokenizer, features[..., seek:], start_tokens, list(run))
                window.score()
                words += (
                    window.align_words("english" if options.translates else LANGUAGES[language])
                    if options.with_words
                    else []
                )
        text = self._text([token for segment in segments for token in segment.tokens])
        return Transcript(text.strip(), LANGUAGES[language], seconds, segments, words)

    def _check_language(self, options: SpeechOptions) -> str:
        """Return the spoken language's code, or nothing if it must be detected."""
        name = options.language.strip().lower()
        # Browsers name a region too, as in en-US.
        code = TO_LANGUAGE_CODE.get(name) or name.replace("_", "-").partition("-")[0]
        if not self._is_multilingual:
            if code not in ("", "en"):
                raise InvalidInputError("This model knows only English.", "unsupported_language")
            return "en"
        if code and f"<|{code}|>" not in self._model.generation_config.lang_to_id:
            message = "`language` must be the ISO 639-1 code of a language that the model knows, such as en or de."
            raise InvalidInputError(message, "unsupported_language")
        return code

    def _detect_language(self, features: Tensor) -> str:
        return self._tokenizer.decode(self._model.detect_language(features).tolist()).strip("<|>")

    def _search(
        self, features: Tensor, seconds: float, language: str, task: str, options: SpeechOptions, pause: Pause
    ) -> list[Segment]:
        settings: dict[str, Any] = {"language": language, "task": task} if self._is_multilingual else {}
        if options.prompt.strip():
            prompt = self._tokenizer.encode_plain(" " + options.prompt.strip())[-_MAX_PROMPT_TOKENS:]
            marker = self._tokenizer.encode("<|startofprev|>", add_special=False)
            settings["prompt_ids"] = torch.tensor(marker + prompt, device=features.device)
        seeks: list[int] = []

        def begin_window(progress: Tensor) -> None:
            seeks.append(int(progress[0, 0]))
            pause()

        output = self._model.generate(
            features,
            # Longer audio needs them to know where the next window starts.
            return_timestamps=options.with_timestamps or features.shape[-1] > WINDOW_FRAMES,
            return_segments=True,
            temperature=options.temperature,
            num_beams=BEAMS,
            max_length=self._model.config.max_target_positions,
            monitor_progress=begin_window,
            **settings,
        )
        segments: list[Segment] = []
        for found in output["segments"][0]:
            tokens = found["tokens"].tolist()
            start, end = (round(min(float(found[name]), seconds), 2) for name in ("start", "end"))
            seek = seeks[bisect_right(seeks, round(float(found["start"]) * FRAMES_PER_SECOND)) - 1]
            if text := self._text(tokens):
                segments.append(Segment(len(segments), seek, start, end, text, tokens, options.temperature))
        return segments

    def _text(self, tokens: list[int]) -> str:
        """Decode tokens, without the control tokens and timestamps that follow the end token in the vocabulary."""
        end_token = self._tokenizer.inner.eos_token_id
        return self._tokenizer.decode([token for token in tokens if token < end_token])


def _reorder_beams(cache: Any, order: Tensor) -> Any:
    """All beams hear the same audio. Reordering its keys and values too would take nearly half of the time."""
    cache.self_attention_cache.reorder_cache(order)
    return cache
