"""Gets one request answered: waits for a replica, and fails over to another if that one is lost."""

import contextlib
import logging
import time
from collections.abc import AsyncGenerator

import aiohttp
import msgspec

from modelserver_core.protocol import internal
from modelserver_core.protocol.errors import RequestError
from modelserver_core.protocol.frames import heartbeat_for_path
from modelserver_core.protocol.timeouts import HEARTBEAT_SECONDS
from modelserver_gateway.proxy.attempt import ReplicaGaveUpError, send_to_replica
from modelserver_gateway.proxy.memory_budget import Reservation
from modelserver_gateway.proxy.messages import ProxyRequest, ReplicaResponse, ResponsePart
from modelserver_gateway.proxy.placement import Placement
from modelserver_gateway.proxy.replica_monitor import ReplicaMonitor
from modelserver_gateway.proxy.session import CONNECTION_ERRORS
from modelserver_gateway.proxy.spans import ProxySpans
from modelserver_gateway.proxy.suspicion import Suspicion
from modelserver_gateway.proxy.wait_queue import WaitQueue
from modelserver_gateway.routing.load_balancer import Replica

log = logging.getLogger(__name__)

_FULL_REPLICA_RETRY_SECONDS = 0.5
_MAX_MESSAGE_CHARACTERS = 600
_NO_ROOM_STATUSES = (408, 429, 503)
_REFUSALS = {
    400: "cannot read the record of this answer",
    401: "do not accept this request's key",
    403: "do not accept the gateway's credential",
    internal.OTHER_REVISION: "run another revision",
}
"""Why replicas will not resume a stream, by their status."""


class _DeclinedError(Exception):
    """The replica has not worked on the request, so trying another does not count as a failover."""


