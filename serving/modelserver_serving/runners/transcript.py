"""What a speech model is asked, and what it answers. The API process reads this too, so it imports no model library."""

import msgspec


class SpeechOptions(msgspec.Struct, frozen=True):
    """How to transcribe one file."""

    translates: bool = False
    """Whether to write English, whichever language is spoken."""
    language: str = ""
    """The spoken language's code or English name. If empty, the model detects it."""
    prompt: str = ""
    temperature: float = 0
    with_timestamps: bool = False
    with_scores: bool = False
    with_words: bool = False


class Word(msgspec.Struct, frozen=True):
    """A word, and the seconds at which it starts and ends."""

    word: str
    start: float
    end: float


class Segment(msgspec.Struct):
    """A stretch of speech. The fields are those of OpenAI's `verbose_json`."""

    id: int
    seek: int
    """The start of the window in which the model heard it, in hundredths of a second."""
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float = 0
    compression_ratio: float = 0
    no_speech_prob: float = 0


class Transcript(msgspec.Struct, frozen=True):
    """The whole result. Without timestamps, its one segment spans the file."""

    text: str
    language: str
    """The spoken language's English name, in lower case."""
    seconds: float
    segments: list[Segment]
    words: list[Word] = []
