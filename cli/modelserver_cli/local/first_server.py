"""What the gateway's thread knows of the server that `run` began with, which it replaces at the first edit."""

from concurrent.futures import Future
from dataclasses import dataclass, field

from modelserver_core.spec.resource import ModelServer


class Signal(Future[None]):
    """Like an event, but a thread and an event loop can both wait for it."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # So that a waiter which is cancelled does not cancel it.

    def set(self) -> None:
        if not self.done():
            self.set_result(None)


@dataclass(frozen=True)
class FirstServer:
    resource: ModelServer
    replaced: Signal = field(default_factory=Signal)
    """It should finish its answers, and stop."""
    ended: Signal = field(default_factory=Signal)
    """It has, and its engine's memory is free."""
