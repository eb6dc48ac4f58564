"""Whisper behind `modelserver run`, through the official SDK, against transformers' own pipeline."""

import io
import re
import wave
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import openai
import pytest

from tests.support.audio import RATE, WHISPER, audio_file, speech
from tests.support.manifests import manifest
from tests.support.models import weights
from tests.support.server import Server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def whisper():
    with Server(name="whisper", model=WHISPER) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def pipeline():
    import transformers

    recognize = transformers.pipeline("automatic-speech-recognition", str(weights(WHISPER).path), device="cpu")
    return lambda samples, **options: recognize({"raw": samples, "sampling_rate": RATE}, **options)


def transcribe(server, file, **options):
    return server.openai.audio.transcriptions.create(model="whisper", file=("audio", file), **options)


def words_of(text):
    return re.findall(r"\w+", text.lower())


def test_task_is_found_and_other_routes_name_the_right_one(whisper):
    [model] = whisper.http.get("/v1/models").json()["data"]
    assert (model["task"], model["input_modalities"]) == ("transcribe", ["audio"])
    with pytest.raises(openai.BadRequestError, match="/v1/audio/transcriptions"):
        whisper.chat()


def test_text_equals_the_pipelines(whisper, pipeline):
    reply = transcribe(whisper, audio_file(speech()))
    assert "New York Times" in reply.text
    assert reply.text == pipeline(speech())["text"].strip()
    assert reply.usage.seconds == -(-len(speech()) // RATE)


def test_long_audio_has_the_pipelines_text_and_times(whisper, pipeline):
    samples = speech(seconds=50)
    expected = pipeline(samples, return_timestamps=True)
    options = {"response_format": "verbose_json", "timestamp_granularities": ["segment", "word"]}
    reply = transcribe(whisper, audio_file(samples), **options)
    assert (reply.text, reply.language, reply.duration) == (expected["text"].strip(), "english", 50)
    assert [segment.text for segment in reply.segments] == [chunk["text"] for chunk in expected["chunks"]]
    starts = [chunk["timestamp"][0] for chunk in expected["chunks"]]
    assert [segment.start for segment in reply.segments] == pytest.approx(starts, abs=0.011)
    assert all(-1.5 < segment.avg_logprob < 0 and segment.no_speech_prob < 0.5 for segment in reply.segments)
    assert words_of(" ".join(word.word for word in reply.words)) == words_of(reply.text)
    assert all(word.start <= word.end <= later.start for word, later in pairwise(reply.words))
    assert reply.words[-1].end > 40


def test_words_are_timed_as_the_pipeline_times_them(whisper, pipeline):
    expected = pipeline(speech(), return_timestamps="word")["chunks"]
    reply = transcribe(whisper, audio_file(speech()), response_format="verbose_json", timestamp_granularities=["word"])
    assert [word.word for word in reply.words] == [chunk["text"].strip() for chunk in expected]
    errors = sorted(abs(word.end - chunk["timestamp"][1]) for word, chunk in zip(reply.words, expected, strict=True))
    assert errors[len(errors) * 9 // 10] < 0.3


@pytest.mark.parametrize(
    ("container", "codec"),
    [("wav", "pcm_s24le"), ("mp3", "mp3"), ("ipod", "aac"), ("webm", "libopus"), ("ogg", "libopus"), ("flac", "flac")],
)
def test_each_kind_of_file_is_understood_whatever_its_name(whisper, container, codec):
    file = audio_file(speech(seconds=4), container, codec, rate=48_000, layout="stereo")
    assert "new york times from july" in transcribe(whisper, file).text.lower()


def test_recording_that_was_cut_off_gives_what_is_there(whisper):
    file = audio_file(speech(seconds=8), "webm", "libopus", rate=48_000)
    assert "new york times" in transcribe(whisper, file[: len(file) // 2]).text.lower()


def test_text_subtitles_and_stream_say_the_same(whisper):
    file = audio_file(speech(seconds=4))
    [first, *_] = transcribe(whisper, file, response_format="verbose_json").segments
    times = f"00:00:00,000 --> 00:00:{first.end:06.3f}".replace(".", ",")
    assert transcribe(whisper, file, response_format="srt").startswith(f"1\n{times}\n{first.text.strip()}\n\n")
    vtt = transcribe(whisper, file, response_format="vtt")
    assert vtt.startswith(f"WEBVTT\n\n{times.replace(',', '.')}\n{first.text.strip()}\n\n")
    text = transcribe(whisper, file).text
    assert transcribe(whisper, file, response_format="text") == f"{text}\n"
    delta, done = transcribe(whisper, file, stream=True)
    assert delta.delta == done.text == text


def test_language_prompt_and_translation_steer_the_model_as_in_the_pipeline(whisper, pipeline):
    samples = speech(seconds=4)
    file = audio_file(samples)
    german = transcribe(whisper, file, language="de-DE").text
    assert german == pipeline(samples, generate_kwargs={"language": "de"})["text"].strip()
    assert german != transcribe(whisper, file).text
    translation = whisper.openai.audio.translations.create(model="whisper", file=("audio", file))
    assert translation.text == pipeline(samples, generate_kwargs={"task": "translate"})["text"].strip()
    assert transcribe(whisper, file, prompt="ALL OF THIS IS WRITTEN IN CAPITALS. " * 100).text.isupper()
    assert transcribe(whisper, file, temperature=0.2).text


def silent_wav(seconds, rate):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 1, rate, 0, "NONE", ""))
        writer.writeframes(b"\x80" * seconds * rate)
    return file.getvalue()


@pytest.mark.parametrize(
    ("file", "options", "code"),
    [
        (b"", {}, "invalid_audio"),
        (b"This is a text." * 100, {}, "invalid_audio"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\nhttp://127.0.0.1:9/a.ts\n", {}, "invalid_audio"),
        (silent_wav(0, RATE), {}, "invalid_audio"),
        (silent_wav(3 * 3600 + 10, 1000), {}, "audio_too_long"),
        (silent_wav(1, RATE), {"language": "Klingon"}, "unsupported_language"),
        (silent_wav(1, RATE), {"response_format": "diarized_json"}, "invalid_request"),
        (silent_wav(1, RATE), {"timestamp_granularities": ["word"]}, "invalid_request"),
    ],
    ids=["empty", "text", "playlist", "no-samples", "too-long", "language", "format", "words-in-json"],
)
def test_bad_request_names_its_cause(whisper, file, options, code):
    with pytest.raises(openai.BadRequestError) as caught:
        transcribe(whisper, file, **options)
    assert caught.value.code == code


def test_short_file_overtakes_a_long_one_and_that_survives_its_engine(whisper):
    long_file = audio_file(speech(seconds=90))
    with ThreadPoolExecutor() as pool:
        long_reply = pool.submit(transcribe, whisper, long_file)
        assert "New York" in transcribe(whisper, audio_file(speech(seconds=4))).text
        assert not long_reply.done()
        whisper.engine().kill()
        assert long_reply.result().text.count("New York Times") >= 4
    assert whisper.health()["restarts"] == 1


def test_gateway_finds_the_model_by_a_field_that_follows_a_large_file():
    # Twice what a JSON body may have.
    file = audio_file(speech(seconds=4), "wav", "pcm_s16le") + b"JUNK" + (2**25).to_bytes(4, "little") + bytes(2**25)
    with Server(name="whisper", model=WHISPER, beside=[manifest("chat", quantization="q8_0")]) as server:
        parts = [("file", ("a.wav", file)), ("response_format", (None, "vtt")), ("model", (None, "whisper"))]
        reply = server.http.post("/v1/audio/transcriptions", files=parts)
        assert (reply.headers["content-type"], "New York" in reply.text) == ("text/vtt; charset=utf-8", True)
        with pytest.raises(openai.BadRequestError, match="cannot transcribe"):
            server.openai.audio.transcriptions.create(model="chat", file=("a.wav", file))
        assert "lost its replica" not in server.log
