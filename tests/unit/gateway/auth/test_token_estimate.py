import pytest

from modelserver_core.sizing.images import USUAL_IMAGE_TOKENS
from modelserver_gateway.auth.token_estimate import BYTES_PER_TOKEN, estimate_tokens
from modelserver_gateway.auth.token_estimate import MAX_TOKENS_PER_CHOICE as UNBOUNDED
from modelserver_gateway.routing.inline_images import with_short_images
from modelserver_gateway.routing.request_fields import RequestFields
from tests.support.gateway import CHAT

COMPLETIONS = "/v1/completions"


def estimate(path, body):
    return estimate_tokens(path, RequestFields.parse(body.encode()), len(body))


@pytest.mark.parametrize(
    ("path", "body", "choices", "max_tokens"),
    [
        (CHAT, '{"n": null}', 1, UNBOUNDED),
        (CHAT, '{"n": 3, "max_tokens": 9, "max_completion_tokens": null}', 3, 9),
        (CHAT, '{"max_tokens": 1, "max_completion_tokens": 900}', 1, 900),
        (CHAT, '{"max_output_tokens": 1}', 1, UNBOUNDED),
        (CHAT, '{"n": "128", "max_tokens": 9e3}', 128, UNBOUNDED),
        (CHAT, '{"n": 1, "\\u006e": 5, "max_tokens": -1}', 5, UNBOUNDED),
        ("/v1/responses", '{"max_tokens": 1, "max_output_tokens": 70}', 1, 70),
        ("/v1/messages", '{"max_tokens": 70, "max_completion_tokens": 1}', 1, 70),
        (COMPLETIONS, '{"prompt": ["a, b", "c"], "n": 4, "max_tokens": 5}', 8, 5),
        (COMPLETIONS, '{"prompt": [1, 2, 3], "max_tokens": 5}', 1, 5),
        (COMPLETIONS, '{"prompt": [ [1, 2], [3]], "max_tokens": 5}', 2, 5),
        ("/v1/embeddings", '{"input": ["a", "b"], "n": 9}', 0, 0),
    ],
)
def test_no_spelling_of_a_request_makes_it_look_smaller_than_the_pod_takes_it(path, body, choices, max_tokens):
    result = estimate(path, body)
    assert (result.choices, result.max_tokens) == (choices, max_tokens)


def test_query_of_a_rerank_counts_once_for_each_document():
    body = f'{{"query": "{"word" * 100}", "documents": ["a", "b", {{"text": "c"}}]}}'
    assert estimate("/v1/rerank", body).prompt == pytest.approx(300, abs=20)


def test_large_image_counts_as_an_image_and_still_tells_prompts_apart():
    def shortened(data):
        return with_short_images(b'{"url": "data:image\\/png;base64,%s", "text": "Hello"}' % (data * 2**18))

    assert len(shortened(b"ab\\/c")) // BYTES_PER_TOKEN == pytest.approx(USUAL_IMAGE_TOKENS, abs=20)
    assert shortened(b"abcd").endswith(b'", "text": "Hello"}')
    assert shortened(b"abcd") == shortened(b"abcd") != shortened(b"abce")
