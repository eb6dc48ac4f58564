"""What a namespace's LimitRanges and ResourceQuotas demand of each container."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from modelserver_core.spec.quantity import parse_quantity
from modelserver_operator.state.objects import Object

Amounts = Mapping[str, int | str]
"""Quantities, by the name of a resource."""


@dataclass(frozen=True)
class NamespaceLimits:
    """The strictest of the namespace's rules, for each resource."""

    default_limit: Amounts = field(default_factory=dict)
    """What the API server gives a container that has no limit."""
    minimum: Amounts = field(default_factory=dict)
    maximum: Amounts = field(default_factory=dict)
    max_ratio: Amounts = field(default_factory=dict)
    """How many times its request a container's limit may be."""
    needs_limit: frozenset[str] = frozenset()
    """The resources for which every container must have a limit."""


def read_namespace_limits(limit_ranges: Sequence[Object], quotas: Sequence[Object]) -> NamespaceLimits:
    rules = [rule for item in limit_ranges for rule in item["spec"].get("limits", ())]
    for_containers = [rule for rule in rules if rule["type"] == "Container"]
    needs_limit = set()
    for rule in rules:
        if rule["type"] in ("Container", "Pod"):
            needs_limit |= {*rule.get("max", ()), *rule.get("maxLimitRequestRatio", ())}
    for quota in quotas:
        needs_limit |= {name for name in ("cpu", "memory") if f"limits.{name}" in quota["spec"].get("hard", ())}
    return NamespaceLimits(
        default_limit=_strictest(for_containers, "default"),
        minimum=_strictest(for_containers, "min"),
        maximum=_strictest(for_containers, "max"),
        max_ratio=_strictest(for_containers, "maxLimitRequestRatio"),
        needs_limit=frozenset(needs_limit),
    )


def describe_amounts(amounts: Amounts) -> str:
    return " and ".join(f"{amount} of {name}" for name, amount in amounts.items())


def _strictest(rules: Sequence[Object], part: str) -> Amounts:
    choose = max if part == "min" else min
    amounts: dict[str, int | str] = {}
    for rule in rules:
        for name, amount in rule.get(part, {}).items():
            amounts[name] = choose(amount, amounts.get(name, amount), key=parse_quantity)
    return amounts
