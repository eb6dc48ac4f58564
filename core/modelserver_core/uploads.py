"""Reads a `multipart/form-data` body as it arrives, and bounds the disk that such bodies take.

An hour of audio is too large for a request's memory, so pods and the gateway both keep it in a temporary file.
"""

import asyncio
from collections.abc import AsyncIterable, Callable
from typing import Final

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from modelserver_core.protocol.errors import RequestError
from modelserver_core.protocol.timeouts import CLIENT_STALL_SECONDS
from modelserver_core.request_memory import MemoryLimits, Reservation

MAX_UPLOAD_BYTES: Final = 2**30
UPLOAD_SECONDS: Final = 1800
"""How long a whole upload may take."""
UPLOAD_DISK_LIMITS: Final = MemoryLimits(total=2048 * 2**20, share=1280 * 2**20, reserve=2**28, small_request=2**25)

_MAX_PARTS = 64
_MAX_BYTES_OUTSIDE_THE_FILE = 256 * 2**10


def _upload_too_large() -> RequestError:
    return RequestError(f"The upload is larger than {MAX_UPLOAD_BYTES // 2**20} MiB.", "request_too_large", 413)


def no_room_for_upload() -> RequestError:
    return RequestError("There is no room for so large an upload just now. Try again shortly.", "overloaded", 429)


async def receive_upload(
    parts: AsyncIterable[bytes], announced_size: int, disk: Reservation, write: Callable[[bytes], object]
) -> None:
    """Pass a body's parts to `write`, which runs in a thread. Raises RequestError past a limit of size or time."""
    if announced_size > MAX_UPLOAD_BYTES:
        raise _upload_too_large()
    now = asyncio.get_running_loop().time
    deadline = now() + UPLOAD_SECONDS
    try:
        async with asyncio.timeout(CLIENT_STALL_SECONDS) as timeout:
            async for part in parts:
                _reserve_disk(disk, disk.size + len(part))
                await asyncio.to_thread(write, part)
                timeout.reschedule(min(deadline, now() + CLIENT_STALL_SECONDS))
    except TimeoutError:
        message = f"The upload stalled for {CLIENT_STALL_SECONDS} seconds, or took more than {UPLOAD_SECONDS}."
        raise RequestError(message, "request_timeout", 408) from None


def _reserve_disk(disk: Reservation, size: int) -> None:
    if size > MAX_UPLOAD_BYTES:
        raise _upload_too_large()
    try:
        disk.resize(size)
    except RequestError:
        raise no_room_for_upload() from None


class FormReader:
    """Collects a form's text fields, and hands the content of its `file` field to `on_file_data`."""

    def __init__(self, content_type: str, on_file_data: Callable[[bytes], object] = lambda _: None) -> None:
        self.fields: list[tuple[str, bytearray]] = []
        """Each field's name and value, in order. A name may repeat."""
        self._has_file = False
        self._on_file_data = on_file_data
        self._is_in_file = False
        self._has_ended = False
        self._bytes_outside_file = 0
        self._headers: list[tuple[bytearray, bytearray]] = []
        media_type, options = parse_options_header(content_type)
        if media_type.lower() != b"multipart/form-data" or not options.get(b"boundary"):
            raise _invalid_form("its Content-Type must be multipart/form-data, with a boundary")
        try:
            self._parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_part_begin": self._headers.clear,
                    "on_header_begin": lambda: self._headers.append((bytearray(), bytearray())),
                    "on_header_field": lambda data, start, end: self._headers[-1][0].extend(data[start:end]),
                    "on_header_value": lambda data, start, end: self._headers[-1][1].extend(data[start:end]),
                    "on_headers_finished": self._begin_content,
                    "on_part_data": self._add_content,
                    "on_end": self._end,
                },
            )
        except FormParserError as error:
            raise _invalid_form(str(error)) from None

    def feed(self, data: bytes) -> None:
        """Read the next bytes of the body."""
        self._bytes_outside_file += len(data)
        try:
            self._parser.write(data)
        except FormParserError as error:
            raise _invalid_form(str(error)) from None
        if self._bytes_outside_file > _MAX_BYTES_OUTSIDE_THE_FILE:
            raise _invalid_form(f"it has more than {_MAX_BYTES_OUTSIDE_THE_FILE // 2**10} KiB besides its `file`")

    def finish(self) -> None:
        """Raise RequestError unless the form was whole, and had a file."""
        if not self._has_ended:
            raise _invalid_form("it ends before its last boundary")
        if not self._has_file:
            raise RequestError("file: Field required.", param="file")

    def values(self, name: str) -> list[str]:
        """Return the values of a text field."""
        return [value.decode(errors="replace") for field_name, value in self.fields if field_name == name]

    def _begin_content(self) -> None:
        headers = {bytes(name).lower(): bytes(value) for name, value in self._headers}
        _, options = parse_options_header(headers.get(b"content-disposition"))
        name = options.get(b"name", b"").decode(errors="replace")
        self._is_in_file = name == "file"
        if self._is_in_file and self._has_file:
            raise _invalid_form("it has more than one `file`")
        if len(self.fields) >= _MAX_PARTS:
            raise _invalid_form(f"it has more than {_MAX_PARTS} fields")
        if self._is_in_file:
            self._has_file = True
        else:
            self.fields.append((name, bytearray()))

    def _add_content(self, data: bytes, start: int, end: int) -> None:
        if self._is_in_file:
            self._bytes_outside_file -= end - start
            self._on_file_data(data[start:end])
        else:
            self.fields[-1][1].extend(data[start:end])

    def _end(self) -> None:
        self._has_ended = True


def _invalid_form(cause: str) -> RequestError:
    return RequestError(f"The request is not a valid form: {cause.rstrip('.')}.", "invalid_form")
