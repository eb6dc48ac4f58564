"""Keeps one engine process alive. When it crashes or hangs, a new one resumes each request from its last token."""

import asyncio
import contextlib
import itertools
import logging
import signal
from collections.abc import Callable, Sequence
from typing import Any, Literal

import msgspec
import psutil

from modelserver_core.spec.status import Problem
from modelserver_serving.engine import messages as m
from modelserver_serving.engine.child import EngineProcess, Launcher
from modelserver_serving.engine.connection import EngineConnection
from modelserver_serving.engine.in_flight import InFlightRequests, Listener
from modelserver_serving.engine.packing import pack_commands
from modelserver_serving.engine.restart_policy import Ending, RestartPolicy
from modelserver_serving.engine.shard_group import GROUP_CHANGED, WORKER_LOST, ShardGroup
from modelserver_serving.engine.watchdog import Watchdog
from modelserver_serving.runners.machine import oom_kills

log = logging.getLogger(__name__)

OUT_OF_MEMORY = Problem.of("OOMKilled", "The engine ran out of memory.")

# A restarted engine that exits this soon after loading, without having been sent any command, is a failed restart.
_PROBATION_SECONDS = 30
_EXIT_WAIT_SECONDS = 5
_SIGNALS_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM)
_GAVE_UP_MESSAGE = "The engine has failed and could not be restarted."


class EngineError(Exception):
    """A unary command has failed. `code` is that of the `RequestFailed` event."""

    def __init__(self, event: m.RequestFailed) -> None:
        super().__init__(event.message)
        self.code = event.code


