from hypothesis import given
from hypothesis import strategies as st

from modelserver_serving.chat.decoding import Decoder, TokenBytes
from modelserver_serving.chat.output import OutputParserConfig
from modelserver_serving.chat.reply import FinishReason
from modelserver_serving.runners.vocabulary import Vocabulary

ALPHABET = "ab é😀\n"


def decode(token_bytes, stops=()):
    """Decode tokens with these bytes until the token limit ends them. Returns the text and the finish reason."""
    vocabulary = Vocabulary([*token_bytes, b"-"], [], [], [], None, False, {}, {})
    decoder = Decoder(TokenBytes(vocabulary), OutputParserConfig(), stops)
    pieces = []
    for token in range(len(token_bytes)):
        pieces += decoder.push(token)
    pieces += decoder.finish(ran_out=True)
    return "".join(piece.text for piece in pieces), decoder.ending


def split(data, sizes):
    """Cut bytes into parts of the given sizes, and a last one with the rest."""
    parts = []
    for size in sizes:
        parts.append(data[:size])
        data = data[size:]
    return [*parts, data]


@given(
    text=st.text(ALPHABET, max_size=30),
    stop=st.text(ALPHABET, min_size=1, max_size=3),
    sizes=st.lists(st.integers(1, 5), max_size=40),
)
def test_characters_and_stop_strings_survive_any_split_into_tokens(text, stop, sizes):
    decoded, finish_reason = decode(split(text.encode(), sizes), [stop])
    assert decoded == text.partition(stop)[0]
    if stop in text:
        assert finish_reason == FinishReason("stop", stop)
    else:
        assert finish_reason == FinishReason("length")


def test_text_that_might_have_begun_a_stop_string_is_released_at_the_end():
    text, _ = decode([b"one E", b"N"], stops=["END"])
    assert text == "one EN"


def test_character_cut_off_by_the_token_limit_is_marked():
    text, _ = decode([b"a", "😀".encode()[:2]])
    assert text == "a\ufffd"
