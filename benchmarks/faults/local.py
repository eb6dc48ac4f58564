"""The fault run on `modelserver run` with two replicas."""

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from benchmarks.faults.questions import MODEL_NAME
from benchmarks.faults.target import (
    ENGINE_FAULTS,
    ENGINE_MODULE,
    FAILOVERS_METRIC,
    HOOK,
    FaultKind,
    Replica,
    read_metrics,
)
from benchmarks.servers import SPECS, Running, serving, started, weights_for
from modelserver_core.protocol import internal

_REPLICAS = 2
# A small KV cache and one thread make a restart quick.
_SPEC = SPECS["llama-cpp"] | {"replicas": _REPLICAS, "contextLength": 512, "engine": {"threads": 1}}
# Some stops outlast the gateway's patience with a silent replica, and some do not.
_LONGEST_STOP_SECONDS = 25


@contextlib.contextmanager
def local_target(log: Path) -> Iterator["LocalTarget"]:
    """Run the server until the block ends, with its output in `log`."""
    weights_for("llama-cpp")  # The server runs offline.
    python_path = os.pathsep.join(filter(None, [str(HOOK.parent), os.environ.get("PYTHONPATH")]))
    contender = serving("ModelServer", _SPEC, MODEL_NAME)
    with started(dataclasses.replace(contender, environment={"PYTHONPATH": python_path}, log=log), None) as server:
        server.wait_for_log(f"Serving {MODEL_NAME}")
        yield LocalTarget(server)


class LocalTarget:
    """The processes under one `modelserver run`."""

    poll_seconds = 0.2

    def __init__(self, server: Running) -> None:
        self.url = server.url
        self.fault_kinds: Sequence[FaultKind] = (
            *ENGINE_FAULTS,
            FaultKind("replica kill", 28, _kill_replica),
            FaultKind("replica stop", 4, _stop_replica),
        )
        self._gateway = server.process
        self._replicas: list[Replica] = []

    def replicas(self) -> list[Replica]:
        self._replicas = [
            replica for replica in self._replicas if _is_alive(replica.server) and _is_alive(replica.engine)
        ]
        if len(self._replicas) < _REPLICAS:
            self._replicas = self._find_replicas()
        return [replica for replica in self._replicas if not _is_frozen(replica)]

    def _find_replicas(self) -> list[Replica]:
        found = []
        for process in self._gateway.children():
            with contextlib.suppress(psutil.Error):
                engines = [child for child in process.children() if ENGINE_MODULE in child.cmdline()]
                addresses = [item.laddr for item in process.net_connections("tcp4") if item.status == "LISTEN"]
                if engines and addresses:
                    url = internal.url(*addresses[0])
                    found.append(Replica(url, url, process, engines[0]))
        return found

    def failovers(self) -> int:
        return int(read_metrics(self.url)[FAILOVERS_METRIC])


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _is_frozen(replica: Replica) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return replica.server.status() == psutil.STATUS_STOPPED
    return False


def _kill_replica(replica: Replica, _: float) -> bool:
    is_hit = replica.has_open_requests()
    replica.server.kill()
    return is_hit


def _stop_replica(replica: Replica, severity: float) -> bool:
    """Freeze the replica's API process for a while. `run` has no liveness probe that would end it."""
    is_hit = replica.has_open_requests()
    replica.server.suspend()

    def thaw() -> None:
        time.sleep(severity * _LONGEST_STOP_SECONDS)
        with contextlib.suppress(psutil.NoSuchProcess):
            replica.server.resume()

    threading.Thread(target=thaw, daemon=True).start()
    return is_hit
