"""Fits the requests and limits that the operator has chosen to the namespace's rules. The user's own stay as given."""

import math

from modelserver_core.sizing.footprint import mebibytes
from modelserver_core.spec.quantity import parse_quantity
from modelserver_core.spec.workload import Resources
from modelserver_operator.state.namespace_limits import NamespaceLimits
from modelserver_operator.state.objects import Object

_Amount = int | str

_NOTHING_GIVEN = Resources()
# A proxy requests little, but would be throttled at that.
_LOWEST_ADDED_CPU_LIMIT = "1"


def fit_to_namespace(resources: Object, rules: NamespaceLimits, given: Resources = _NOTHING_GIVEN) -> Object:
    """Return a container's `resources`, changed only as far as the API server would otherwise refuse the pod."""
    if not resources:
        return resources
    requests = dict(resources["requests"])
    limits = dict(resources["limits"])
    for name in ("cpu", "memory", "ephemeral-storage"):
        if name in requests and name not in given.requests:
            requests[name] = _within_bounds(name, requests[name], rules)
        if name in limits and name not in given.limits:
            limits[name] = _within_bounds(name, limits[name], rules)
        if name not in requests:
            continue
        if name not in limits and _needs_own_limit(name, requests[name], rules):
            lowest = _LOWEST_ADDED_CPU_LIMIT if name == "cpu" else 0
            limits[name] = _within_bounds(name, _larger(requests[name], lowest), rules)
        limit = limits.get(name, rules.default_limit.get(name))
        if limit is not None and name in rules.max_ratio and name not in given.requests:
            lowest_request = _as_quantity(name, parse_quantity(limit) / parse_quantity(rules.max_ratio[name]))
            requests[name] = _larger(requests[name], min(limit, lowest_request, key=parse_quantity))
    return resources | {"requests": requests, "limits": limits}


def _needs_own_limit(name: str, request: _Amount, rules: NamespaceLimits) -> bool:
    if name in rules.default_limit:
        return parse_quantity(rules.default_limit[name]) < parse_quantity(request)
    return name in rules.needs_limit


def _within_bounds(name: str, amount: _Amount, rules: NamespaceLimits) -> _Amount:
    amount = _larger(amount, rules.minimum.get(name, 0))
    return min(amount, rules.maximum.get(name, amount), key=parse_quantity)


def _larger(first: _Amount, second: _Amount) -> _Amount:
    return max(first, second, key=parse_quantity)


def _as_quantity(name: str, amount: float) -> str:
    return f"{math.ceil(amount * 1000)}m" if name == "cpu" else mebibytes(math.ceil(amount))
