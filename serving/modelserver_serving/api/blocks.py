"""Groups a reply's pieces into the content blocks that the Messages and Responses APIs open, fill and close."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import pydantic_core

from modelserver_serving.chat.reply import Piece

BlockKind = Literal["text", "reasoning", "call"]


@dataclass
class Block:
    """A run of text, a run of reasoning, or one tool call."""

    index: int
    kind: BlockKind
    id: str
    tool_name: str = ""
    call_id: str = ""
    """As in `Piece`."""
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The text so far. For a tool call, that is its arguments."""
        return "".join(self.parts)

    @property
    def arguments(self) -> Any:
        """A tool call's arguments, parsed. One that the token limit cut short keeps those that are whole."""
        try:
            return pydantic_core.from_json(self.text or "{}", allow_partial=True)
        except ValueError:  # Nested too deeply, or the end of an upstream's malformed call.
            return {}


class BlockChange(NamedTuple):
    """One step in building the blocks. At `append`, the new text is the block's last part."""

    action: Literal["open", "append", "close"]
    block: Block


class BlockBuilder:
    """Builds blocks from pieces as they arrive. Its iterators are lazy, so a block is as it was at each change."""

    def __init__(self, new_id: Callable[[], str]) -> None:
        self._new_id = new_id
        self.blocks: list[Block] = []

    def push(self, pieces: Iterable[Piece]) -> Iterator[BlockChange]:
        """Add pieces, and yield the changes that they make."""
        for kind, text, call_id in pieces:
            if kind == "call":
                yield from self._open("call", text, call_id)
                continue
            if kind != "arguments" and not self._is_open(kind):
                yield from self._open(kind)
            block = self.blocks[-1]
            block.parts.append(text)
            yield BlockChange("append", block)

    def close(self) -> Iterator[BlockChange]:
        """Close the last block, if there is one."""
        if self.blocks:
            yield BlockChange("close", self.blocks[-1])

    def _is_open(self, kind: BlockKind) -> bool:
        return bool(self.blocks) and self.blocks[-1].kind == kind

    def _open(self, kind: BlockKind, tool_name: str = "", call_id: str = "") -> Iterator[BlockChange]:
        yield from self.close()
        block = Block(len(self.blocks), kind, self._new_id(), tool_name, call_id)
        self.blocks.append(block)
        yield BlockChange("open", block)


def build_blocks(pieces: Iterable[Piece], new_id: Callable[[], str]) -> list[Block]:
    """Return the blocks of a whole reply."""
    builder = BlockBuilder(new_id)
    for _ in builder.push(pieces):
        pass
    return builder.blocks
