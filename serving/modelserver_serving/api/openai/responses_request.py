"""The body of /v1/responses, and its translation to the internal request."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from modelserver_core.protocol.errors import RequestError
from modelserver_serving.api.field_types import Items, Json, MaxTokens, TemplateVariables, ToolName, Tools, max_entries
from modelserver_serving.api.openai.custom_tools import past_custom_call
from modelserver_serving.api.openai.request_fields import (
    Content,
    JsonSchema,
    Role,
    SamplingFields,
    TopLogprobs,
    past_tool_call,
    read_content,
)
from modelserver_serving.api.openai.responses_tools import (
    TOOL_SEARCH,
    OfferedTool,
    ResponsesTool,
    offered_tools,
    qualified_name,
)
from modelserver_serving.api.parsing import RequestSchema
from modelserver_serving.chat.request import (
    Conversation,
    Message,
    Options,
    ToolChoice,
    reasoning_variables,
    unsupported,
)

_REFUSED_FIELDS = ("conversation", "prompt", "background")


class InputItem(RequestSchema):
    """An item of any type. Each type uses only some of the fields."""

    type: str = Field("message", max_length=64)
    id: str = ""
    role: Role = "user"
    content: Content = ""
    summary: Content = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str | Json = ""
    input: str = ""
    output: Content = ""
    tools: Tools[ResponsesTool] = []
    """Tools that become callable from this item on."""

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or self.model_fields_set == {"id"}

    def to_messages(self) -> list[Message]:
        name = qualified_name(self.namespace, self.name)
        match self.type:
            case "message":
                return [read_content(self.content).as_message("system" if self.role == "developer" else self.role)]
            case "reasoning":
                full, summary = read_content(self.content), read_content(self.summary)
                return [Message("assistant", reasoning=full.text or summary.text, images=full.images + summary.images)]
            case "function_call":
                return [Message("assistant", calls=[past_tool_call(name, self.arguments, self.call_id)])]
            case "custom_tool_call":
                return [Message("assistant", calls=[past_custom_call(name, self.input, self.call_id)])]
            case "tool_search_call":
                return [Message("assistant", calls=[past_tool_call(TOOL_SEARCH, self.arguments, self.call_id)])]
            case "function_call_output" | "custom_tool_call_output":
                return [read_content(self.output).as_message("tool", call_id=self.call_id)]
            case "tool_search_output":
                found = ", ".join(offered.tool.name for offered in offered_tools(self.tools))
                return [Message("tool", f"These tools can now be called: {found or 'none'}", call_id=self.call_id)]
            case "additional_tools":
                return []
        raise unsupported(f"An input item of type {self.type}", "input")


class ChosenTool(RequestSchema):
    type: str = Field("function", max_length=64)
    name: ToolName | None = None
    namespace: str = ""

    def names_among(self, tools: Sequence[OfferedTool]) -> list[str]:
        """Return the model's names for the tools that this stands for. A hosted tool stands for none."""
        if self.type == "namespace":
            return [offered.tool.name for offered in tools if offered.namespace == self.name]
        if self.type == TOOL_SEARCH:
            return [offered.tool.name for offered in tools if offered.kind == TOOL_SEARCH]
        if self.type not in ("function", "custom"):
            return []
        if self.name is None:
            raise RequestError("tool_choice: a function needs a name.", param="tool_choice")
        return [qualified_name(self.namespace, self.name)]


class ResponsesToolChoice(ChosenTool):
    mode: Literal["auto", "required"] = "auto"
    tools: Tools[ChosenTool] = []


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "response"


class TextOptions(RequestSchema):
    format: TextFormat = Field(default_factory=TextFormat)


class ReasoningOptions(RequestSchema):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ResponsesRequest(SamplingFields):
    input: str | Items[InputItem] = []
    instructions: str | None = None
    max_output_tokens: MaxTokens | None = None
    tools: Tools[ResponsesTool] = []
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    top_logprobs: TopLogprobs = 0
    include: Items[str] = []
    metadata: Annotated[dict[str, str], max_entries(64)] = {}
    chat_template_kwargs: TemplateVariables = {}
    truncation: Literal["auto", "disabled"] = Field("disabled", description="Nothing is ever cut: too long is a 400.")
    background: bool = Field(False, description="Refused.")
    store: bool = True
    previous_response_id: str | None = Field(None, max_length=256)
    conversation: Any = Field(None, description="Refused.")
    prompt: Any = Field(None, description="Refused.")

    @property
    def items(self) -> list[InputItem]:
        """The input as a list. Raises RequestError for a request that cannot be answered, whatever is stored."""
        for name in _REFUSED_FIELDS:
            if getattr(self, name):
                raise unsupported(f"`{name}`", name)
        if self.input == "" or not (self.input or self.previous_response_id or "input" in self.model_fields_set):
            raise RequestError("The input is empty.", param="input")
        return [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def offered_tools(self, history: Sequence[InputItem]) -> list[OfferedTool]:
        """Return the request's tools, and then those that the history adds."""
        tools = offered_tools(self.tools)
        names = {offered.tool.name for offered in tools}
        added = offered_tools(tool for item in history for tool in item.tools)
        return tools + list(
            {offered.tool.name: offered for offered in added if offered.tool.name not in names}.values()
        )

    def to_conversation(self, history: Sequence[InputItem], tools: Sequence[OfferedTool]) -> Conversation:
        messages = [Message("system", self.instructions)] if self.instructions else []
        for item in history:
            messages += item.to_messages()
        text_format = self.text.format
        return Conversation(
            messages=messages,
            tools=[offered.tool for offered in tools],
            tool_choice=self._tool_choice(tools),
            json_schema=None if text_format.type == "text" else text_format.schema_,
            template_variables=reasoning_variables(self.reasoning.effort) | self.chat_template_kwargs,
            strict=text_format.strict,
            effort=self.reasoning.effort,
            max_tokens=self.max_output_tokens,
        )

    def to_options(self) -> Options:
        wants_logprobs = self.top_logprobs > 0 or "message.output_text.logprobs" in self.include
        top_logprobs = self.top_logprobs if wants_logprobs else None
        return self.sampling_options(max_tokens=self.max_output_tokens, top_logprobs=top_logprobs)

    def _tool_choice(self, tools: Sequence[OfferedTool]) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, str):
            return ToolChoice(choice, parallel=self.parallel_tool_calls)
        if choice.type == "allowed_tools":
            names = [name for chosen in choice.tools for name in chosen.names_among(tools)]
            return ToolChoice(choice.mode, names, self.parallel_tool_calls)
        names = choice.names_among(tools)
        if not names:
            raise unsupported(f"A tool of type {choice.type}", "tool_choice")
        return ToolChoice("required", names, self.parallel_tool_calls)
