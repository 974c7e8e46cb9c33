"""Division by a constant becomes multiplication by its reciprocal."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from analyzer import Facts, Node, Value
from analyzer.ir import ops

from ..execution.sites import Site, intercept, sites_of
from .core import Declined, Edit, Subject

# A quotient that is off in its last digit can land on the other side of one of these.
_STEPS = ops.names("floor ceil round trunc frac floor_divide remainder fmod bucketize searchsorted eq ne lt le gt ge")
_SMALLEST, _LARGEST = 1e-30, 1e30  # their reciprocals fit a float32


def propose(subject: Subject) -> Iterator[Edit | Declined]:
    facts = subject.facts
    constants, fragile = _constants(facts), _before_a_step(facts)
    by_module: dict[str, dict[Site, str | None]] = defaultdict(dict)
    for node, site in sites_of(subject.graph, "div").items():
        divisor = node.args["other"]
        if isinstance(divisor, Value) and divisor not in constants:
            continue
        exact = isinstance(divisor, int | float) and abs(math.frexp(divisor)[0]) == 0.5
        obstacle = None
        if node.args.get("rounding_mode") or (node.output in fragile and not exact):
            obstacle = "the quotient is rounded or compared, so its last digit matters"
        elif not isinstance(divisor, Value) and not _has_reciprocal(divisor):
            obstacle = "the divisor has no reciprocal in floating point"
        by_module[site.module][site] = by_module[site.module].get(site) or obstacle
    for module, sites in by_module.items():
        if ready := [site for site, obstacle in sites.items() if not obstacle]:
            yield Edit([module], partial(_replace, subject.model, ready))
        for obstacle in dict.fromkeys(filter(None, sites.values())):
            yield Declined([module], obstacle)


def _constants(facts: Facts) -> set[Value]:
    """The values that neither an input nor a parameter reaches."""
    found: set[Value] = set()
    for node in facts.graph:
        found.update(value for value in node.inputs if value.origin in ("buffer", "constant"))
        if found.issuperset(node.inputs):
            found.update(node.outputs)
    return found


def _before_a_step(facts: Facts) -> set[Value]:
    found = set(facts.unseen.used)  # code that did not run may round these
    for node in reversed(facts.graph.nodes):
        if not facts.flow.is_layer(node) and (_is_step(node) or not found.isdisjoint(node.outputs)):
            found.update(value for value in node.inputs if not value.is_integer)
    return found


def _is_step(node: Node) -> bool:
    is_cut = node.op == "to" and node.output.is_integer
    return is_cut or node.op in _STEPS or node.op == ops.ESCAPE or bool(node.args.get("rounding_mode"))


def _has_reciprocal(divisor: Any) -> bool:
    return isinstance(divisor, int | float) and _SMALLEST < abs(divisor) < _LARGEST


def _replace(model: nn.Module, sites: list[Site]) -> None:
    for site in sites:
        intercept(model, site, _multiply)


def _multiply(func: Any, *args: Any, **kwargs: Any) -> Any:
    operands = (*args, *(kwargs[key] for key in ("input", "other") if key in kwargs))
    x, divisor = operands
    if kwargs.get("rounding_mode") or "out" in kwargs or not isinstance(x, Tensor):
        return func(*args, **kwargs)
    if isinstance(divisor, Tensor):
        factor = divisor.to(torch.result_type(x, divisor)).reciprocal()
    elif _has_reciprocal(divisor):
        factor = 1 / divisor
    else:
        return func(*args, **kwargs)
    name = func.__name__
    return x.mul_(factor) if name.startswith("__i") or name.endswith(("div_", "divide_")) else x * factor
