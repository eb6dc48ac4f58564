"""A model's chat template, and the features that it supports, which are detected by rendering probe messages."""

from copy import deepcopy
from dataclasses import replace
from datetime import date
from functools import cached_property
from typing import Any

from modelserver_core.protocol.errors import RequestError
from modelserver_serving.chat.formats import FORMATS, GENERIC, REASONING_FORMATS
from modelserver_serving.chat.formats.format import Format
from modelserver_serving.chat.formats.syntax import write_json
from modelserver_serving.chat.jinja import compile_template, render_template
from modelserver_serving.chat.layout import free_layout
from modelserver_serving.chat.parsers.marked import MarkedSplitter
from modelserver_serving.chat.reply import Answer
from modelserver_serving.chat.request import Tool, ToolCall
from modelserver_serving.chat.schemas.tools import enforce

Json = dict[str, Any]

_BUILT_IN_TEMPLATES = {
    "chatml": (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    "plain": (
        "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n"
        "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
    ),
}
# A model that was not trained on a built-in template has no token that ends its turn, so stop strings do that.
_BUILT_IN_STOPS = {"chatml": ("<|im_end|>",), "plain": ("\nUser:", "\nSystem:", "\nAssistant:")}

_PROBE_CALL = ToolCall("probe", {"city": "Oslo"}, "a1b2c3d4e")
_PROBE_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "d"}}}
_PROBE_FUNCTION = {"name": "probe", "description": "probe-description", "parameters": _PROBE_SCHEMA}
_PROBE_TOOLS = [{"type": "function", "function": _PROBE_FUNCTION}]
_PROBE_SYSTEM = {"role": "system", "content": "probe-system"}
_PROBE_QUESTION = {"role": "user", "content": "probe-question"}
_PROBE_ANSWER = {"role": "assistant", "content": "probe-answer"}
_PROBE_RESULT = {"role": "tool", "content": "probe-result", "name": _PROBE_CALL.name, "tool_call_id": _PROBE_CALL.id}


def template_tool_call(call: ToolCall) -> Json:
    """Return a tool call as the dictionary that templates expect."""
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


_PROBE_TOOL_ROUND: list[Json] = [{**_PROBE_ANSWER, "tool_calls": [template_tool_call(_PROBE_CALL)]}, _PROBE_RESULT]


