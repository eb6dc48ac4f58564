"""Decides which models go to sleep so that another fits into memory. Pure."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple


class Room(Enum):
    """Whether there is memory for another replica."""

    FREE = auto()
    COMING = auto()
    """Not yet, but some is about to be given back."""
    LACKING = auto()


class Sleeper(NamedTuple):
    """A model that is awake and may sleep."""

    id: str
    memory: int
    is_busy: bool
    last_used_at: float
    has_just_woken: bool = False
    """Whether the requests that woke it have yet to reach it."""


def make_room(shortfall: int, draining_memory: int, sleepers: Sequence[Sleeper]) -> tuple[Room, list[str]]:
    """Return the state of the memory, and the models to put to sleep: the longest idle first, and busy ones last."""
    if shortfall <= 0:
        return Room.FREE, []
    if not draining_memory and not sleepers:
        return Room.LACKING, []
    chosen = []
    freed = draining_memory
    for sleeper in sorted(sleepers, key=lambda sleeper: (sleeper.is_busy, sleeper.last_used_at)):
        if freed < shortfall and not sleeper.has_just_woken:
            chosen.append(sleeper.id)
            freed += sleeper.memory
    return Room.COMING, chosen
