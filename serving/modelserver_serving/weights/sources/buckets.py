"""What S3, Google Cloud Storage and Azure Blob Storage have in common: a reference names a GGUF file or a folder.

Each cloud's own library finds the credentials. The requests go through our own HTTP client, which resumes downloads.
"""

import atexit
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol
from urllib.parse import unquote_plus
from xml.etree import ElementTree

import certifi

from modelserver_core.names import CA_VARIABLE
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError
from modelserver_serving.weights import http
from modelserver_serving.weights.download import RemoteFile
from modelserver_serving.weights.sources.remote_files import RemoteFiles
from modelserver_serving.weights.sources.url import probe_gguf_parts

_MAX_PAGES = 20


class StoredObject(NamedTuple):
    key: str
    size: int
    etag: str
    """With its quotation marks."""


class Page(NamedTuple):
    """One page of a listing."""

    objects: list[StoredObject]
    next_token: str | None


class Bucket(Protocol):
    def object_address(self, key: str) -> http.Address: ...

    def list_page(self, prefix: str, token: str | None) -> Page: ...


def open_in_bucket(spec: Spec, bucket: Bucket, parent: str) -> RemoteFiles:
    """Probe the GGUF file, or list the folder, that the spec names. `parent` is the cache folder to download under."""
    path = spec.reference.path
    if path.lower().endswith(".gguf"):
        # Probing needs no permission to list the bucket.
        parts = probe_gguf_parts(spec, path, bucket.object_address)
        return RemoteFiles(spec, parts, parent=parent, within=next(iter(parts)))
    prefix = f"{path}/".lstrip("/")
    files = {}
    for key, size, etag in _list_all(lambda token: bucket.list_page(prefix, token)):
        files[key.removeprefix(prefix)] = RemoteFile(bucket.object_address(key), size, precondition=("If-Match", etag))
    if not files:
        raise ModelServerError("ModelNotFound", f"{spec.reference} holds no files: check spec.model.")
    return RemoteFiles(spec, files, parent=parent)


def read_s3_page(address: http.Address) -> Page:
    """Read an answer to S3's ListObjectsV2, which Google Cloud Storage gives too."""
    page = ElementTree.fromstring(http.get_document(address).body)
    keys_are_quoted = page.findtext("{*}EncodingType") == "url"
    objects = []
    for item in page.iterfind("{*}Contents"):
        key = item.findtext("{*}Key", "")
        if keys_are_quoted:
            key = unquote_plus(key)
        objects.append(StoredObject(key, int(item.findtext("{*}Size", "")), item.findtext("{*}ETag", "")))
    return Page(objects, page.findtext("{*}NextContinuationToken"))


def strip_variables(prefix: str) -> None:
    """Trim a cloud's environment variables. A Secret made from files, or with `echo`, ends each with a line break."""
    os.environ.update({name: value.strip() for name, value in os.environ.items() if name.startswith(prefix)})


def _list_all(list_page: Callable[[str | None], Page]) -> list[StoredObject]:
    objects = []
    token = None
    for _ in range(_MAX_PAGES):
        page = list_page(token)
        objects += page.objects
        token = page.next_token
        if not token:
            return objects
    raise ModelServerError("NotAModel", "That folder has too many files: name the model's own folder in spec.model.")


def share_ca_bundle() -> None:
    """Have the clouds' libraries trust the chart's CA bundle too when they ask for a token. They take only a file."""
    ca_bundle = os.environ.get(CA_VARIABLE)
    if not ca_bundle or "REQUESTS_CA_BUNDLE" in os.environ:
        return
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".pem", delete=False) as file:
        file.write(f"{certifi.contents()}\n{ca_bundle}\n")
    atexit.register(Path(file.name).unlink)
    os.environ["REQUESTS_CA_BUNDLE"] = file.name