class Template:
    """A chat template, given as Jinja source or as the name of a built-in one.

    `special_tokens` holds the variables such as `bos_token`.
    """

    def __init__(self, name_or_source: str, special_tokens: dict[str, str]) -> None:
        self.source = _BUILT_IN_TEMPLATES.get(name_or_source, name_or_source)
        self.stops = _BUILT_IN_STOPS.get(name_or_source, ())
        self._special_tokens = special_tokens
        self._compiled = compile_template(self.source)
        self._needs_variables = False
        """Whether it fails unless it has a list of tools, as Command R+'s does, or FireFunction's own variables."""
        self._needs_reasoning_field = False
        """Whether it fails unless each of the assistant's messages has reasoning, if only an empty one."""
        self._needs_parts = False
        """Whether it loses a message's text unless that is in a list of parts, as SmolVLM's does."""
        if "probe-question" not in self._probe([_PROBE_QUESTION]):
            self._needs_parts = "probe-question" in self._probe([_with_parts(_PROBE_QUESTION)])
        self._needs_variables = not self._probe([_PROBE_QUESTION])
        self._needs_reasoning_field = not self._probe([_PROBE_QUESTION, _PROBE_ANSWER, _PROBE_QUESTION])

    def render(
        self, messages: list[Json], tools: list[Json] | None, variables: Json, add_generation_prompt: bool = True
    ) -> str:
        """Return the prompt text. The client's `variables` cannot override the standard ones."""
        if self._needs_variables:
            variables = {"functions": "", "datetime": date.today().isoformat()} | variables
            tools = tools or []
        if self._needs_reasoning_field:
            messages = [{"reasoning_content": ""} | message for message in messages]
        if self._needs_parts:
            messages = [_with_parts(message) for message in messages]
        standard = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        return render_template(self._compiled, variables | standard | self._special_tokens)

    @cached_property
    def image_placeholder(self) -> str:
        """What the template writes for an image between two texts. It is empty if the template knows no images."""
        parts = [{"type": "text", "text": "probe-before"}, {"type": "image"}, {"type": "text", "text": "probe-after"}]
        rendered = self._probe([{"role": "user", "content": parts}])
        between, found, _ = rendered.partition("probe-before")[2].partition("probe-after")
        prints_the_list = "type" in between
        return between if found and between.strip() and not prints_the_list else ""

    @cached_property
    def supports_system_role(self) -> bool:
        messages = [_PROBE_SYSTEM, _PROBE_QUESTION]
        # A template that is made for tools may fail without any.
        rendered = self._probe(messages) or self._probe(messages, _PROBE_TOOLS)
        return "probe-system" in rendered

    @cached_property
    def supports_parallel_calls(self) -> bool:
        if not self.writes_tool_calls:
            return True
        second_call = replace(_PROBE_CALL, arguments={"city": "probe-second"})
        return "probe-second" in self._probe_tool_calls(_PROBE_CALL, second_call)

    @cached_property
    def needs_user_first(self) -> bool:
        """Whether the template rejects a conversation that starts with the assistant, or loses some of it."""
        return self._needs_between([], _PROBE_QUESTION, [*_PROBE_TOOL_ROUND, _PROBE_ANSWER, _PROBE_QUESTION]) or (
            self._needs_between([], _PROBE_QUESTION, [_PROBE_ANSWER, _PROBE_QUESTION])
        )

    @cached_property
    def needs_a_user_turn(self) -> bool:
        """Whether the template, given a system prompt alone, fails, loses it, or opens no turn for the model."""
        alone = self._probe([_PROBE_SYSTEM], _PROBE_TOOLS, add_generation_prompt=True)
        return "probe-system" not in alone or alone == self._probe([_PROBE_SYSTEM], _PROBE_TOOLS)

    @cached_property
    def keeps_system_after_results(self) -> bool:
        """Mistral Nemo's template puts the system prompt into the last message, and only if that is the user's."""
        rendered = self._probe([_PROBE_SYSTEM, _PROBE_QUESTION, *_PROBE_TOOL_ROUND], _PROBE_TOOLS)
        return not rendered or "probe-system" in rendered

    @cached_property
    def needs_answer_after_tools(self) -> bool:
        """Whether the template rejects a user message that directly follows tool results."""
        return self._needs_between([_PROBE_QUESTION, *_PROBE_TOOL_ROUND], _PROBE_ANSWER, [_PROBE_QUESTION])

    @cached_property
    def has_reasoning(self) -> bool:
        reply_format = self.reply_format
        # The templates of formats with headers put their markers together from parts.
        return bool(reply_format.answer_header) or reply_format.reasoning_closer in self.source

    @cached_property
    def lists_tools(self) -> bool:
        return "probe-description" in self._probe([_PROBE_QUESTION], _PROBE_TOOLS)

    @cached_property
    def writes_tool_calls(self) -> bool:
        """Whether past tool calls can be left to the template. If not, they go into the messages' content."""
        if self.tool_format is None:
            return False
        if self.tool_format.write_calls is None:
            return True
        # Some templates drop a call that comes with text, and some open only the first call of a conversation.
        rendered = self._probe([_PROBE_QUESTION, *_PROBE_TOOL_ROUND, *_PROBE_TOOL_ROUND], _PROBE_TOOLS)
        return rendered.partition("probe-question")[2].count(self.tool_format.opener) == 2

    @cached_property
    def reply_format(self) -> Format:
        """The format in which replies are parsed. Without a `tool_format`, tools use the generic tool prompt."""
        if self.tool_format:
            return self.tool_format
        for candidate in REASONING_FORMATS:
            if candidate.template_hint in self.source:
                return candidate
        return GENERIC

    @cached_property
    def tool_format(self) -> Format | None:
        """The model's own format for tool calls, if it is a known one."""
        for candidate in FORMATS:
            if candidate.template_hint not in self.source:
                continue
            call = replace(_PROBE_CALL, id=candidate.call_id(_PROBE_CALL, 0))
            assistant_turn = self._probe_tool_calls(call).partition("probe-question")[2]
            if candidate.write_calls or _parses_probe_call(candidate, assistant_turn):
                return candidate
        return None

    def _needs_between(self, before: list[Json], message: Json, after: list[Json]) -> bool:
        """Return whether the template accepts the messages `before` and `after` only with `message` between them."""
        without = self._probe([*before, *after], _PROBE_TOOLS)
        with_message = self._probe([*before, message, *after], _PROBE_TOOLS)
        if not without:
            return bool(with_message)
        city = _PROBE_CALL.arguments["city"]
        return without.count(city) < with_message.count(city)

    def _probe_tool_calls(self, *calls: ToolCall) -> str:
        answer = {"role": "assistant", "content": "", "tool_calls": [template_tool_call(call) for call in calls]}
        return self._probe([_PROBE_QUESTION, answer], _PROBE_TOOLS)

    def _probe(self, messages: list[Json], tools: list[Json] | None = None, add_generation_prompt: bool = False) -> str:
        """Render messages, and return an empty string if the template rejects them."""
        try:
            return self.render(deepcopy(messages), deepcopy(tools), {}, add_generation_prompt)
        except RequestError:
            return ""


def _with_parts(message: Json) -> Json:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _parses_probe_call(candidate: Format, rendered: str) -> bool:
    """Return whether a format finds exactly the probe's tool call in the rendered text."""
    layout = free_layout(candidate, has_tools=True, has_reasoning=False, answer_tags=())
    tool = enforce(Tool(_PROBE_CALL.name, parameters=_PROBE_SCHEMA))
    splitter = MarkedSplitter(layout, "start", candidate.calls, [tool], max_calls=None)
    if candidate.bare_json:
        rendered = "{" + rendered.partition("{")[2]
    answer = Answer(splitter.push(rendered) + splitter.finish())
    return [(call.name, call.arguments) for call in answer.calls()] == [
        (_PROBE_CALL.name, write_json(_PROBE_CALL.arguments))
    ]
