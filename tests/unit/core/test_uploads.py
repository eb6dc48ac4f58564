import asyncio
import random

import httpx2
import pytest

from modelserver_core import uploads
from modelserver_core.protocol.errors import RequestError
from modelserver_core.request_memory import MemoryLedger, MemoryLimits
from modelserver_core.uploads import FormReader, receive_upload

FILE = ("file", ("a.wav", b"\r\n--" + bytes(range(256)) * 20))


def form(*parts):
    request = httpx2.Request("POST", "http://localhost", files=parts)
    return request.headers["content-type"], request.read()


def read(content_type, body, step):
    file = bytearray()
    reader = FormReader(content_type, file.extend)
    for start in range(0, len(body), step):
        reader.feed(body[start : start + step])
    reader.finish()
    return reader, file


@pytest.mark.parametrize("step", [1, *random.Random(0).sample(range(2, 6000), 5)])
def test_form_reads_the_same_however_it_is_cut(step):
    reader, file = read(
        *form(("list[]", (None, "a")), FILE, ("prompt", (None, "Grüße")), ("list[]", (None, "b"))), step
    )
    assert (file, reader.values("prompt"), reader.values("list[]")) == (FILE[1][1], ["Grüße"], ["a", "b"])


@pytest.mark.parametrize(
    ("content_type", "body", "cause"),
    [
        ("application/json", b"{}", "multipart/form-data"),
        (form(FILE)[0], b"no boundary here", "not a valid form"),
        (*form(("model", (None, "a"))), "file: Field required"),
        (*form(FILE, FILE), "more than one"),
        (*form(FILE, *[("a", (None, "b"))] * 65), "64 fields"),
        (*form(FILE, ("prompt", (None, "a" * 2**18))), "256 KiB"),
    ],
    ids=["json", "garbage", "no-file", "two-files", "fields", "long-field"],
)
def test_bad_form_names_its_cause(content_type, body, cause):
    with pytest.raises(RequestError, match=cause):
        read(content_type, body, 4096)


def test_form_that_was_cut_off_is_refused():
    content_type, body = form(FILE)
    with pytest.raises(RequestError, match="ends before"):
        read(content_type, body[:-100], 4096)


@pytest.mark.parametrize(
    ("announced", "room", "status", "written"), [(101, 999, 413, 0), (0, 999, 413, 10), (0, 55, 429, 5)]
)
def test_endless_upload_stops_at_the_limit_or_when_its_share_of_the_disk_is_full(
    monkeypatch, announced, room, status, written
):
    async def endless():
        while True:
            yield bytes(10)

    monkeypatch.setattr(uploads, "MAX_UPLOAD_BYTES", 100)
    ledger = MemoryLedger(MemoryLimits(total=2 * room, share=room, reserve=0, small_request=0))
    parts = []
    with ledger.reservation("caller") as disk, pytest.raises(RequestError) as caught:
        asyncio.run(receive_upload(endless(), announced, disk, parts.append))
    assert (caught.value.status, len(parts)) == (status, written)