class Supervisor:
    """The API process's handle on the engine: it sends commands, delivers events, and restarts the process."""

    def __init__(self, launcher: Launcher, shard_group: ShardGroup | None = None) -> None:
        self.state: Literal["loading", "ready", "restarting", "failed"] = "loading"
        self.info: m.ModelInfo | None = None
        self.loaded = asyncio.Event()
        self.ran_out_of_memory = asyncio.Event()
        self.restarts = 0
        self.cached_tokens = 0
        self.active_tokens = 0
        """How much of the KV cache was in use at the last heartbeat."""
        self.parked_tokens = 0
        self.restored_tokens = 0
        self.encoded_images = 0
        self.last_problem: Problem | None = None
        """Why the last engine process ended."""
        self._launcher = launcher
        self._shard_group = shard_group
        self._requests = InFlightRequests()
        self._ids = itertools.count(1)
        self._transport: asyncio.WriteTransport | None = None
        self._known_problem: Problem | None = None
        """Why the present process is ending, if it has said so or we have killed it."""
        self._is_frozen = False
        """Whether a signal from outside had stopped the process at the last check."""
        self._watchdog = Watchdog()
        self._probation_until = 0.0

    @property
    def is_idle(self) -> bool:
        return self._requests.is_empty

    @property
    def open_generations(self) -> int:
        """How many generations are running or waiting."""
        return self._requests.generation_count

    @property
    def started_generations(self) -> int:
        return self._requests.started_count

    def next_id(self) -> int:
        """Return an unused id for a command."""
        return next(self._ids)

    def submit(self, commands: Sequence[m.Generate | m.UnaryCommand], listener: Listener) -> None:
        """Send commands to the engine, now or as soon as one is ready. Their events go to `listener`."""
        for command in commands:
            self._requests.add(command, listener)
        if self.state == "failed":
            self.fail_all(_GAVE_UP_MESSAGE)
        self._send_unsent()

    def cancel(self, request_ids: Sequence[int]) -> None:
        """Stop the requests that are still in flight. Their listeners get no further event."""
        commands = []
        for request_id in request_ids:
            if self._requests.remove(request_id):
                commands.append(m.Cancel(request_id))
        self._send(commands)
        self._send_unsent()

    def fail(self, event: m.RequestFailed) -> None:
        """Stop one request, and give its listener `event`."""
        self._requests.dispatch(event)
        self._send([m.Cancel(event.id)])
        self._send_unsent()

    def fail_all(self, message: str) -> None:
        """Fail every request in flight, in a way that lets the gateway try another replica."""
        self._requests.fail_all(message)

    async def call(self, command: m.UnaryCommand, on_start: Callable[[], None] = lambda: None) -> Any:
        """Run a unary command and return its result, or raise EngineError. `on_start` is told when its turn comes."""
        events: asyncio.Queue[m.Event] = asyncio.Queue()
        self.submit([command], events.put_nowait)
        try:
            event = await events.get()
            if isinstance(event, m.Started):
                on_start()
                event = await events.get()
        finally:
            self.cancel([command.id])
        if isinstance(event, m.RequestFailed):
            raise EngineError(event)
        assert isinstance(event, m.Result)
        return event.value

    async def run(self, engine: EngineProcess | None) -> Problem:
        """Supervise `engine`, or a new process if it is None, and restart it with backoff whenever it ends.

        Returns only on giving up, with the last problem.
        """
        policy = RestartPolicy()
        while True:
            problem, ending = await self._supervise_until_exit(engine or await self._launch())
            engine = None
            self.last_problem = problem
            was_ready = self.state == "ready"

            if problem.reason == GROUP_CHANGED:
                # Not the engine's doing, so never a failed restart. But a request may have killed a worker.
                if problem == WORKER_LOST and was_ready:
                    self._requests.record_crash()
                log.warning("%s Rebuilding the shard group.", problem.message)
                self._mark_restarting()
                continue

            on_probation = asyncio.get_running_loop().time() < self._probation_until
            delay = policy.delay_after(ending, was_ready, on_probation, has_ever_loaded=self.info is not None)
            if delay is None:
                self.state = "failed"
                self.fail_all(_GAVE_UP_MESSAGE)
                return problem
            log.error("%s Starting another.", problem.message)
            self._mark_restarting()
            if was_ready and ending == "killed":
                self._requests.record_kill()
            elif was_ready:
                self._requests.record_crash()
            await asyncio.sleep(delay)

    def _mark_restarting(self) -> None:
        self.state = "restarting"
        self.restarts += 1

    async def _launch(self) -> EngineProcess:
        vocabulary = self.info.vocabulary if self.info else None
        vocabulary_json = msgspec.json.encode(vocabulary.for_sampling() if vocabulary else None).decode()
        if self._shard_group is None:
            return self._launcher.start((), vocabulary_json)
        memory_by_group_size = self.info.layout.memory_by_group_size if self.info else []
        return self._launcher.start(await self._shard_group.assemble(memory_by_group_size), vocabulary_json)

    async def _supervise_until_exit(self, engine: EngineProcess) -> tuple[Problem, Ending]:
        """Exchange messages with one engine process until it ends, and return why and how it did."""
        self._known_problem = None
        self._is_frozen = False
        self._watchdog = Watchdog(is_loading=True)
        earlier_oom_kills = oom_kills()
        monitor = asyncio.create_task(self._monitor(engine))
        try:
            self._transport, connection = await asyncio.get_running_loop().create_unix_connection(
                lambda: EngineConnection(self._handle_reports), sock=engine.socket
            )
            await connection.closed.wait()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.to_thread(engine.process.wait), _EXIT_WAIT_SECONDS)
        finally:
            monitor.cancel()
            engine.process.kill()
            self._transport = None

        exit_code = await asyncio.to_thread(engine.process.wait)
        if exit_code == -signal.SIGKILL and oom_kills() > earlier_oom_kills:
            self.ran_out_of_memory.set()
            return OUT_OF_MEMORY, "failed"
        if self._shard_group and await self._shard_group.has_lost_worker():
            return WORKER_LOST, "failed"
        if self._known_problem is None:
            problem = _crash_problem(exit_code, await asyncio.to_thread(engine.last_error_line))
            return problem, "killed" if -exit_code in _SIGNALS_FROM_OUTSIDE else "failed"
        if self._known_problem.reason == "EngineHung":
            return self._known_problem, "killed" if self._is_frozen else "hung"
        return self._known_problem, "failed"

    async def _monitor(self, engine: EngineProcess) -> None:
        """Check the engine every second, and kill it if it hangs or its shard group has changed."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(engine.process.pid)
            while True:
                await asyncio.sleep(1)
                if problem := await self._check_health(process):
                    self._known_problem = problem
                    engine.process.kill()
                    return

    async def _check_health(self, process: psutil.Process) -> Problem | None:
        bytes_read = _bytes_read(process, is_loading=self.state != "ready")
        self._is_frozen = process.status() == psutil.STATUS_STOPPED
        group_problem = await self._shard_group.check() if self._shard_group else None
        cpu_seconds = sum(process.cpu_times()[:4])  # User and system time, of the process and of its children.
        if self._shard_group:
            # A head only waits while its workers compute.
            cpu_seconds += self._shard_group.cpu_seconds
        hang_message = self._watchdog.check(cpu_seconds, bytes_read, self._is_frozen)
        if group_problem:
            return group_problem
        return Problem.of("EngineHung", hang_message) if hang_message else None

    def _handle_reports(self, reports: list[m.Report]) -> None:
        for report in reports:
            if isinstance(report, m.LogLine):
                log.log(report.level, "%s", report.text)
            elif isinstance(report, m.Heartbeat):
                self._watchdog.record_heartbeat(report.step)
                self.cached_tokens = report.cached_tokens
                self.active_tokens = report.active_tokens
                self.parked_tokens = report.parked_tokens
                self.restored_tokens = report.restored_tokens
                self.encoded_images = report.encoded_images
            elif isinstance(report, m.EngineFailed):
                self._known_problem = Problem.of(report.reason, report.message)
            elif isinstance(report, m.ModelInfo):
                self._handle_model_loaded(report)
            else:
                self._requests.dispatch(report)
        self._send_unsent()

    def _handle_model_loaded(self, info: m.ModelInfo) -> None:
        # Only the first engine reads the whole vocabulary.
        self.info = msgspec.structs.replace(info, vocabulary=self.info.vocabulary) if self.info else info
        self.state = "ready"
        self._watchdog = Watchdog()
        if self.restarts:
            self._probation_until = asyncio.get_running_loop().time() + _PROBATION_SECONDS
        self._requests.requeue_all(info.context_length)
        self.loaded.set()

    def _send_unsent(self) -> None:
        if self.state == "ready":
            self._send(pack_commands(self._requests.take_unsent()))

    def _send(self, commands: Sequence[m.Command]) -> None:
        """Write commands to the engine if it is ready. If it is not, the next engine gets all that is in flight."""
        if commands and self.state == "ready" and self._transport and not self._transport.is_closing():
            self._transport.write(m.encode_frame(commands))
            self._probation_until = 0


def _bytes_read(process: psutil.Process, is_loading: bool) -> int:
    """Return a total that changes for as long as the process reads its files."""
    counters = process.io_counters() if hasattr(process, "io_counters") else None
    total: int = counters.read_bytes if counters else 0
    if is_loading:
        # Some network volumes count as no disk. A serving engine reads commands all the time, so these say nothing.
        total += getattr(counters, "read_chars", 0) + process.memory_info().rss
    return total


def _crash_problem(exit_code: int, error_line: str) -> Problem:
    """Describe an exit that the engine did not announce. A negative `exit_code` is a signal's number."""
    ending = f"exited with status {exit_code}" if exit_code >= 0 else f"was ended by {signal.Signals(-exit_code).name}"
    if exit_code == -signal.SIGKILL:
        message = f"The engine {ending}, as happens when memory runs out."
    elif error_line:
        message = f"The engine {ending}: {error_line}"
    else:
        message = f"The engine {ending}."
    return Problem.of("EngineCrashed", message)
