"""`suffix` on a tiny random model that has fill-in-the-middle tokens."""

from dataclasses import replace

import pytest

from tests.support.families import FAMILIES
from tests.support.family_files import tiny_repository
from tests.support.server import Server

pytestmark = pytest.mark.slow

PREFIX = "def add(a, b):"
SUFFIX = "    return c"


@pytest.mark.parametrize("backend", ["llama-cpp", "transformers"])
def test_suffix_gives_the_answer_of_a_prompt_written_out_in_the_models_tokens(backend):
    [qwen] = [family for family in FAMILIES if family.name == "Qwen3"]
    # A tiny model's tokenizer gets each control token of its family's call.
    coder = replace(qwen, name="Qwen3 with infill", call="<|fim_prefix|><|fim_suffix|><|fim_middle|>")
    with Server(model=str(tiny_repository(coder)), backend=backend, contextLength=1024) as server:
        options = {"model": "a", "max_tokens": 4, "temperature": 0}
        filled = server.lenient_openai().completions.create(prompt=PREFIX, suffix=SUFFIX, **options)
        written_out = f"<|fim_prefix|>{PREFIX}<|fim_suffix|>{SUFFIX}<|fim_middle|>"
        expected = server.lenient_openai().completions.create(prompt=written_out, **options)
    assert filled.usage.prompt_tokens == expected.usage.prompt_tokens
    assert expected.usage.prompt_tokens_details.cached_tokens == expected.usage.prompt_tokens - 1
    assert filled.choices[0].text == expected.choices[0].text
