"""Where a sharded model's layers are. It crosses to the API process, so it needs no model library."""

import msgspec


class Layout(msgspec.Struct, frozen=True):
    shards: list[tuple[str, int, int]] = []
    """Each worker's address, with its first and last layer."""
    needs: list[int] = []
    """Each worker's memory for the same cache, in a chain of one, of two and so on."""
