"""Turns a conversation into prompt text."""

import logging
import re
from collections.abc import Callable, Sequence

from modelserver_core.spec.resource import Spec
from modelserver_serving.chat.escaping import Escaper
from modelserver_serving.chat.formats.format import Format
from modelserver_serving.chat.history import template_messages, template_tools
from modelserver_serving.chat.image_places import render_with_images, with_numbered_marks
from modelserver_serving.chat.layout import StateName
from modelserver_serving.chat.output import ReplyPlan, reasoning_budget
from modelserver_serving.chat.request import Conversation, Message, unsupported
from modelserver_serving.chat.schemas.limits import check_tool_schemas
from modelserver_serving.chat.template import Template
from modelserver_serving.chat.tool_text import with_calls_as_text, with_tool_prompt
from modelserver_serving.runners.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_TAG = re.compile(r"<.+>|\[.+\]")


class Prompter:
    """Renders conversations with one model's chat templates."""

    def __init__(self, vocabulary: Vocabulary, spec: Spec) -> None:
        sources = {"default": spec.chat_template} if spec.chat_template else vocabulary.chat_templates
        if "default" not in sources:
            log.warning("This model has no chat template, so the plain one (`Role: text` lines) is used")
        self._default_template = Template(sources.get("default", "plain"), vocabulary.template_tokens)
        self._tool_template = self._default_template
        if "tool_use" in sources:
            self._tool_template = Template(sources["tool_use"], vocabulary.template_tokens)
        self._defaults = spec.defaults
        self._escaper = Escaper(_tokens_to_escape(vocabulary, self._tool_template))

    @property
    def has_reasoning(self) -> bool:
        return self._default_template.has_reasoning

    def prompt(self, conversation: Conversation) -> tuple[list[str], ReplyPlan]:
        """Return the prompt, in parts that must be tokenized separately, and what is known about the reply.

        Each image is one of the marks of `image_places`.
        """
        conversation.check()
        if conversation.is_constrained:
            check_tool_schemas(conversation)
        template = self._tool_template if conversation.callable_tools else self._default_template
        reply_format = template.reply_format
        history, reply_start = _split_off_reply_start(conversation)
        if conversation.is_constrained and reply_start:
            raise unsupported("A prefill together with a JSON schema or a forced tool call")
        text = self._render(template, conversation, with_numbered_marks(history))
        if conversation.is_constrained:
            # The grammar chooses between an answer and a call, so the template must not.
            text = text.removesuffix(reply_format.answer_header)
        answer_tags = reply_format.answer_tags(text)

        variables = self._defaults.chat_template_kwargs | conversation.template_variables
        budget = reasoning_budget(conversation, variables.get("enable_thinking"))
        if budget == 0 or reply_start:
            text = _close_reasoning(text, reply_format)
        if (reply_start or conversation.gbnf is not None) and not text.endswith(reply_format.answer_header):
            text += reply_format.answer_header

        state: StateName = "reasoning" if _ends_in_reasoning(text, reply_format) else "start"
        if reply_start:
            if text.endswith(":"):  # As in the plain template's "Assistant:".
                text += " "
            text += self._escaper.escape(reply_start)
            state = "text"
        return self._escaper.parts(text), ReplyPlan(conversation, template, state, answer_tags, budget)

    def _render(self, template: Template, conversation: Conversation, history: Sequence[Message]) -> str:
        """Render the template, with everything that a client wrote escaped."""
        escaper = self._escaper
        messages = escaper.escape(template_messages(conversation, history, template, self._defaults.system))
        escape_content: Callable[[str], str] = escaper.escape
        if "replace" in template.source:
            escape_content = escaper.escape_for_editing
            for message in messages:
                message["content"] = escape_content(message["content"])
        messages = with_calls_as_text(messages, template)
        messages = with_tool_prompt(messages, conversation.callable_tools, template, escape_content)
        tools = None
        if conversation.callable_tools and template.tool_format:
            tools = escaper.escape(template_tools(conversation.callable_tools, template.tool_format))
        variables = escaper.escape(self._defaults.chat_template_kwargs | conversation.template_variables)
        placeholder = template.image_placeholder if conversation.images else ""
        text = render_with_images(lambda messages: template.render(messages, tools, variables), messages, placeholder)
        return template.reply_format.finish_prompt(text)


def _tokens_to_escape(vocabulary: Vocabulary, template: Template) -> list[str]:
    """Return the text of every token that steers the model, and which users' text must therefore not produce."""

    def text_of(token: int) -> str:
        return vocabulary.pieces[token].decode(errors="replace")

    texts = [text_of(token) for token in vocabulary.control]
    markers = template.tool_format.tool_call_markers if template.tool_format else []
    # Some vocabularies list such tags as ordinary added tokens.
    for text in map(text_of, vocabulary.added):
        is_tag = _TAG.fullmatch(text) and ("|" in text or text in template.source)
        if is_tag or text in markers:
            texts.append(text)
    return texts


def _split_off_reply_start(conversation: Conversation) -> tuple[Sequence[Message], str]:
    """Return the messages to render, and the text of a final assistant message that the reply is to continue."""
    last = conversation.messages[-1]
    if conversation.continues_last_message and last.role == "assistant" and not last.calls:
        return conversation.messages[:-1], last.content
    return conversation.messages, ""


def _ends_in_reasoning(prompt: str, reply_format: Format) -> bool:
    return prompt.rstrip().endswith(reply_format.reasoning_opener)


def _close_reasoning(prompt: str, reply_format: Format) -> str:
    """Close the reasoning, if the template has opened it."""
    if _ends_in_reasoning(prompt, reply_format):
        return f"{prompt}\n{reply_format.reasoning_closer}\n\n"
    return prompt
