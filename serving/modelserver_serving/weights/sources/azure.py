"""Opens a model in Azure Blob Storage."""

import os
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from urllib.parse import quote, urlencode, urlsplit
from xml.etree import ElementTree

from azure.core.exceptions import AzureError
from azure.identity import DefaultAzureCredential, get_bearer_token_provider
from azure.storage.blob import ContainerClient, generate_container_sas

from modelserver_core.spec.reference import AzureReference
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError
from modelserver_serving.weights import http
from modelserver_serving.weights.errors import IN_THE_SECRET
from modelserver_serving.weights.sources.buckets import (
    Page,
    StoredObject,
    open_in_bucket,
    share_ca_bundle,
    strip_variables,
)
from modelserver_serving.weights.sources.remote_files import RemoteFiles

_ACCESS_HINT = (
    "give the pod a workload identity that may read it, or put AZURE_STORAGE_KEY, AZURE_STORAGE_SAS_TOKEN or "
    f"AZURE_STORAGE_CONNECTION_STRING {IN_THE_SECRET}"
)
# Without this header, Azure takes a request for one of 2009, which knew no tokens.
_API_VERSION = {"x-ms-version": "2021-08-06"}
_SIGNATURE_LIFETIME = timedelta(days=2)


def open_source(spec: Spec, reference: AzureReference, pin: str | None) -> RemoteFiles:
    strip_variables("AZURE_")
    share_ca_bundle()
    return open_in_bucket(spec, _Container(reference.container), parent="az")


class _Container:
    """One container, read with a shared access signature, else with a token, else as anyone may."""

    def __init__(self, name: str) -> None:
        url, self._signature = _url_and_signature(name)
        self._url = url.rstrip("/")
        self._get_token = None if self._signature else _find_token_provider()

    def object_address(self, key: str) -> http.Address:
        return http.Address(f"{self._url}/{quote(key)}?{self._signature}", self._headers, _ACCESS_HINT)

    def list_page(self, prefix: str, token: str | None) -> Page:
        query = {"restype": "container", "comp": "list", "prefix": prefix}
        if token:
            query["marker"] = token
        url = f"{self._url}?{urlencode(query, quote_via=quote)}&{self._signature}".rstrip("&")
        page = ElementTree.fromstring(http.get_document(http.Address(url, self._headers, _ACCESS_HINT)).body)
        objects = []
        for blob in page.iterfind("Blobs/Blob"):
            size = int(blob.findtext("Properties/Content-Length", ""))
            etag = blob.findtext("Properties/Etag", "").strip('"')
            objects.append(StoredObject(blob.findtext("Name", ""), size, f'"{etag}"'))
        return Page(objects, page.findtext("NextMarker"))

    def _headers(self) -> dict[str, str]:
        if self._get_token is None:
            return _API_VERSION
        try:
            return _API_VERSION | {"Authorization": f"Bearer {self._get_token()}"}
        except AzureError as error:
            message = f"Azure gave no token ({type(error).__name__}): {_ACCESS_HINT}."
            raise ModelServerError("AccessDenied", message) from None


def _url_and_signature(container: str) -> tuple[str, str]:
    """Read the variables that Azure's command line reads. The signature is empty if they hold no key."""
    connection_string = os.environ.get("AZURE_STORAGE_CONNECTION_STRING")
    account = os.environ.get("AZURE_STORAGE_ACCOUNT")
    if not connection_string and not account:
        message = f"az:// needs AZURE_STORAGE_ACCOUNT, in spec.pod.env or {IN_THE_SECRET}."
        raise ModelServerError("InvalidSpec", message)
    try:
        if connection_string:
            client = ContainerClient.from_connection_string(connection_string, container)
        else:
            credential = os.environ.get("AZURE_STORAGE_KEY") or os.environ.get("AZURE_STORAGE_SAS_TOKEN")
            client = ContainerClient(f"https://{account}.blob.core.windows.net", container, credential)
        url = urlsplit(client.url)
        signature = url.query
        if key := getattr(client.credential, "account_key", None):
            expiry = datetime.now(UTC) + _SIGNATURE_LIFETIME
            signature = generate_container_sas(str(client.account_name), container, key, permission="rl", expiry=expiry)
    except ValueError:  # Its message may quote the key.
        message = f"The account's key or connection string is malformed: {_ACCESS_HINT}."
        raise ModelServerError("AccessDenied", message) from None
    return url._replace(query="").geturl(), signature


def _find_token_provider() -> Callable[[], str] | None:
    """Return what gives a token for this machine's identity, or None if it has none."""
    get_token = get_bearer_token_provider(DefaultAzureCredential(), "https://storage.azure.com/.default")
    try:
        get_token()
    except AzureError:
        return None
    return get_token
