"""Serves /v1/audio/transcriptions and /v1/audio/translations."""

import math
from typing import Literal, NotRequired

import msgspec
from fastapi import Response
from pydantic import Field
from typing_extensions import TypedDict

from modelserver_core.protocol import internal
from modelserver_core.protocol.errors import RequestError
from modelserver_core.sizing.speech import TOKENS_PER_SECOND
from modelserver_serving.api.field_types import Json, Probability
from modelserver_serving.api.openai.subtitles import write_srt, write_vtt
from modelserver_serving.api.parsing import RequestSchema
from modelserver_serving.api.request_context import RequestContext
from modelserver_serving.api.streaming import data_frame
from modelserver_serving.engine.messages import Transcribe
from modelserver_serving.runners.transcript import SpeechOptions, Transcript

Granularity = Literal["word", "segment"]


class TranslationRequest(RequestSchema):
    model: str = ""
    language: str = Field("", max_length=64)
    """The spoken language, as an ISO 639-1 code. Default: detected from the first 30 seconds."""
    prompt: str = ""
    """Text that the audio goes on from, such as a list of names. Only its last 223 tokens are read."""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: Probability = 0
    timestamp_granularities: Granularity | list[Granularity] = "segment"
    """For `verbose_json`."""


class TranscriptionRequest(TranslationRequest):
    stream: bool = False
    """Answer with events. The whole text comes in one."""


class DurationUsage(TypedDict):
    type: Literal["duration"]
    seconds: int


class Transcription(TypedDict):
    """With `verbose_json`, it has the further fields."""

    text: str
    usage: DurationUsage
    task: NotRequired[Literal["transcribe", "translate"]]
    language: NotRequired[str]
    duration: NotRequired[float]
    segments: NotRequired[list[Json]]
    words: NotRequired[list[Json]]


async def transcriptions(body: TranscriptionRequest, context: RequestContext) -> Transcription | Response:
    """Write down what is said in an audio file."""
    if body.stream and body.response_format not in ("json", "text"):
        raise RequestError("`stream` needs the response_format json or text.", param="stream")
    transcript = await _transcribe(body, context, translates=False)
    if body.stream:
        delta = data_frame({"type": "transcript.text.delta", "delta": transcript.text})
        done = data_frame({"type": "transcript.text.done", "text": transcript.text})
        return _text_reply(delta + done, "text/event-stream", context)
    return _reply(transcript, body, context, "transcribe")


async def translations(body: TranslationRequest, context: RequestContext) -> Transcription | Response:
    """Write down in English what is said in an audio file."""
    transcript = await _transcribe(body, context, translates=True)
    return _reply(msgspec.structs.replace(transcript, language="english"), body, context, "translate")


async def _transcribe(body: TranslationRequest, context: RequestContext, translates: bool) -> Transcript:
    is_verbose = body.response_format == "verbose_json"
    with_words = "word" in body.timestamp_granularities
    if with_words and not is_verbose:
        raise RequestError("The times of words need the response_format verbose_json.", param="timestamp_granularities")
    with_timestamps = body.response_format not in ("json", "text")
    options = SpeechOptions(
        translates, body.language, body.prompt, body.temperature, with_timestamps, is_verbose, with_words
    )
    transcript = msgspec.convert(await context.score(Transcribe, context.upload_path, options), Transcript)
    context.usage.prompt_tokens = math.ceil(transcript.seconds * TOKENS_PER_SECOND)
    context.usage.completion_tokens = sum(len(segment.tokens) for segment in transcript.segments)
    return transcript


def _reply(
    transcript: Transcript, body: TranslationRequest, context: RequestContext, task: Literal["transcribe", "translate"]
) -> Transcription | Response:
    match body.response_format:
        case "text":
            return _text_reply(f"{transcript.text}\n", "text/plain", context)
        case "srt":
            return _text_reply(write_srt(transcript.segments), "text/plain", context)
        case "vtt":
            return _text_reply(write_vtt(transcript.segments), "text/vtt", context)
    usage: DurationUsage = {"type": "duration", "seconds": math.ceil(transcript.seconds)}
    reply: Transcription = {"text": transcript.text, "usage": usage}
    if body.response_format == "verbose_json":
        reply["task"] = task
        reply["language"] = transcript.language
        reply["duration"] = transcript.seconds
        reply["segments"] = msgspec.to_builtins(transcript.segments)
    if "word" in body.timestamp_granularities:
        reply["words"] = msgspec.to_builtins(transcript.words)
    return reply


def _text_reply(text: str | bytes, media_type: str, context: RequestContext) -> Response:
    headers = {internal.USED_TOKENS_HEADER: str(context.usage.total_tokens)} if context.sender.is_peer else {}
    return Response(text, headers=headers, media_type=media_type)