class Failover:
    """The attempts at one request, on as many replicas as it takes."""

    def __init__(
        self,
        request: ProxyRequest,
        memory: Reservation,
        session: aiohttp.ClientSession,
        monitor: ReplicaMonitor,
        wait_queue: WaitQueue,
        hold_seconds: float,
        spans: ProxySpans,
    ) -> None:
        self._request = request
        self._model = request.model
        self._memory = memory
        self._session = session
        self._monitor = monitor
        self._wait_queue = wait_queue
        self._hold_seconds = hold_seconds
        self._spans = spans
        self._placement = Placement(request)
        self._wait_deadline: float | None = None
        self._is_streaming = False
        """Whether the client has had the headers of a stream, so that only the rest of that stream can follow."""
        self._has_suspects_turn = False

    async def response_parts(self) -> AsyncGenerator[ResponsePart]:
        """Yield one response, however many replicas write it. Raises RequestError, even after the first part."""
        placement = self._placement
        self._monitor.keep_polling(self._model)
        await placement.choose_side(self._monitor)
        while True:
            if not placement.candidates():
                is_resuming = self._is_streaming or placement.suspicion.losses > 0
                with self._spans.waiting(self._model):
                    async with self._wait_queue.join(self._request, is_resuming):
                        while not placement.candidates():
                            await self._wait_for_replica()
                            if self._is_streaming:
                                yield heartbeat_for_path(self._request.path)
                continue  # The replica may have gone again while the request waited for its turn.

            replica = placement.pick()
            was_idle = replica.load == 0
            attempt_number = replica.attempts + 1
            responses_before = replica.responses
            try:
                with self._spans.attempt(self._request, replica):
                    async with contextlib.aclosing(self._attempt(replica)) as parts:
                        async for part in parts:
                            yield part
                return
            except _DeclinedError:
                self._request.meter.forget_attempt()
            except aiohttp.ClientConnectorError:
                # The request never arrived, so this is no failover either.
                self._request.meter.forget_attempt()
                self._monitor.eject(self._model, replica)
            except aiohttp.ConnectionTimeoutError:
                self._request.meter.forget_attempt()
                # If it has responded to others meanwhile, the cause is a burst of connections or a starved gateway.
                if replica.responses == responses_before:
                    self._monitor.eject(self._model, replica)
            except ReplicaGaveUpError as error:
                placement.gave_up.add(replica)
                placement.suspicion.give_ups += 1
                self._fail_over(replica, error)
            except (*CONNECTION_ERRORS, ValueError) as error:  # ValueError: a malformed response.
                self._monitor.eject(self._model, replica)
                placement.suspicion.record_loss(was_alone=was_idle and replica.attempts == attempt_number)
                self._fail_over(replica, error)

    async def _attempt(self, replica: Replica) -> AsyncGenerator[ResponsePart]:
        """Yield what one replica adds to the response."""
        request = self._request
        tokens_before = request.resume_log.tokens
        replica.in_flight += 1
        replica.attempts += 1
        request.meter.record_attempt()
        if self._placement.suspicion.must_take_turns:
            self._has_suspects_turn = self._model.is_trying_suspect = True
        parts = send_to_replica(self._session, self._monitor.freeze_detector, replica, request, self._memory)
        try:
            async for part in parts:
                if isinstance(part, bytes):
                    if request.resume_log.tokens > tokens_before and self._placement.suspicion.failures:
                        self._placement.suspicion = Suspicion()
                        self._end_suspects_turn()
                    yield part
                    continue
                replica.responses += 1
                self._check_response(replica, part)
                if not self._is_streaming:
                    self._is_streaming = part.body is None
                    yield part
        finally:
            replica.in_flight -= 1
            replica.last_used_at = time.monotonic()
            self._end_suspects_turn()
            await parts.aclose()

    def _end_suspects_turn(self) -> None:
        if self._has_suspects_turn:
            self._has_suspects_turn = self._model.is_trying_suspect = False
            self._model.notify_change()

    async def _wait_for_replica(self) -> None:
        """Wait until it is worth looking for a replica again. Raises RequestError if none is to be expected."""
        model = self._model
        placement = self._placement
        now = time.monotonic()
        if self._wait_deadline is None:
            self._wait_deadline = now + self._hold_seconds

        if model.is_deleted or model.facts.is_stopped:
            raise RequestError(f"The model {model.facts.id} has been stopped.", "model_not_ready", 503)
        if model.problem:
            raise RequestError(f"The model {model.facts.id} did not start. {model.problem}", "model_not_ready", 503)
        if now >= self._wait_deadline or placement.is_refused_by_all():
            raise self._no_replica_error()

        pause = _FULL_REPLICA_RETRY_SECONDS if placement.full else HEARTBEAT_SECONDS
        await model.wait_for_change(min(pause, self._wait_deadline - now))
        placement.full.clear()

    def _no_replica_error(self) -> RequestError:
        placement = self._placement
        if placement.refusals:
            reasons = " or ".join(sorted(set(placement.refusals.values())))
            if not self._is_streaming:
                return _replica_lost(f"The replicas of {self._model.facts.id} {reasons}.")
            return _replica_lost(f"The replica was lost, and those that are left {reasons}.")
        if placement.suspicion.must_spare_a_replica:
            return _replica_lost(
                f"{placement.suspicion.losses} replicas were lost during this request, "
                f"and none could be spared for another try within {self._hold_seconds:g} s."
            )
        message = f"No replica of {self._model.facts.id} was ready within {self._hold_seconds:g} s. Try again shortly."
        return RequestError(message, "model_not_ready", 503)

    def _check_response(self, replica: Replica, response: ReplicaResponse) -> None:
        """Learn from a response, and raise if it must not go to the client."""
        if self._model.facts.is_protected and response.status in (200, 401):
            self._wait_queue.remember_keys(self._model, self._request.model_keys, is_accepted=response.status == 200)
        adapter = self._request.headers.get(internal.ADAPTER_HEADER)
        if response.status == 200 and adapter and response.headers.get(internal.ADAPTER_HEADER) != adapter:
            # It has taken the name for one of the base model's.
            raise self._refused(replica, "are from a release without adapters")
        if response.body is None:
            if self._request.resume_log.has_frames and internal.RESUMABLE_HEADER not in response.headers:
                # It has not understood that it should resume, and would repeat what the client has.
                raise self._refused(replica, "cannot resume an answer")
            self._charge_used_tokens(response)  # A transcription's events begin only when it is done.
            return

        if internal.RETRY_HEADER in response.headers:
            if response.status != 503:
                raise ReplicaGaveUpError(_error_message(response.body))
            self._monitor.eject(self._model, replica)
            raise _DeclinedError
        if internal.NOT_STORED_HEADER in response.headers:
            if self._is_streaming:
                raise self._refused(replica, "lack the stored response that it goes on from: set spec.responses.redis")
            is_asked_again = replica in self._placement.lack_response
            self._placement.lack_response.add(replica)
            if not is_asked_again and self._placement.may_find_response_elsewhere():
                raise _DeclinedError
        if response.status in _NO_ROOM_STATUSES:
            self._placement.full.add(replica)
            if self._is_streaming or self._placement.candidates():
                raise _DeclinedError
        if self._is_streaming:
            if response.status >= 500:
                raise ReplicaGaveUpError(_error_message(response.body))
            raise self._refused(replica, _REFUSALS.get(response.status, f"answer with status {response.status}"))
        self._charge_used_tokens(response)

    def _charge_used_tokens(self, response: ReplicaResponse) -> None:
        self._request.charge_tokens(int(response.headers.get(internal.USED_TOKENS_HEADER, 0)))

    def _warn(self, message: str, replica: Replica, cause: str) -> None:
        fields = {"id": self._request.headers[internal.REQUEST_ID_HEADER]}
        log.warning(message, self._model.facts.id, replica.url, cause, extra={"fields": fields})

    def _refused(self, replica: Replica, reason: str) -> _DeclinedError:
        self._warn("%s cannot be served at %s: such replicas %s", replica, reason)
        self._placement.refusals[replica] = reason
        return _DeclinedError()

    def _fail_over(self, replica: Replica, error: Exception) -> None:
        """Count a failover. Raises RequestError if the request cannot move to another replica."""
        self._warn("%s lost its replica at %s: %s", replica, type(error).__name__)
        self._model.failovers += 1
        self._wait_deadline = None
        resume_log = self._request.resume_log
        suspicion = self._placement.suspicion
        if suspicion.is_conclusive and isinstance(error, ReplicaGaveUpError):
            cause = str(error) or "The replica's log has the cause."
            raise _replica_lost(f"This request failed {suspicion.failures} times. {cause}") from None
        if suspicion.is_conclusive:
            raise _replica_lost(f"{suspicion.failures} replicas were lost during this request.") from None
        if resume_log.has_frames and not resume_log.can_resume:
            raise _replica_lost("The replica was lost, and this answer cannot go on elsewhere.") from None
        # A stream must go on where its revision runs. Any other request is safer away from a canary that has failed.
        self._placement.prefers_canary = replica.is_canary and resume_log.has_frames


def _error_message(body: bytes) -> str:
    """Return the message of an error's body, in any of the APIs."""
    try:
        error = msgspec.json.decode(body)["error"]
        return str(error if isinstance(error, str) else error["message"])[:_MAX_MESSAGE_CHARACTERS]
    except (ValueError, LookupError, TypeError, RecursionError):
        return ""


def _replica_lost(message: str) -> RequestError:
    return RequestError(message, "replica_lost", 502)
