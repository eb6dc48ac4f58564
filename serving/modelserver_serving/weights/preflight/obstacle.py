"""The result of a check that has failed."""

from typing import NamedTuple

USE_A_SIDECAR = "run an engine that knows it with backend: sidecar."
USE_OTHER_WEIGHTS = f"name a GGUF or unquantized repository of this model in spec.model, or {USE_A_SIDECAR}"


class Obstacle(NamedTuple):
    """Why one backend cannot serve a model."""

    reason: str
    cause: str
    remedy: str | None = None
    """None if the remedy is another backend or another task, whichever works."""


def wrong_task(cause: str, remedy: str | None = None) -> Obstacle:
    return Obstacle("UnsupportedTask", cause, remedy)


def encoder_decoder(name: str) -> Obstacle:
    return wrong_task(f"{name} is an encoder-decoder model, which neither backend serves")


def encoder_cannot_generate(name: str) -> Obstacle:
    return wrong_task(f"{name} is an encoder, which cannot generate text")


def no_reranker(name: str) -> Obstacle:
    return wrong_task(f"This {name} model is not a reranker")


# llama.cpp marks both texts of a pair as the first, and its converter drops BERT's pooler.
BERT_RERANKER_ON_LLAMA_CPP = wrong_task("llama.cpp cannot give a BERT reranker's true scores")
NO_SPEECH_ON_LLAMA_CPP = wrong_task("Only the transformers backend transcribes, and only with a Whisper model")
