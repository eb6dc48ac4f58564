"""Parses the headers of GGUF and safetensors files, and JSON configs, from the start of a stream.

The libraries' own readers need the whole file, and take seconds for a vocabulary.
"""

import json
import math
import struct
from pathlib import Path
from typing import IO, Any

from modelserver_core.spec.status import ModelServerError

Header = dict[str, Any]

MAX_HEADER_BYTES = 256 * 2**20
_MAX_READ_BYTES = 32 * 2**20
_MAX_GGUF_KEYS = 10_000
_MAX_KEPT_STRING_BYTES = 256
# Longer than any array that has an entry for each layer.
_MAX_KEPT_ARRAY_LENGTH = 1024

_GGUF_VERSIONS = (2, 3)
_GGUF_STRING = 8
_GGUF_ARRAY = 9
# The `struct` format of each numeric GGUF type.
_GGUF_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


def is_gguf_file(path: Path) -> bool:
    """Tell by a file's first bytes, since Ollama names its files after their digests."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def read_header(name: str, stream: IO[bytes], is_gguf: bool = False) -> Header:
    """Parse the start of a file, in the format that its name implies unless it is known to be GGUF.

    GGUF gives its metadata. Safetensors gives the number of `parameters`, how many of them are `mxfp4`, and the size
    of its `largest` tensor. Any other file is read as a JSON object.
    """
    try:
        if is_gguf or name.lower().endswith(".gguf"):
            return _read_gguf(_BoundedReader(stream))
        if name.endswith(".safetensors"):
            return _read_safetensors(_BoundedReader(stream))
        return dict(json.loads(stream.read(_MAX_READ_BYTES)))
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        message = f"{name} is not a model's file ({error}): spec.model must name the file itself, not a page."
        raise ModelServerError("NotAModel", message) from None


class _BoundedReader:
    """Reads little-endian values, and raises ValueError before it reads more than a header may hold."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._remaining_bytes = MAX_HEADER_BYTES

    def read(self, count: int) -> bytes:
        self._remaining_bytes -= count
        if count > _MAX_READ_BYTES or self._remaining_bytes < 0:
            raise ValueError("its header is too large")
        data = self._stream.read(count)
        if len(data) < count:
            raise ValueError("it ends inside its header")
        return data

    def read_number(self, struct_format: str) -> Any:
        data = self.read(struct.calcsize(struct_format))
        return struct.unpack(f"<{struct_format}", data)[0]

    def read_length_prefixed(self) -> bytes:
        return self.read(self.read_number("Q"))


def _read_gguf(reader: _BoundedReader) -> Header:
    if reader.read(4) != b"GGUF" or reader.read_number("I") not in _GGUF_VERSIONS:
        raise ValueError("it does not start as GGUF does")
    reader.read_number("Q")  # The number of tensors.
    key_count = reader.read_number("Q")
    if key_count > _MAX_GGUF_KEYS:
        raise ValueError("its header is too large")
    metadata = {}
    for _ in range(key_count):
        key = _read_gguf_value(reader, _GGUF_STRING)
        value_type = reader.read_number("I")
        metadata[key] = _read_gguf_value(reader, value_type)
    return metadata


def _read_gguf_value(reader: _BoundedReader, value_type: int) -> Any:
    if value_type == _GGUF_STRING:
        return reader.read_length_prefixed()[:_MAX_KEPT_STRING_BYTES].decode(errors="replace")
    if value_type == _GGUF_ARRAY:
        return _read_gguf_array(reader)
    return reader.read_number(_GGUF_NUMBERS[value_type])


def _read_gguf_array(reader: _BoundedReader) -> list[Any] | range:
    """Read a short array of numbers. Any other array is skipped, and a `range` of its length stands for it."""
    item_type = reader.read_number("I")
    length = reader.read_number("Q")
    if item_type == _GGUF_STRING:
        for _ in range(length):
            reader.read_length_prefixed()
        return range(length)
    item_format = _GGUF_NUMBERS[item_type]
    data = reader.read(length * struct.calcsize(item_format))
    if length > _MAX_KEPT_ARRAY_LENGTH:
        return range(length)
    return list(struct.unpack(f"<{length}{item_format}", data))


def _read_safetensors(reader: _BoundedReader) -> Header:
    tensors = dict(json.loads(reader.read_length_prefixed()))
    tensors.pop("__metadata__", None)
    sizes = {name: math.prod(map(int, tensor["shape"])) for name, tensor in tensors.items()}
    largest = max(sizes.values(), default=0)
    mxfp4 = 0
    for name in tensors:
        # MXFP4 stores a tensor as NAME_blocks, with two weights in each byte, and NAME_scales.
        scales = name.removesuffix("_blocks") + "_scales"
        if name.endswith("_blocks") and scales in sizes:
            mxfp4 += 2 * sizes.pop(name)
            del sizes[scales]
    return {"parameters": sum(sizes.values()) + mxfp4, "mxfp4": mxfp4, "largest": largest}
