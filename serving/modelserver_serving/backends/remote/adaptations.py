"""Changes to a request that some providers need and others reject. Each is tried once a refusal has asked for it."""

from collections.abc import Callable
from typing import Any, NamedTuple

Json = dict[str, Any]


class Adaptation(NamedTuple):
    is_asked_for: Callable[[str], bool]
    """Given the provider's refusal, in lower case."""
    apply: Callable[[Json], Json]


def _rename_token_limit(body: Json) -> Json:
    return {"max_completion_tokens" if name == "max_tokens" else name: value for name, value in body.items()}


def _without(fields: Json, *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names}


def _edit_answers(body: Json, edit: Callable[[Json], Json]) -> Json:
    if "messages" not in body:
        return body
    messages = [edit(message) if message["role"] == "assistant" else message for message in body["messages"]]
    return body | {"messages": messages}


def _is_unknown_field(refusal: str) -> bool:
    return any(word in refusal for word in ("support", "unrecognized", "unknown", "not permitted", "extra_forbidden"))


ADAPTATIONS = (
    # OpenAI's reasoning models. The older name is tried first, because some other upstreams know only that one.
    Adaptation(lambda refusal: "max_completion_tokens" in refusal and "supported" in refusal, _rename_token_limit),
    # A model that does not reason. Agents send an effort whatever the model.
    Adaptation(
        lambda refusal: "reasoning_effort" in refusal and _is_unknown_field(refusal) and "value" not in refusal,
        lambda body: _without(body, "reasoning_effort"),
    ),
    # DeepSeek needs the field even if the client has not kept the reasoning.
    Adaptation(
        lambda refusal: "reasoning_content" in refusal and ("passed back" in refusal or "missing" in refusal),
        lambda body: _edit_answers(body, lambda message: {"reasoning_content": ""} | message),
    ),
    # Others reject that same field.
    Adaptation(
        lambda refusal: "reasoning_content" in refusal and _is_unknown_field(refusal),
        lambda body: _edit_answers(body, lambda message: _without(message, "reasoning", "reasoning_content")),
    ),
)


def adapted(body: Json, adaptations: tuple[Adaptation, ...]) -> Json:
    for adaptation in adaptations:
        body = adaptation.apply(body)
    return body


def asked_for(refusal: str, sent: Json, in_use: tuple[Adaptation, ...]) -> Adaptation | None:
    """Return a further adaptation that the refusal asks for, and that would change what was sent."""
    for adaptation in ADAPTATIONS:
        if adaptation not in in_use and adaptation.is_asked_for(refusal.lower()) and adaptation.apply(sent) != sent:
            return adaptation
    return None
