"""The rule for an object's members: the required ones in their order, and each optional one anywhere, at most once.

A fixed order would lose an optional argument whenever the model thinks of it late.
"""

from collections.abc import Sequence
from typing import NamedTuple

from modelserver_serving.chat.grammars.lark import NOTHING, Rules

# A rule's parameter has a bit for each member that has been written. A larger object is split into groups.
_PARAMETER_BITS = 64


class Member(NamedTuple):
    rule: str
    is_required: bool


def members_rule(rules: Rules, members: Sequence[Member], extras: Sequence[str], separator: str) -> str:
    """Return the rule for all members. `extras` are the rules of members that may come any number of times."""
    first = rest = NOTHING
    if extras and not members:
        extra = rules.choice(extras)
        return rules.choice([NOTHING, f"{extra} ({separator} {extra})*"])
    for start in reversed(range(0, len(members), _PARAMETER_BITS)):
        first, rest = _group(rules, members[start : start + _PARAMETER_BITS], extras, separator, first, rest)
    return first


def _group(
    rules: Rules, members: Sequence[Member], extras: Sequence[str], separator: str, next_first: str, next_rest: str
) -> tuple[str, str]:
    """Return a group's two rules: for when no member has come before it, and for when one has."""
    rest = rules.new_name()
    first_options = [f"{extra} {rest}::0x0" for extra in extras]
    rest_options = [f"{separator} {extra} {rest}::_" for extra in extras]
    last_required = None
    for bit, member in enumerate(members):
        condition = f"bit_clear({bit})"
        if member.is_required and last_required is not None:
            condition = f"and({condition}, bit_set({last_required}))"
        else:
            first_options.append(f"{member.rule} {rest}::{1 << bit:#x}")
        rest_options.append(f"{separator} {member.rule} {rest}::set_bit({bit}) %if {condition}")
        if member.is_required:
            last_required = bit

    if last_required is None:
        first_options.append(next_first)
        rest_options.append(next_rest)
    else:
        rest_options.append(f"{next_rest} %if bit_set({last_required})")
    rules.define(f"{rest}::_", rest_options)
    return rules.choice(first_options), f"{rest}::0x0"
