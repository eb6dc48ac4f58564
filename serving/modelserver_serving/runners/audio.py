"""Decodes an audio file, with FFmpeg's libraries, to the samples that Whisper hears."""

import tempfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import IO, Final

import av
import numpy as np

from modelserver_core.sizing.speech import MAX_AUDIO_SECONDS
from modelserver_serving.runners.interface import Floats, InvalidInputError, Pause

SAMPLE_RATE: Final = 16_000

# FFmpeg's names. Others, such as playlists, would make it open further files and addresses.
_CONTAINERS = "aac,aiff,flac,matroska,mov,mp3,mpeg,ogg,wav"
_SAMPLES_BETWEEN_PAUSES = 120 * SAMPLE_RATE


def decode_audio(path: Path, pause: Pause) -> Floats:
    """Return the first audio track in mono. The samples are in a temporary file, since an hour takes 230 MB."""
    count = 0
    with path.open("rb") as source, tempfile.TemporaryFile() as target:
        try:
            for samples in _resampled(_frames(source)):
                target.write(samples.tobytes())
                if (count + len(samples)) // _SAMPLES_BETWEEN_PAUSES > count // _SAMPLES_BETWEEN_PAUSES:
                    pause()
                count += len(samples)
                if count > MAX_AUDIO_SECONDS * SAMPLE_RATE:
                    message = f"The audio is longer than {MAX_AUDIO_SECONDS // 3600} hours: send it in parts."
                    raise InvalidInputError(message, "audio_too_long")
        except av.FFmpegError:
            raise _invalid("is damaged, or is not a wav, mp3, m4a, mp4, webm, ogg or flac file") from None
        if not count:
            raise _invalid("has no sound in it")
        target.flush()
        return np.memmap(target, np.float32, "r")


def _frames(source: IO[bytes]) -> Iterator[av.AudioFrame]:
    with av.open(source, "r", options={"format_whitelist": _CONTAINERS}, metadata_errors="replace") as container:
        if not container.streams.audio:
            raise _invalid("has no audio track")
        for packet in container.demux(container.streams.audio[0]):
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                continue  # As players do. A recording that was cut off ends in such a packet.


def _resampled(frames: Iterator[av.AudioFrame]) -> Iterator[Floats]:
    # Files that were joined may change their format in the middle.
    for _, run in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE)
        for frame in run:
            yield from map(_samples, resampler.resample(frame))
        yield from map(_samples, resampler.resample(None))


def _samples(frame: av.AudioFrame) -> Floats:
    return np.nan_to_num(np.asarray(frame.to_ndarray()[0], np.float32), posinf=1, neginf=-1)


def _invalid(predicate: str) -> InvalidInputError:
    return InvalidInputError(f"The file {predicate}.", "invalid_audio")
