"""Opens a model in S3, or in a compatible store."""

import os
from typing import Any

import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from modelserver_core.spec.reference import S3Reference
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError
from modelserver_serving.weights import http
from modelserver_serving.weights.errors import IN_THE_SECRET
from modelserver_serving.weights.sources.buckets import (
    Page,
    open_in_bucket,
    read_s3_page,
    share_ca_bundle,
    strip_variables,
)
from modelserver_serving.weights.sources.remote_files import RemoteFiles

_ACCESS_HINT = f"put AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for a user who may read it {IN_THE_SECRET}"
_SIGNATURE_LIFETIME_SECONDS = 3600
_WRONG_REGION_STATUSES = (301, 400)


def open_source(spec: Spec, reference: S3Reference, pin: str | None) -> RemoteFiles:
    try:
        return open_in_bucket(spec, _Bucket(reference.bucket), parent="s3")
    except (BotoCoreError, ClientError) as error:
        raise ModelServerError(
            "AccessDenied", f"No credentials for {reference} ({type(error).__name__}): {_ACCESS_HINT}."
        ) from None
    except http.HttpStatusError as error:
        if error.status not in _WRONG_REGION_STATUSES:
            raise
        region = error.headers.get("x-amz-bucket-region", "the bucket's region")[:32]
        raise ModelServerError(
            "AccessDenied",
            f"S3 answered {error.status} for {reference}: set AWS_REGION to {region} and, if it is that already, "
            f"{_ACCESS_HINT}.",
        ) from None


class _Bucket:
    """One bucket, read through presigned URLs."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._client = _create_client()

    def object_address(self, key: str) -> http.Address:
        return self._presign("get_object", Key=key)

    def list_page(self, prefix: str, token: str | None) -> Page:
        continuation = {"ContinuationToken": token} if token else {}
        return read_s3_page(self._presign("list_objects_v2", Prefix=prefix, **continuation))

    def _presign(self, operation: str, **parameters: str) -> http.Address:
        def sign() -> str:
            """A signature ends with the temporary credentials that made it, which a long download outlasts."""
            request = {"Bucket": self._name, **parameters}
            return str(self._client.generate_presigned_url(operation, request, _SIGNATURE_LIFETIME_SECONDS))

        return http.Address(sign(), access_hint=_ACCESS_HINT, fresh_url=sign)


def _create_client() -> Any:
    """Create a botocore client from the AWS_* variables. Without credentials, its requests are unsigned."""
    strip_variables("AWS_")
    share_ca_bundle()
    session = botocore.session.get_session()
    # By default botocore signs for the global endpoint, which serves neither new buckets nor newer regions.
    has_custom_endpoint = any(name.startswith("AWS_ENDPOINT_URL") for name in os.environ)
    config = Config(
        signature_version="s3v4" if session.get_credentials() else UNSIGNED,
        s3={"addressing_style": "path" if has_custom_endpoint else "virtual"},
    )
    try:
        return session.create_client("s3", os.environ.get("AWS_REGION"), config=config)
    except ValueError:
        raise ModelServerError(
            "InvalidSpec", "AWS_ENDPOINT_URL must be like https://host, and AWS_REGION a region."
        ) from None
