"""Gives each model that may sleep a port of its own on the gateway. Pure.

A sleeping model's Service leads to that port, which is how the gateway knows which model to wake.
"""

import itertools
import zlib
from collections.abc import Iterable, Mapping, Sequence

from modelserver_core import names
from modelserver_operator.state.objects import Key, Object, key_of


class WakePorts:
    """The ports in use. They start as the ModelServers' statuses have them, so a new leader changes none."""

    def __init__(self, resources: Iterable[Object], ranges: Mapping[str, Sequence[int]]) -> None:
        """`ranges` is `Settings.wake_ports`. The chart's NetworkPolicy opens each range to its own namespace."""
        self._ranges = {namespace: range(first, last + 1) for namespace, (first, last) in ranges.items()}
        self.by_model: dict[Key, int] = {}
        for resource in resources:
            if port := resource.get("status", {}).get("autoscaling", {}).get("wakePort"):
                self.by_model[key_of(resource)] = port
        self._taken = set(self.by_model.values())

    def allocate(self, key: Key) -> int | None:
        """Return the model's port, and choose one if it has none in its namespace's range. None if all are taken."""
        ports = self._ranges.get(key.namespace) or self._ranges.get("*") or names.WAKE_PORTS
        if key in self.by_model and self.by_model[key] in ports:
            return self.by_model[key]
        self.release(key)
        # Start from a hash, so that a port that has just been released is not the next to be taken.
        start = zlib.crc32("/".join(key).encode()) % len(ports)
        for port in itertools.chain(ports[start:], ports[:start]):
            if port not in self._taken:
                self._taken.add(port)
                self.by_model[key] = port
                return port
        return None

    def release(self, key: Key) -> None:
        if key in self.by_model:
            self._taken.discard(self.by_model.pop(key))
