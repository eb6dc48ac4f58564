"""When a model's reasoning is closed for it."""

import pytest

from modelserver_serving.chat.formats import hermes
from modelserver_serving.chat.layout import call_in_reasoning
from modelserver_serving.engine.messages import ReasoningLimit
from modelserver_serving.engine.reasoning_limit import ReasoningWatch

BUDGET = 40
LIMIT = ReasoningLimit(BUDGET, "", "</think>", call_in_reasoning(hermes.FORMAT))


def closed_after(text):
    """Return how many characters the model writes before the closer is forced, or None."""
    watch = ReasoningWatch(LIMIT, [bytes([byte]) for byte in range(256)])
    for count, byte in enumerate(text.encode(), 1):
        watch.accept(byte)
        if watch.is_spent:
            return count
    return None


@pytest.mark.parametrize(
    ("start", "count"),
    [
        ("", BUDGET),
        ("I use <tool_call> tags.", BUDGET),
        ('<tool_call>\n{"name": "', None),
        ("a" * (BUDGET - 2) + "</think>", None),
        ("a" * (BUDGET - 2) + "</th", BUDGET + 3),
        ("<" * 99, BUDGET + len(LIMIT.closer)),
    ],
    ids=["plain", "mention of a call", "call", "own closer", "false closer", "endless false closers"],
)
def test_reasoning_is_closed_at_its_budget_unless_the_model_ends_it(start, count):
    assert closed_after(start + "a" * 99) == count
