"""How a model is to be served, apart from what its spec says. A pod and `modelserver run` differ only in these."""

import socket
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from modelserver_core.protocol.siblings import SharedWeights
from modelserver_core.spec.status import Problem
from modelserver_serving.engine.child import StartEngine
from modelserver_serving.weights.cache import Weights

if TYPE_CHECKING:  # Importing it would delay the engine's start.
    from modelserver_serving.backends.adapters import ReadAdapters
    from modelserver_serving.engine.shard_group import FindWorkers


@dataclass(frozen=True)
class ServeOptions:
    """What the caller of `startup.serve` provides."""

    listener: socket.socket
    """The bound socket to serve on."""
    keys: Path | None
    """A key file or a folder of them. With None, no API key is needed."""
    in_pod: bool
    """Whether a kubelet probes and restarts this process."""
    behind_gateway: bool = False
    """Whether this is one of the replicas behind the gateway of `modelserver run`."""
    secrets: Path | None = None
    """The folder that holds the API keys of remote providers, and the response store's password."""
    scratch_folder: Path | None = None
    """A folder on a disk, for parked conversations and uploads. Default: the system's folder for temporary files."""
    find_workers: "FindWorkers | None" = None
    """Finds the shard workers of a sharded model."""
    read_adapters: "ReadAdapters | None" = None
    """Says which adapters to serve. It is called several times a second."""
    shared_weights: SharedWeights | None = None
    """What the model's other pods may take from this one."""
    started_engine: StartEngine | None = None
    """The engine, if the caller has started it already."""
    on_weights: Callable[[Weights], None] = lambda weights: None
    """Called once the weights are on disk."""
    on_ready: Callable[[list[str]], None] = lambda names: None
    """Called with the model's names once it answers."""
    replaced: Future[None] | None = None
    """Done when another server has taken over the socket. This one then finishes its answers, and stops."""
    on_failure: Callable[[Problem], None] = lambda problem: None
    """Called when the model cannot be served any more."""
