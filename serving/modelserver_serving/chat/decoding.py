"""Detokenizes one choice as it streams: assembles whole characters, parses the output, and cuts at stop strings."""

import codecs
from collections.abc import Sequence

from modelserver_serving.chat.markers import find_marker
from modelserver_serving.chat.output import OutputParserConfig
from modelserver_serving.chat.reply import Alternative, FinishReason, Piece, ScoredToken
from modelserver_serving.engine.messages import Score
from modelserver_serving.runners.vocabulary import Vocabulary


class TokenBytes:
    """The bytes of each token, and the special tokens: all that the API process needs of a tokenizer to decode."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.pieces = vocabulary.pieces
        """Each token's bytes, by its id."""
        self.control = frozenset(vocabulary.control)
        self.end = frozenset(vocabulary.end)
        """The tokens that end a generation."""
        self.added_bos = vocabulary.bos if vocabulary.adds_bos else None
        """The BOS token, if the tokenizer starts every prompt with it."""
        self.longest = max(map(len, self.pieces))
        """The length of the longest token, in bytes."""

    def scored(self, token: int, score: Score) -> ScoredToken:
        """Return a token's logprobs with bytes in place of token ids."""
        top = [Alternative(self.pieces[other], logprob) for other, logprob in score.top]
        return ScoredToken(Alternative(self.pieces[token], score.logprob), top)


class Decoder:
    """Turns one choice's tokens into pieces. It sets `ending` once the choice is over."""

    def __init__(self, tokens: TokenBytes, parser_config: OutputParserConfig, stops: Sequence[str]) -> None:
        self.splitter = parser_config.new_splitter()
        self.ending: FinishReason | None = None
        self._tokens = tokens
        self._requested_stops = stops
        self._stops = [stop for stop in (*stops, *parser_config.template_stops) if stop]
        self._markers = parser_config.markers
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._possible_stop = ""
        """Text that is held back because it may be the start of a stop string."""
        self._has_tool_calls = False

    def push(self, token: int) -> list[Piece]:
        """Take the next token, and return the pieces that can be sent now."""
        data = self._tokens.pieces[token]
        is_hidden = token in self._tokens.control and not self._is_part_of_marker_or_stop(data)
        if is_hidden or token in self._tokens.end:
            return []
        return self._apply_stops(self.splitter.push(self._utf8.decode(data)))

    def finish(self, ran_out: bool) -> list[Piece]:
        """Return whatever was held back, and set `ending`. `ran_out` says that the token limit ended the choice."""
        last_text = self._utf8.decode(b"", final=True)
        pieces = self._apply_stops(self.splitter.push(last_text) + self.splitter.finish())
        if self.ending is None:
            pieces += self._release_held_text()
            if ran_out:
                self.ending = FinishReason("length")
            elif self._has_tool_calls:
                self.ending = FinishReason("tool_calls")
            else:
                self.ending = FinishReason("stop")
        return pieces

    def _is_part_of_marker_or_stop(self, data: bytes) -> bool:
        text = data.decode(errors="replace")
        return any(text in marker for marker in (*self._markers, *self._stops))

    def _apply_stops(self, pieces: list[Piece]) -> list[Piece]:
        """Return the pieces up to where the choice must end. Stop strings never apply in reasoning or a tool call."""
        kept: list[Piece] = []
        for piece in pieces:
            if self.ending:
                break
            if piece.kind == "text":
                kept += self._cut_at_stop_string(piece.text)
                continue
            kept += self._release_held_text()
            kept.append(piece)
            if piece.kind == "call":
                self._has_tool_calls = True
        if self.splitter.is_done and self.ending is None:
            self.ending = FinishReason("tool_calls")
        return kept

    def _cut_at_stop_string(self, text: str) -> list[Piece]:
        text = self._possible_stop + text
        end, stop = find_marker(text, self._stops)
        self._possible_stop = text[end:]
        if stop is not None:
            self.ending = self._finish_reason_at(stop)
        return [Piece("text", text[:end])] if end > 0 else []

    def _finish_reason_at(self, stop: str) -> FinishReason:
        if self._has_tool_calls:
            return FinishReason("tool_calls")
        return FinishReason("stop", stop if stop in self._requested_stops else None)

    def _release_held_text(self) -> list[Piece]:
        text = self._possible_stop
        self._possible_stop = ""
        return [Piece("text", text)] if text else []
