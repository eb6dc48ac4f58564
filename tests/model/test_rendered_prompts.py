"""The routes that show a request's prompt, or count its tokens."""

import pytest

from tests.support.server import user

PROMPT = "<|im_start|>system\nSé brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "system", "content": "Sé brief."}, *user("Hi")]}),
        ("/v1/responses", {"instructions": "Sé brief.", "input": "Hi"}),
        ("/v1/messages", {"system": "Sé brief.", "messages": user("Hi"), "max_tokens": 1}),
    ],
)
def test_render_shows_the_prompt_that_the_same_request_is_answered_from(server, path, body):
    rendered = server.http.post(f"{path}/render", json=body).json()
    assert rendered == {"prompt": PROMPT, "prompt_tokens": len(server.tokenize(PROMPT))}


def test_input_tokens_are_those_that_a_response_reports(server):
    request = {"model": "any", "instructions": "Be brief.", "input": "Hi"}
    counted = server.openai.responses.input_tokens.count(**request)
    assert counted.input_tokens == server.openai.responses.create(**request, max_output_tokens=1).usage.input_tokens
