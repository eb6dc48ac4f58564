"""Reads a form with a file, as the audio routes take one. The file goes to disk, and lasts as long as the request."""

import tempfile

import msgspec
from starlette.requests import Request

from modelserver_core.uploads import FormReader, no_room_for_upload, receive_upload
from modelserver_serving.api.parsing import RequestT, parse_request
from modelserver_serving.api.request_context import RequestContext


async def read_form(request: Request, schema: type[RequestT], context: RequestContext) -> RequestT:
    """Return the form's other fields, and put its file at `context.upload_path`."""
    disk = context.cleanup.enter_context(context.app.upload_disk.reservation(context.caller.id))
    try:
        file = context.cleanup.enter_context(
            tempfile.NamedTemporaryFile(dir=context.app.upload_folder)  # noqa: SIM115
        )
        form = FormReader(request.headers.get("content-type", ""), file.write)
        await receive_upload(request.stream(), int(request.headers.get("content-length", 0)), disk, form.feed)
        file.flush()
    except OSError:
        raise no_room_for_upload() from None
    form.finish()
    context.upload_path = file.name

    fields: dict[str, object] = {}
    for name, _ in form.fields:
        # A browser sends a field that was left blank.
        if values := [value for value in form.values(name) if value]:
            fields[name.removesuffix("[]")] = values if name.endswith("[]") else values[-1]
    return parse_request(msgspec.json.encode(fields), schema)
