"""The tools of the Responses API: functions, custom tools, namespaces of both, and a client's own tool search."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from pydantic import ConfigDict, Field

from modelserver_core.protocol.errors import RequestError
from modelserver_serving.api.field_types import MAX_TOOLS, Json, ToolName, Tools
from modelserver_serving.api.openai.custom_tools import CustomFormat, custom_tool
from modelserver_serving.api.parsing import RequestSchema
from modelserver_serving.chat.request import Tool

ToolKind = Literal["function", "custom", "tool_search"]
TOOL_SEARCH = "tool_search"


class SingleTool(RequestSchema):
    type: str = Field("function", max_length=64)
    name: ToolName | None = None
    description: str = ""
    parameters: Json = {}
    strict: bool = False
    format: CustomFormat | None = None


class ResponsesTool(SingleTool):
    """A tool of any other type would run on the server, and is left out."""

    model_config = ConfigDict(extra="allow")

    tools: Tools[SingleTool] = []
    """A namespace's."""
    execution: str = Field("server", max_length=64)
    """Who runs a tool search."""

    def as_given(self) -> Json:
        """Return the tool as a response repeats it."""
        if self.type == "function":
            return self.model_dump(include={"type", "name", "description", "parameters", "strict"})
        # A hosted tool's settings may hold credentials, which must not be stored.
        return self.model_dump(exclude_unset=True, exclude={"authorization", "headers"})


class OfferedTool(NamedTuple):
    """A tool that the model may call, with what the client needs to recognize the call."""

    tool: Tool
    kind: ToolKind
    name: str
    namespace: str


def qualified_name(namespace: str, name: str) -> str:
    """Return the name by which the model knows a tool. Providers allow no dots in one."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def offered_tools(tools: Iterable[ResponsesTool]) -> list[OfferedTool]:
    offered = []
    for tool in tools:
        if tool.type == "namespace":
            offered += [_offer(member, _name_of(tool)) for member in tool.tools]
        elif tool.type in ("function", "custom"):
            offered.append(_offer(tool, ""))
        elif tool.type == TOOL_SEARCH and tool.execution == "client":
            search = Tool(TOOL_SEARCH, tool.description, tool.parameters)
            offered.append(OfferedTool(search, "tool_search", TOOL_SEARCH, ""))
        if len(offered) > MAX_TOOLS:
            raise RequestError(f"tools: should have at most {MAX_TOOLS} items, in all namespaces.", param="tools")
    return offered


def _offer(tool: SingleTool, namespace: str) -> OfferedTool:
    name = _name_of(tool)
    full_name = qualified_name(namespace, name)
    if tool.type == "custom":
        return OfferedTool(custom_tool(full_name, tool.description, tool.format), "custom", name, namespace)
    return OfferedTool(Tool(full_name, tool.description, tool.parameters, tool.strict), "function", name, namespace)


def _name_of(tool: SingleTool) -> str:
    if tool.name is None:
        raise RequestError(f"tools: a {tool.type} needs a name.", param="tools")
    return tool.name
