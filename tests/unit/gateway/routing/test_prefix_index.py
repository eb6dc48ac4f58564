import json

import pytest

from modelserver_core.protocol.errors import MAX_BODY_BYTES
from modelserver_gateway.routing.prefix_index import PrefixIndex, decode_hashes, encode_hashes, hash_blocks
from modelserver_gateway.routing.request_fields import RequestFields
from tests.support.gateway import body_hashes, chat_hashes


@pytest.mark.parametrize("field", ["tools", "system", "instructions", "input", "prompt", "messages"])
def test_every_part_of_the_prompt_is_hashed_to_its_end(field):
    first = body_hashes({"messages": ["b" * 999]} | {field: ["a" * 5000 + "x" * 999]})
    second = body_hashes({"messages": ["b" * 999]} | {field: ["a" * 5000 + "y" * 999]})
    assert first[:19] == second[:19]
    assert first[-1] != second[-1]


def test_least_recently_used_prompt_is_evicted_from_its_end():
    index = PrefixIndex(cache_tokens=820)
    older = chat_hashes("a" * 3072)
    newer = chat_hashes("b" * 3072)
    index.add(older)
    index.add(newer)
    assert index.cached_bytes(older) == 1024
    assert index.cached_bytes(newer) == 3072


def test_hashes_of_the_longest_prompt_fit_a_header():
    hashes = hash_blocks(bytes(MAX_BODY_BYTES))
    header = encode_hashes(hashes)
    assert len(header) < 8000
    assert decode_hashes(header) == hashes


def test_billing_header_and_half_an_emoji_do_not_disturb_a_prompts_hashes():
    def hashes(turn):
        system = [{"text": f"x-anthropic-billing-header: cch={turn};"}, {"text": "a" * 1000 + "\ud83e"}]
        return RequestFields.parse(json.dumps({"system": system}).encode()).block_hashes()

    assert hashes(1) == hashes(22) != []
