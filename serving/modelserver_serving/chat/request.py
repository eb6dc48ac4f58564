"""The internal request, to which every protocol's request is translated."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from modelserver_core.protocol.caller import ANONYMOUS, Caller
from modelserver_core.protocol.errors import RequestError
from modelserver_core.sizing.images import MAX_IMAGES

CUSTOM_INPUT = "input"
"""A custom tool takes free text. To the model it is a function with this one string argument."""
IMAGE = "\udffe"
"""Marks an image's place in a message's content. It is a lone surrogate, which no valid request can contain."""
REASONING_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096, "high": 16384}
"""The most tokens of reasoning at each effort. Any other effort has no limit."""


def unsupported(feature: str, param: str | None = None) -> RequestError:
    """Return the error for a request that uses a feature which this server lacks."""
    return RequestError(f"{feature} is not supported by this server.", "unsupported_feature", param=param)


def reasoning_variables(effort: str | None) -> dict[str, Any]:
    """Return the chat template's variables for a reasoning effort."""
    if effort is None:
        return {}
    if effort == "none":
        return {"enable_thinking": False}
    return {"enable_thinking": True, "reasoning_effort": effort}


@dataclass(frozen=True)
class ToolCall:
    """The assistant's request to run a tool."""

    name: str
    arguments: dict[str, Any]
    id: str = ""


@dataclass(frozen=True)
class Image:
    """A picture in a message: its file's bytes or, until those have been fetched, its address."""

    data: bytes = field(default=b"", repr=False)
    url: str = ""
    detail: str = ""
    """OpenAI's hint at the resolution, which only an upstream uses."""

    @property
    def base64_length(self) -> int:
        return len(self.data) * 4 // 3


@dataclass(frozen=True)
class Message:
    """One turn of a conversation."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()
    call_id: str = ""
    """For a tool's result: the id of the tool call that it answers."""
    images: Sequence[Image] = ()
    """One for each `IMAGE` in the content."""


@dataclass(frozen=True)
class InputGrammar:
    """The grammar of a custom tool's input."""

    syntax: Literal["lark", "regex"]
    definition: str


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. `parameters` is the JSON schema of its arguments."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    strict: bool = False
    """Whether a schema that cannot be enforced in full is an error."""
    input_grammar: InputGrammar | None = None
    """For a custom tool: the grammar of its one argument, which is named by `CUSTOM_INPUT`."""


@dataclass(frozen=True)
class ToolChoice:
    """Whether the model may or must call tools, and which."""

    mode: Literal["auto", "none", "required"] = "auto"
    names: Sequence[str] | None = None
    """The tools that may be called. None allows all of them."""
    parallel: bool = True


@dataclass(frozen=True)
class Conversation:
    """Everything in a chat request that shapes the prompt and the form of the reply."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    json_schema: dict[str, Any] | None = None
    gbnf: str | None = None
    """A grammar for the whole reply, in llama.cpp's notation."""
    template_variables: dict[str, Any] = field(default_factory=dict)
    continues_last_message: bool = False
    """Whether the reply continues a final assistant message."""
    strict: bool = False
    """Whether it is an error if `json_schema` cannot be enforced in full."""
    effort: str | None = None
    """The reasoning effort."""
    reasoning_budget: int | None = None
    """The most tokens of reasoning. It overrides the effort's."""
    max_tokens: int | None = None
    """The request's limit, which decides whether there is room to reason before a constrained answer."""
    caller: Caller = ANONYMOUS

    def check(self) -> None:
        """Raise RequestError if there are no messages, or if the images or the tools break a rule."""
        if not self.messages:
            raise RequestError("The conversation has no messages.", param="messages")
        if len(self.images) > MAX_IMAGES:
            raise RequestError(f"A request may have {MAX_IMAGES} images at most.", "too_many_images")
        if any(message.images and message.role not in ("user", "tool") for message in self.messages):
            raise RequestError("Only a user's message or a tool's result can have an image.", "invalid_image")
        names = [tool.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise RequestError("Two tools have the same name.", param="tools")
        unknown = set(self.tool_choice.names or ()) - set(names)
        if unknown:
            raise RequestError(
                f"tool_choice names {min(unknown)!r}, which is not among the tools.", param="tool_choice"
            )
        if self.tool_choice.mode == "required" and not self.callable_tools:
            raise RequestError("tool_choice demands a call, but there are no tools.", param="tool_choice")
        if self.gbnf is not None and (self.callable_tools or self.json_schema is not None):
            raise RequestError("`grammar` cannot be combined with tools or a JSON schema.", param="grammar")

    @property
    def images(self) -> list[Image]:
        return [image for message in self.messages for image in message.images]

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        """The schema of the answer, unless a tool call must take the answer's place."""
        return None if self.tool_choice.mode == "required" else self.json_schema

    @property
    def is_constrained(self) -> bool:
        """Whether free text is ruled out, so that the reply must be tool calls or follow a schema or a grammar."""
        return self.tool_choice.mode == "required" or self.json_schema is not None or self.gbnf is not None

    @property
    def callable_tools(self) -> list[Tool]:
        """The tools that `tool_choice` lets the model call."""
        choice = self.tool_choice
        if choice.mode == "none":
            return []
        if choice.names is None:
            return list(self.tools)
        return [tool for tool in self.tools if tool.name in choice.names]


@dataclass(frozen=True)
class Options:
    """A request's sampling parameters and limits. None stands for the model's default."""

    n: int = 1
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: Sequence[str] = ()
    top_logprobs: int | None = None
    score_prompt: bool = False
    ignore_eos: bool = False
    caller: Caller = ANONYMOUS
