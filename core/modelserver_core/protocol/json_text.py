"""Repairs JSON as real clients send it."""

import re

_HIGH = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"%s(?!%s)|(?<!%s)%s" % (_HIGH, _LOW, _HIGH, _LOW))


def without_lone_surrogates(json: bytes) -> bytes:
    """Replace each half of an emoji, which JavaScript leaves where it cuts a string, by the replacement character."""
    if not _LONE_SURROGATE.search(json):
        return json
    # An escaped backslash must not be taken for the start of an escape. No JSON contains a null byte.
    if b"\0" in json:
        return json
    repaired = _LONE_SURROGATE.sub(rb"\\ufffd", json.replace(b"\\\\", b"\0"))
    return repaired.replace(b"\0", b"\\\\")
