"""Layers that have an input or a weight in common."""

from collections.abc import Iterable
from typing import NamedTuple

from .plan import Plan


class OwnBytes(NamedTuple):
    before: int
    after: int


def sharing_groups(plan: Plan, groups: Iterable[list[str]]) -> list[list[str]]:
    """Every layer, with those that share its weight or one of the groups."""
    from scipy.cluster.hierarchy import DisjointSet

    sets = DisjointSet(plan.layers)
    ties = [[name, *layer.tied_to] for name, layer in plan.layers.items()]
    for linked in (*groups, *ties):
        known = [name for name in linked if name in plan.layers]
        for name in known[1:]:
            sets.merge(known[0], name)
    members: dict[str, list[str]] = {}
    for name in plan.layers:
        members.setdefault(sets[name], []).append(name)
    return list(members.values())


def own_bytes(plan: Plan) -> dict[str, OwnBytes]:
    """What each layer adds to the plan's totals. Each copy of a tied weight counts under its first layer."""
    weights, copies, found = set(), set(), {}
    for name, layer in plan.layers.items():
        weight = frozenset([name, *layer.tied_to])
        copy = weight, layer.stored_form
        found[name] = OwnBytes(
            before=0 if weight in weights else layer.size.bytes,
            after=0 if copy in copies else layer.stored_bytes,
        )
        weights.add(weight)
        copies.add(copy)
    return found
