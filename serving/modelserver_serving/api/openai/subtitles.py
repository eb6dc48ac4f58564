"""Writes a transcript's segments as subtitles."""

import html
from collections.abc import Sequence

from modelserver_serving.runners.transcript import Segment


def write_srt(segments: Sequence[Segment]) -> str:
    return "".join(
        f"{number}\n{_times(segment, ',')}\n{_one_line(segment).replace('-->', '->')}\n\n"
        for number, segment in enumerate(segments, 1)
    )


def write_vtt(segments: Sequence[Segment]) -> str:
    cues = [f"{_times(segment, '.')}\n{html.escape(_one_line(segment), quote=False)}\n\n" for segment in segments]
    return "".join(["WEBVTT\n\n", *cues])


def _one_line(segment: Segment) -> str:
    return " ".join(segment.text.split())


def _times(segment: Segment, decimal_mark: str) -> str:
    return f"{_time(segment.start, decimal_mark)} --> {_time(segment.end, decimal_mark)}"


def _time(seconds: float, decimal_mark: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{decimal_mark}{milliseconds % 1000:03}"
