"""The id that a request has in its response, its trace, and the logs of the gateway and of its pods."""

import re
import secrets

_REQUEST_ID = re.compile(r"req_[0-9a-f]{24}")


def new_request_id() -> str:
    return "req_" + secrets.token_hex(12)


def is_request_id(text: str) -> bool:
    return _REQUEST_ID.fullmatch(text) is not None
