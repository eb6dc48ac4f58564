"""Groups a reply's pieces into the blocks that the Anthropic and Responses protocols open and close."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from modelserver_serving.chat.reply import Piece


@dataclass
class Block:
    index: int
    kind: Literal["text", "reasoning", "call"]
    name: str
    id: str
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.parts)


Step = tuple[Literal["open", "add", "close"], Block]


class Blocks:
    def __init__(self, new_id: Callable[[], str]) -> None:
        self._new_id = new_id
        self.all: list[Block] = []

    def push(self, pieces: Iterable[Piece]) -> Iterator[Step]:
        """At `add`, the new text is the block's last part."""
        for kind, text in pieces:
            if kind != "arguments" and (kind == "call" or not self.all or self.all[-1].kind != kind):
                yield from self.close()
                self.all.append(Block(len(self.all), kind, text if kind == "call" else "", self._new_id()))
                yield "open", self.all[-1]
            if kind != "call":
                self.all[-1].parts.append(text)
                yield "add", self.all[-1]

    def close(self) -> Iterator[Step]:
        if self.all:
            yield "close", self.all[-1]


def blocks_of(pieces: Iterable[Piece], new_id: Callable[[], str]) -> list[Block]:
    blocks = Blocks(new_id)
    for _ in blocks.push(pieces):
        pass
    return blocks.all
