"""Real speech, and files of it in the formats that people have."""

import functools
import io

import av
import numpy as np

from tests.support.vision import media_file

WHISPER = "hf://openai/whisper-tiny"
RATE = 16_000


@functools.cache
def _recording():
    resampler = av.AudioResampler("flt", "mono", RATE)
    with av.open(media_file("test-2.mp3")) as container:
        frames = [part for frame in container.decode(audio=0) for part in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def speech(seconds=None):
    """Return the samples of a voice that reads a newspaper's front page out, cut or repeated to that length."""
    return _recording().copy() if seconds is None else np.resize(_recording(), seconds * RATE)


def audio_file(samples, container="wav", codec="pcm_f32le", rate=RATE, layout="mono"):
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        for start in range(0, len(samples), RATE):
            frame = av.AudioFrame.from_ndarray(samples[None, start : start + RATE], "flt", "mono")
            frame.sample_rate, frame.pts = RATE, start
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()
