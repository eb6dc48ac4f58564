"""Finds markers in text that arrives in pieces."""

from collections.abc import Collection


def find_marker(text: str, markers: Collection[str]) -> tuple[int, str | None]:
    """The first marker and where it starts or, with None, where the text may be starting one."""
    found = [(start, -len(marker), marker) for marker in markers if (start := text.find(marker)) >= 0]
    if found:
        start, _, marker = min(found)
        return start, marker
    safe = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1), safe)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, safe)
        if start >= 0:
            safe = start
    return safe, None
