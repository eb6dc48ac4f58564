"""The routes from which a new pod of the same model takes the weights."""

import hmac

from fastapi import Response
from fastapi.responses import FileResponse
from starlette.exceptions import HTTPException

from modelserver_core.protocol.siblings import SharedWeights
from modelserver_serving.api.parsing import RequestSchema
from modelserver_serving.api.request_context import RequestContext


class ListingQuery(RequestSchema):
    key: str = ""


class FileQuery(RequestSchema):
    sha256: str = ""


class _LargeFile(FileResponse):
    # Each chunk is a trip to a thread and back.
    chunk_size = 2**20


async def list_weights(query: ListingQuery, context: RequestContext) -> Response:
    """List the files that this replica serves its model from."""
    shared = _shared_weights(context)
    if query.key != shared.key:
        raise HTTPException(404)
    return Response(shared.listing.model_dump_json(), media_type="application/json")


async def send_weights_file(query: FileQuery, context: RequestContext) -> Response:
    """Send one of those files, or a range of it."""
    path = _shared_weights(context).paths_by_digest.get(query.sha256)
    if path is None:
        raise HTTPException(404)
    return _LargeFile(path, media_type="application/octet-stream")


def _shared_weights(context: RequestContext) -> SharedWeights:
    """Hide the routes from all but the model's own pods."""
    shared = context.app.shared_weights
    if shared is None or not hmac.compare_digest(shared.token.encode(), context.sender.sibling_token.encode()):
        raise HTTPException(404)
    return shared
