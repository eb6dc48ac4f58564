"""Serves one model without a gateway until its manifest is edited, and then hands the socket over to one.

The gateway starts in a thread beside the server, and loads the edited models. It takes the socket only once they
answer, and the server then finishes its open answers and ends its engine.
"""

import logging
import signal
import threading
from concurrent.futures import Future
from dataclasses import replace

from modelserver_cli.local.run_options import RunOptions
from modelserver_cli.local.server import serve_alone
from modelserver_cli.local.sources import Sources

log = logging.getLogger(__name__)


def serve_until_edited(sources: Sources, options: RunOptions) -> None:
    [resource] = sources.first
    replaced: Future[None] = Future()
    replaced.set_running_or_notify_cancel()
    stop_gateway: Future[None] = Future()
    stop_gateway.set_running_or_notify_cancel()

    def start_gateway_at_first_edit() -> None:
        edits = sources.edits()
        for resources in edits:
            if resources == sources.first:
                continue
            if resource.spec.sidecar or resource.spec.sharding:
                log.warning(
                    "To apply the edit, restart `run`: a sidecar or a sharded model that runs alone needs that."
                )
                continue
            from modelserver_cli.local.gateway import take_over

            # The server closes its own socket when it stops.
            gateway_options = replace(options, listener=options.listener.dup())
            take_over(resource, resources, edits, gateway_options, replaced, stop_gateway)
            return

    thread = threading.Thread(target=start_gateway_at_first_edit, daemon=True)
    thread.start()
    serve_alone(resource, options, replaced)
    if not replaced.done():
        return

    def stop(*_: object) -> None:
        if not stop_gateway.done():
            stop_gateway.set_result(None)

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    thread.join()
