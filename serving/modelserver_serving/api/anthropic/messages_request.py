"""The bodies of /v1/messages and /v1/messages/count_tokens, and their translation to the internal request."""

from typing import Any, Literal

from pydantic import Field

from modelserver_core.protocol.errors import RequestError
from modelserver_serving.api.field_types import (
    CacheSalt,
    Items,
    Json,
    MaxTokens,
    Probability,
    StopStrings,
    Temperature,
    TemplateVariables,
    ToolName,
    Tools,
    TopK,
)
from modelserver_serving.api.parsing import RequestSchema
from modelserver_serving.chat.content import Content, image_from_base64, image_from_url, join_parts
from modelserver_serving.chat.request import (
    Conversation,
    Image,
    Message,
    Options,
    Tool,
    ToolCall,
    ToolChoice,
    reasoning_variables,
    unsupported,
)

# Claude Code opens its system prompt with this block, which differs from turn to turn and would spoil the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_HOSTED_TOOL_TYPES = ("web_search_", "web_fetch_", "code_execution_", "tool_search_tool_", "advisor_")


class BlockSource(RequestSchema):
    type: str = Field("base64", max_length=64)
    data: str = ""
    url: str = ""
    """An address on one of `spec.images.allowedHosts`."""


class TextBlock(RequestSchema):
    """A text or an image."""

    type: str = Field("text", max_length=64)
    text: str = ""
    tool_name: str = ""
    """In a `tool_reference`."""
    source: BlockSource | str = ""

    def to_text_or_image(self) -> str | Image:
        if self.type == "text":
            return self.text
        if self.type == "tool_reference":
            return f"The tool {self.tool_name} can now be called."
        if self.type != "image":
            raise unsupported(f"A content block of type {self.type}")
        if isinstance(self.source, str) or self.source.type not in ("base64", "url"):
            raise RequestError("An image needs a `source` of the type base64 or url.", "invalid_image")
        return image_from_url(self.source.url) if self.source.type == "url" else image_from_base64(self.source.data)


def _read_content(content: str | list[TextBlock]) -> Content:
    """Return the text and the images of some content. Raises RequestError for any other block, such as a document."""
    return join_parts([content] if isinstance(content, str) else [block.to_text_or_image() for block in content])


def _system_prompt(system: str | list[TextBlock]) -> Message:
    text, images = _read_content(system)
    return Message("system", text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text, images=images)


class ContentBlock(TextBlock):
    """A block of any type. Each type uses only some of the fields."""

    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: str | Items[TextBlock] = ""
    is_error: bool = False


class InputMessage(RequestSchema):
    role: Literal["user", "assistant", "system"]
    content: str | Items[ContentBlock]

    def to_messages(self) -> list[Message]:
        """Return a message for each tool result, and then one for all other blocks."""
        if isinstance(self.content, str):
            return [Message(self.role, self.content)]
        tool_results: list[Message] = []
        calls: list[ToolCall] = []
        texts: list[TextBlock] = []
        reasoning = ""
        for block in self.content:
            if block.type == "tool_result":
                tool_results.append(_tool_result(block))
            elif block.type == "tool_use" and self.role == "assistant":
                calls.append(ToolCall(block.name, block.input, block.id))
            elif block.type in ("thinking", "redacted_thinking"):
                reasoning += block.thinking
            else:
                texts.append(block)
        if tool_results and not texts and not calls:
            return tool_results
        return [*tool_results, _read_content(texts).as_message(self.role, reasoning=reasoning, calls=calls)]


def _tool_result(block: ContentBlock) -> Message:
    text, images = _read_content(block.content)
    if block.is_error:
        text = f"Error: {text}"
    return Message("tool", text, call_id=block.tool_use_id, images=images)


class AnthropicTool(RequestSchema):
    type: str = Field("custom", max_length=64)
    name: ToolName
    description: str = ""
    input_schema: Json = {}
    strict: bool = False

    def to_tool(self) -> Tool:
        if self.type != "custom":
            raise unsupported(f"A tool of type {self.type}")
        return Tool(self.name, self.description, self.input_schema, self.strict)


class AnthropicToolChoice(RequestSchema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    def to_tool_choice(self) -> ToolChoice:
        parallel = not self.disable_parallel_tool_use
        match self.type:
            case "auto" | "none":
                return ToolChoice(self.type, parallel=parallel)
            case "any":
                return ToolChoice("required", parallel=parallel)
            case "tool":
                if self.name is None:
                    raise RequestError("tool_choice.name is required when its type is tool.")
                return ToolChoice("required", [self.name], parallel)


class Thinking(RequestSchema):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"] = "disabled"
    budget_tokens: MaxTokens | None = None


class OutputFormat(RequestSchema):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(RequestSchema):
    format: OutputFormat | None = None
    effort: str | None = Field(None, max_length=16)


class CountTokensRequest(RequestSchema):
    model: str = ""
    messages: Items[InputMessage] = Field(min_length=1)
    """If the last message is the assistant's, the reply continues it."""
    system: str | Items[TextBlock] = ""
    tools: Tools[AnthropicTool] = []
    tool_choice: AnthropicToolChoice = Field(default_factory=AnthropicToolChoice)
    thinking: Thinking = Field(default_factory=Thinking)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None
    chat_template_kwargs: TemplateVariables = {}
    mcp_servers: Any = Field(None, description="Refused.")
    container: Any = Field(None, description="Refused.")

    @property
    def wants_thinking(self) -> bool:
        return self.thinking.type != "disabled"

    def to_conversation(self) -> Conversation:
        if self.mcp_servers or self.container:
            raise unsupported("Running tools on the server")
        tools = [tool.to_tool() for tool in self.tools if not tool.type.startswith(_HOSTED_TOOL_TYPES)]
        if self.tools and not tools:  # The request is for a search, and an answer without one would be made up.
            raise unsupported(f"A tool of type {self.tools[0].type}")
        system_prompt = _system_prompt(self.system)
        messages = [system_prompt] if system_prompt.content else []
        for message in self.messages:
            messages += message.to_messages()
        output_format = self.output_config.format or self.output_format
        # An effort alone asks for reasoning, as `reasoning_effort` does, but `thinking: disabled` overrides it.
        is_disabled = "thinking" in self.model_fields_set and not self.wants_thinking
        effort = None if is_disabled else self.output_config.effort
        variables = {"enable_thinking": self.wants_thinking} | reasoning_variables(effort)
        return Conversation(
            messages=messages,
            tools=tools,
            tool_choice=self.tool_choice.to_tool_choice(),
            json_schema=output_format.schema_ if output_format else None,
            template_variables=variables | self.chat_template_kwargs,
            continues_last_message=True,
            effort=effort,
            reasoning_budget=self.thinking.budget_tokens if self.wants_thinking else None,
        )


class MessagesRequest(CountTokensRequest):
    max_tokens: MaxTokens
    stream: bool = False
    stop_sequences: StopStrings = []
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    cache_salt: CacheSalt = ""

    def to_options(self) -> Options:
        return Options(
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            stop=self.stop_sequences,
        )
