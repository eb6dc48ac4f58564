"""What all models under one `run` share."""

import socket
from dataclasses import dataclass

from modelserver_cli.local.announcer import Announcer
from modelserver_cli.local.substitutes import ClusterSubstitutes


@dataclass(frozen=True)
class RunOptions:
    listener: socket.socket
    substitutes: ClusterSubstitutes
    memory: int | None
    """The bytes that the replicas may take together. None stands for what the machine has free."""
    announcer: Announcer
