"""The body of /v1/chat/completions, and its translation to the internal request."""

from typing import Any, Literal

from pydantic import Field

from modelserver_core.protocol.errors import RequestError
from modelserver_serving.api.field_types import Items, Json, MaxTokens, TemplateVariables, ToolName, Tools
from modelserver_serving.api.openai.custom_tools import CustomFormat, custom_tool, past_custom_call
from modelserver_serving.api.openai.request_fields import (
    CompletionFields,
    Content,
    Role,
    TopLogprobs,
    past_tool_call,
    read_content,
)
from modelserver_serving.api.parsing import RequestSchema
from modelserver_serving.chat.request import (
    Conversation,
    Message,
    Options,
    Tool,
    ToolCall,
    ToolChoice,
    reasoning_variables,
    unsupported,
)


class CalledFunction(RequestSchema):
    name: ToolName
    arguments: str | Json = ""


class CalledCustomTool(RequestSchema):
    name: ToolName
    input: str = ""


class PastToolCall(RequestSchema):
    id: str = ""
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None

    def to_call(self) -> ToolCall:
        if self.custom:
            return past_custom_call(self.custom.name, self.custom.input, self.id)
        if self.function is None:
            raise RequestError("messages: a tool call needs `function` or `custom`.", param="messages")
        return past_tool_call(self.function.name, self.function.arguments, self.id)


class ChatMessage(RequestSchema):
    role: Literal[Role, "tool", "function"]
    content: Content = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: Tools[PastToolCall] = []
    tool_call_id: str = ""
    function_call: CalledFunction | None = None
    name: str = ""
    audio: Any = Field(None, description="Refused.")

    def to_message(self) -> Message:
        if self.audio is not None:
            raise unsupported("Audio", "messages")
        content = read_content(self.content)
        if self.role in ("tool", "function"):
            return content.as_message("tool", call_id=self.tool_call_id or self.name)
        if self.role != "assistant":
            return content.as_message("user" if self.role == "user" else "system")
        calls = [call.to_call() for call in self.tool_calls]
        if legacy_call := self.function_call:
            # The legacy form has no ids: a result names the function.
            calls.append(past_tool_call(legacy_call.name, legacy_call.arguments, call_id=legacy_call.name))
        return content.as_message("assistant", reasoning=self.reasoning_content or self.reasoning, calls=calls)


class FunctionDefinition(RequestSchema):
    name: ToolName
    description: str = ""
    parameters: Json = {}
    strict: bool = False

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class CustomDefinition(RequestSchema):
    name: ToolName
    description: str = ""
    format: CustomFormat | None = None


class ChatTool(RequestSchema):
    type: str = Field("function", max_length=64)
    function: FunctionDefinition | None = None
    custom: CustomDefinition | None = None

    def to_tool(self, param: str) -> Tool:
        """Return the tool. An error names `param` as the field at fault."""
        if self.type == "function" and self.function:
            return self.function.to_tool()
        if self.type == "custom" and self.custom:
            return custom_tool(self.custom.name, self.custom.description, self.custom.format)
        if self.type in ("function", "custom"):
            raise RequestError(f"{param}: a {self.type} tool needs `{self.type}`.", param=param)
        raise unsupported(f"A tool of type {self.type}", param)


class AllowedTools(RequestSchema):
    mode: Literal["auto", "required"] = "auto"
    tools: Tools[ChatTool] = []


class ChatToolChoice(ChatTool):
    allowed_tools: AllowedTools | None = None


class ChatRequest(CompletionFields):
    messages: Items[ChatMessage] = Field(min_length=1)
    system: str = ""
    """A system prompt, placed before the messages."""
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Tools[ChatTool] = []
    tool_choice: Literal["auto", "none", "required"] | ChatToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = Field(None, max_length=16)
    chat_template_kwargs: TemplateVariables = {}
    continue_final_message: bool = False
    """Go on from a final assistant message instead of answering it."""
    modalities: Items[str] = Field([], description="Only `text`.")
    audio: Any = Field(None, description="Refused.")
    functions: Tools[FunctionDefinition] = []
    """The legacy form of `tools`. The reply then has one `function_call`."""
    function_call: Literal["auto", "none"] | FunctionDefinition = "auto"
    web_search_options: Any = Field(None, description="Refused.")

    def to_conversation(self) -> Conversation:
        self._reject_unsupported()
        messages = [message.to_message() for message in self.messages]
        if self.system:
            messages.insert(0, Message("system", self.system))
        return Conversation(
            messages=messages,
            tools=[tool.to_tool("tools") for tool in self.tools] + [function.to_tool() for function in self.functions],
            tool_choice=self._tool_choice(),
            json_schema=self.answer_schema(),
            gbnf=self.grammar or None,
            template_variables=reasoning_variables(self.reasoning_effort) | self.chat_template_kwargs,
            continues_last_message=self.continue_final_message,
            strict=self.is_strict,
            effort=self.reasoning_effort,
            max_tokens=self._max_tokens,
        )

    @property
    def custom_tool_names(self) -> set[str]:
        return {tool.custom.name for tool in self.tools if tool.type == "custom" and tool.custom}

    @property
    def _max_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def to_options(self) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        top_logprobs = self.top_logprobs if self.logprobs else None
        return self.sampling_options(max_tokens=self._max_tokens, top_logprobs=top_logprobs)

    def _reject_unsupported(self) -> None:
        if self.audio is not None or any(modality != "text" for modality in self.modalities):
            raise unsupported("Output other than text", "modalities")
        if self.functions and self.tools:
            raise RequestError("Give either `tools` or the legacy `functions`.", param="functions")
        if self.web_search_options is not None:
            raise unsupported("Web search", "web_search_options")

    def _tool_choice(self) -> ToolChoice:
        if self.functions:
            if isinstance(self.function_call, str):
                return ToolChoice(self.function_call, parallel=False)
            return ToolChoice("required", [self.function_call.name], parallel=False)
        choice = self.tool_choice
        if isinstance(choice, str):
            return ToolChoice(choice, parallel=self.parallel_tool_calls)
        if allowed := choice.allowed_tools:
            names = [tool.to_tool("tool_choice").name for tool in allowed.tools]
            return ToolChoice(allowed.mode, names, self.parallel_tool_calls)
        return ToolChoice("required", [choice.to_tool("tool_choice").name], self.parallel_tool_calls)
