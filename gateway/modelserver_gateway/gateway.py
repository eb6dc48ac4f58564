"""The state that all requests share, and the two steps that each one takes: admission, then the proxy."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from aiohttp import web

from modelserver_core.names import GATEWAY
from modelserver_core.process.tracing import Tracing
from modelserver_core.protocol import internal
from modelserver_core.protocol.credentials import credential_for, new_peer_secret
from modelserver_core.protocol.errors import RequestError, is_ollama_path
from modelserver_core.protocol.routes import PREFIX_ROUTED_PATHS
from modelserver_core.request_memory import MemoryLedger
from modelserver_core.sizing.images import MAX_IMAGES
from modelserver_core.uploads import UPLOAD_DISK_LIMITS
from modelserver_gateway.auth.admission import Admission
from modelserver_gateway.auth.callers import Client, caller_for, routing_scope
from modelserver_gateway.auth.token_estimate import estimate_audio_tokens, estimate_tokens
from modelserver_gateway.auth.token_meter import TokenMeter
from modelserver_gateway.metrics import Metrics
from modelserver_gateway.proxy.failover import Failover
from modelserver_gateway.proxy.memory_budget import MemoryBudget, Reservation
from modelserver_gateway.proxy.messages import ProxyRequest, ResponsePart, Upload, caller_headers, forwarded_headers
from modelserver_gateway.proxy.replica_monitor import ReplicaMonitor
from modelserver_gateway.proxy.session import create_session
from modelserver_gateway.proxy.spans import ProxySpans
from modelserver_gateway.proxy.wait_queue import WaitQueue
from modelserver_gateway.routing.catalog import Catalog, Model
from modelserver_gateway.routing.conversation import conversation_of
from modelserver_gateway.routing.inline_images import count_possible_images, with_short_images
from modelserver_gateway.routing.request_fields import RequestFields
from modelserver_gateway.settings import Settings
from modelserver_gateway.usage import UsageRecord, end_span, log_usage, metered


class Gateway:
    """Admits requests and proxies them to replicas, for HTTP and WebSocket clients alike."""

    def __init__(
        self, catalog: Catalog, settings: Settings, is_local: bool = False, loopback_only: bool = False
    ) -> None:
        """`is_local` is true under `modelserver run`. `loopback_only` rejects any Host header but loopback."""
        self.catalog = catalog
        self.own_pages: Mapping[str, Callable[[web.BaseRequest], Awaitable[web.Response]]] = {}
        """Handlers for GET requests, by path, with which `modelserver run` offers what a pod does."""
        self.peer_secret = new_peer_secret()
        """Credentials, callers' ids and cache scopes derive from it. Whoever starts the gateway sets the shared one."""
        self.admission = Admission(catalog, settings.keys_folder, is_local, loopback_only)
        self.wait_queue = WaitQueue(settings.max_held)
        self.memory_budget = MemoryBudget()
        self.upload_disk = MemoryLedger(UPLOAD_DISK_LIMITS)
        self.metrics = Metrics(catalog, self.wait_queue, self.admission.key_names)
        self.tracing = Tracing(GATEWAY)
        self.session = create_session()
        self.stopping = asyncio.Event()
        self._monitor = ReplicaMonitor(self.session)
        self._hold_seconds = settings.hold_seconds
        # One for each open request. They have no deadline until `abort_open_requests` gives them one.
        self._abort_timers: set[asyncio.Timeout] = set()

    def admit(
        self,
        model: Model,
        client: Client,
        headers: Mapping[str, str],
        path: str,
        body: bytes,
        fields: RequestFields,
        method: str = "POST",
        upload: Upload | None = None,
    ) -> ProxyRequest:
        """Check a request's origin, keys and rate limits, and return what to send to a replica."""
        model_keys = self.admission.authorize(model, client.holder, headers)
        caller = caller_for(self.peer_secret, model.facts.id, client)
        replica_headers = forwarded_headers(headers, model_keys) | caller_headers(caller)
        replica_headers[internal.CREDENTIAL_HEADER] = credential_for(
            self.peer_secret, model.facts.id, model.facts.identity
        )
        if adapter := model.facts.adapter_named(fields.model):
            replica_headers[internal.ADAPTER_HEADER] = adapter
        request = ProxyRequest(model, method, path, replica_headers, body, model_keys, caller, upload=upload)
        rate_limiter = client.holder.rate_limiter if client.holder else None
        if rate_limiter:
            rate_limiter.charge_request()
        estimate = estimate_audio_tokens(upload.size) if upload else estimate_tokens(path, fields, len(body))
        if path in PREFIX_ROUTED_PATHS:
            shortened = with_short_images(body)
            # Ollama's requests have one list for any number of images.
            images = MAX_IMAGES if is_ollama_path(path) else count_possible_images(shortened)
            estimate = estimate.with_images(images, len(body) - len(shortened))
            if len(shortened) < len(body):
                fields = RequestFields.parse(shortened)
            # An SDK sends some key even to a model that needs none, and that one's pods ignore it.
            checked_keys = model_keys if model.facts.is_protected else []
            scope = routing_scope(self.peer_secret, caller, checked_keys, fields.salt, adapter)
            request.block_hashes = fields.block_hashes(scope)
            if model.facts.uses_canaries:
                # Also while none runs, so that the next canary takes over no conversation that is under way.
                request.conversation = conversation_of(body, scope)
        request.meter = TokenMeter(estimate, rate_limiter)
        return request

    @contextlib.asynccontextmanager
    async def proxy(
        self, request: ProxyRequest, memory: Reservation, record: UsageRecord
    ) -> AsyncIterator[AsyncIterator[ResponsePart]]:
        """Give the parts of a request's response. Raises RequestError, before the first part or after it."""
        record.meter = request.meter
        memory.assign_to(request.model.facts.id)
        request.headers[internal.REQUEST_ID_HEADER] = record.request_id
        spans = ProxySpans(self.tracing, record.span)
        failover = Failover(request, memory, self.session, self._monitor, self.wait_queue, self._hold_seconds, spans)
        try:
            async with (
                asyncio.timeout(None) as abort_timer,
                contextlib.aclosing(failover.response_parts()) as replica_parts,
                contextlib.aclosing(metered(replica_parts, record)) as parts,
            ):
                self._abort_timers.add(abort_timer)
                try:
                    yield parts
                finally:
                    self._abort_timers.discard(abort_timer)
        except TimeoutError:
            if not abort_timer.expired():
                raise
            message = "The gateway is stopping, and this answer did not finish in time."
            raise RequestError(message, "stopping", 503) from None

    def report_usage(self, record: UsageRecord) -> None:
        """Log, trace and count a request that has ended."""
        log_usage(record)
        end_span(record)
        self.metrics.record_usage(record)

    def abort_open_requests(self) -> None:
        """End every open request with an error."""
        for abort_timer in self._abort_timers:
            abort_timer.reschedule(0)

    async def close(self) -> None:
        """Stop monitoring the replicas, and close the connections to them."""
        self._monitor.stop()
        await self.session.close()
        await asyncio.to_thread(self.tracing.close)
