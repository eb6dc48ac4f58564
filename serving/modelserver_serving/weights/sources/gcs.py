"""Opens a model in Google Cloud Storage, through its XML API."""

import json
import os
import threading
from typing import Any
from urllib.parse import quote, urlencode

import google.auth
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError
from google.auth.transport.requests import Request
from google.oauth2 import service_account

from modelserver_core.spec.reference import GcsReference
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError
from modelserver_serving.weights import http
from modelserver_serving.weights.errors import IN_THE_SECRET
from modelserver_serving.weights.sources.buckets import Page, open_in_bucket, read_s3_page, share_ca_bundle
from modelserver_serving.weights.sources.remote_files import RemoteFiles

# Google's own variable names a file, which a Secret's key cannot be here.
_KEY_VARIABLE = "GOOGLE_APPLICATION_CREDENTIALS_JSON"
_SCOPES = ["https://www.googleapis.com/auth/devstorage.read_only"]
_ACCESS_HINT = (
    f"let the pod's service account read it, or put a service account's key as {_KEY_VARIABLE} {IN_THE_SECRET}"
)


def open_source(spec: Spec, reference: GcsReference, pin: str | None) -> RemoteFiles:
    share_ca_bundle()
    return open_in_bucket(spec, _Bucket(reference.bucket), parent="gs")


class _Bucket:
    def __init__(self, name: str) -> None:
        endpoint = os.environ.get("STORAGE_EMULATOR_HOST", "https://storage.googleapis.com").strip().rstrip("/")
        self._url = f"{endpoint}/{name}"
        self._credentials = _find_credentials()
        self._refreshing = threading.Lock()

    def object_address(self, key: str) -> http.Address:
        return http.Address(f"{self._url}/{quote(key)}", self._auth_headers, _ACCESS_HINT)

    def list_page(self, prefix: str, token: str | None) -> Page:
        query = {"list-type": "2", "prefix": prefix}
        if token:
            query["continuation-token"] = token
        url = f"{self._url}?{urlencode(query, quote_via=quote)}"
        return read_s3_page(http.Address(url, self._auth_headers, _ACCESS_HINT))

    def _auth_headers(self) -> dict[str, str]:
        if self._credentials is None:
            return {}
        try:
            with self._refreshing:
                if not self._credentials.valid:
                    self._credentials.refresh(Request())
        except GoogleAuthError as error:
            message = f"Google gave no token ({type(error).__name__}): {_ACCESS_HINT}."
            raise ModelServerError("AccessDenied", message) from None
        return {"Authorization": f"Bearer {self._credentials.token}"}


def _find_credentials() -> Any:
    """Return the Secret's key, else the application default credentials, else None, which suits a public bucket."""
    if key := os.environ.get(_KEY_VARIABLE):
        try:
            return service_account.Credentials.from_service_account_info(json.loads(key), scopes=_SCOPES)
        except (ValueError, AttributeError):
            message = f"{_KEY_VARIABLE} must hold the whole JSON file of a service account's key."
            raise ModelServerError("AccessDenied", message) from None
    try:
        credentials, _ = google.auth.default(_SCOPES)
    except DefaultCredentialsError:
        return None
    return credentials
