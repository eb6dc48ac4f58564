"""The time that Whisper takes behind the server, against transformers' pipeline, and what an hour of audio costs."""

import time
from typing import Any

import openai

from benchmarks import report
from benchmarks.servers import OURS, serving, started, weights_of
from tests.support.audio import RATE, WHISPER, audio_file
from tests.support.audio import speech as recording

_COMPARED_SECONDS = 120
_LONG_SECONDS = 3600


def speech() -> str:
    import transformers  # Late, since it takes seconds and no other part needs it.

    samples = recording(_COMPARED_SECONDS)
    folder = str(weights_of({"model": WHISPER}))
    pipeline: Any = transformers.pipeline("automatic-speech-recognition", folder, device="cpu")
    began = time.perf_counter()
    expected = pipeline({"raw": samples, "sampling_rate": RATE}, return_timestamps=True)["text"].strip()
    rows = [("transformers' pipeline", _COMPARED_SECONDS, f"{time.perf_counter() - began:.0f}", len(expected), "")]

    files = {_COMPARED_SECONDS: audio_file(samples), _LONG_SECONDS: audio_file(recording(_LONG_SECONDS), "mp3", "mp3")}
    for seconds, file in files.items():
        with started(serving(OURS, {"model": WHISPER})) as server:
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", timeout=None)
            began = time.perf_counter()
            text = client.audio.transcriptions.create(model="whisper", file=("audio", file)).text
            taken = time.perf_counter() - began
        if seconds == _COMPARED_SECONDS and text != expected:
            raise RuntimeError(f"The text is not the pipeline's:\n{text}\n{expected}")
        rows.append((OURS, seconds, f"{taken:.0f}", len(text), f"{server.peak_bytes / 1e6:.0f}"))
    return report.table(("transcribed by", "audio, s", "time, s", "characters", "peak MB"), rows)
