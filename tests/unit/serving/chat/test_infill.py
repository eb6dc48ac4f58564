import pytest

from modelserver_serving.chat.infill import find_infill
from modelserver_serving.runners.vocabulary import Vocabulary


@pytest.mark.parametrize(
    ("tokens", "prompt"),
    [
        (["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"], [0, 1, 10, 3, 20, 2]),
        ([" <PRE>", " <SUF>", " <MID>"], [0, 1, 10, 2, 20, 3]),
        (["[PREFIX]", "[SUFFIX]", "[MIDDLE]"], [0, 2, 20, 1, 10]),
    ],
)
def test_prefix_and_suffix_go_where_the_model_expects_them(tokens, prompt):
    pieces = [text.encode() for text in ("<s>", *tokens)]
    infill = find_infill(Vocabulary(pieces, [0, 1, 2, 3], [], [], 0, True, {}, {}))
    assert infill.prompt([0, 10], [20]) == prompt
