"""The bodies of /api/chat and /api/generate, and their translation to the internal request."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from modelserver_core.protocol.errors import RequestError
from modelserver_serving.api.field_types import CacheSalt, Items, Json, Probability, StopStrings, TokenIds, Tools, TopK
from modelserver_serving.api.ollama.generate_context import read_context
from modelserver_serving.api.openai.chat_request import ChatTool, PastToolCall
from modelserver_serving.api.openai.request_fields import Penalty, TopLogprobs
from modelserver_serving.api.parsing import RequestSchema
from modelserver_serving.chat.content import Content, image_from_url, join_parts
from modelserver_serving.chat.request import Conversation, Message, Options, ToolCall, reasoning_variables, unsupported

Role = Annotated[
    Literal["system", "user", "assistant", "tool"],
    BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
]
_RANDOM_SEED = -1


class OllamaOptions(RequestSchema):
    """Those that say how to load the model, such as `num_ctx`, are ignored: the manifest decides."""

    num_predict: int = Field(-1, le=2**63)
    """The most tokens in the answer. Less than 1 means no limit."""
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    repeat_penalty: float | None = Field(None, ge=0, le=10)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    seed: int = Field(_RANDOM_SEED, ge=-(2**63), lt=2**64)
    stop: StopStrings = []


class AnswerFields(RequestSchema):
    """The fields that both routes have."""

    model: str = ""
    stream: bool = True
    format: Literal["", "json"] | Json = ""
    """`json`, or a JSON schema."""
    think: bool | Annotated[str, Field(max_length=16)] | None = None
    """Whether to reason, or with which effort."""
    options: OllamaOptions = Field(default_factory=OllamaOptions)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    cache_salt: CacheSalt = ""

    @property
    def answer_schema(self) -> Json | None:
        if isinstance(self.format, dict):
            return self.format
        return {"type": "object"} if self.format == "json" else None

    @property
    def _max_tokens(self) -> int | None:
        return self.options.num_predict if self.options.num_predict > 0 else None

    def to_options(self) -> Options:
        options = self.options
        return Options(
            max_tokens=self._max_tokens,
            temperature=options.temperature,
            top_p=options.top_p,
            top_k=options.top_k,
            min_p=options.min_p,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            # Some apps turn it off with 0.
            repetition_penalty=1 if options.repeat_penalty == 0 else options.repeat_penalty,
            seed=None if options.seed == _RANDOM_SEED else options.seed,
            stop=options.stop,
            top_logprobs=self.top_logprobs if self.logprobs else None,
        )

    def _conversation(self, messages: Sequence[Message]) -> Conversation:
        if self.think is True:
            effort, variables = None, {"enable_thinking": True}
        else:
            effort = "none" if self.think is False else self.think
            variables = reasoning_variables(effort)
        return Conversation(
            messages,
            json_schema=self.answer_schema,
            template_variables=variables,
            effort=effort,
            max_tokens=self._max_tokens,
        )


class OllamaMessage(RequestSchema):
    role: Role
    content: str = ""
    thinking: str = ""
    images: Items[str] = []
    tool_calls: Tools[PastToolCall] = []
    tool_name: str = ""
    tool_call_id: str = ""


class OllamaChatRequest(AnswerFields):
    messages: Items[OllamaMessage] = []
    """The reply continues a final assistant message. With no messages, the request only wakes the model."""
    tools: Tools[ChatTool] = []

    def to_conversation(self) -> Conversation:
        return replace(
            self._conversation(_read_messages(self.messages)),
            tools=[tool.to_tool("tools") for tool in self.tools],
            continues_last_message=True,
        )


class OllamaGenerateRequest(AnswerFields):
    prompt: str = ""
    """Without it, the request only wakes the model."""
    system: str = ""
    images: Items[str] = []
    suffix: str = ""
    """The text after the answer. It needs a model with fill-in-the-middle tokens."""
    raw: bool = False
    """Continue the prompt as it is, without the chat template."""
    context: TokenIds = []
    """The `context` of an earlier reply, to go on from it."""
    template: str = Field("", description="Refused, unless it is `{{ .Prompt }}`, which acts as `raw` does.")

    @property
    def is_raw(self) -> bool:
        return self.raw or bool(self.suffix) or self.template.replace(" ", "") == "{{.Prompt}}"

    def check(self) -> None:
        if self.template and not self.is_raw:
            raise unsupported("A request's own `template` (set spec.chatTemplate, or use `raw`)", "template")
        if self.is_raw and (self.images or self.context):
            raise RequestError("`raw` and `suffix` cannot be combined with `images` or `context`.", param="raw")

    def to_conversation(self) -> Conversation:
        messages = [Message("system", self.system)] if self.system else []
        messages += read_context(self.context)
        messages.append(_content(self.prompt, self.images).as_message("user"))
        return self._conversation(messages)


def _content(text: str, images: Sequence[str]) -> Content:
    return join_parts([*map(image_from_url, images), text])


def _read_messages(given: Sequence[OllamaMessage]) -> list[Message]:
    """Give every call and result an id. Most of Ollama's clients send none, and templates and upstreams need them."""
    messages = []
    unanswered: list[ToolCall] = []
    for position, message in enumerate(given):
        content = _content(message.content, message.images)
        if message.role == "assistant":
            calls = [
                replace(call.to_call(), id=call.id or f"call_{position}_{number}")
                for number, call in enumerate(message.tool_calls)
            ]
            unanswered = calls.copy()
            messages.append(content.as_message("assistant", reasoning=message.thinking, calls=calls))
        elif message.role == "tool":
            messages.append(content.as_message("tool", call_id=_take_call_id(message, unanswered)))
        else:
            messages.append(content.as_message(message.role))
    return messages


def _take_call_id(result: OllamaMessage, unanswered: list[ToolCall]) -> str:
    """Return the id of the call that a result answers: by its id, else by its tool's name, else by their order."""
    with_id = [call for call in unanswered if call.id == result.tool_call_id]
    with_name = [call for call in unanswered if call.name == result.tool_name]
    candidates = with_id or with_name or unanswered
    if not candidates:
        return result.tool_call_id or result.tool_name
    call = candidates[0]
    unanswered.remove(call)
    return call.id
