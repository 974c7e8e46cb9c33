"""The chain of ops that shows where a layer's input range comes from."""

from typing import NamedTuple

from ..ir import ops
from ..ir.graph import Value
from .flow import Flow
from .ranges.interval import ANY, Interval
from .ranges.propagate import Ranges

_MAX_STEPS = 8


class Link(NamedTuple):
    op: str
    source: str
    range: Interval  # of the op's output


def evidence(value: Value, flow: Flow, ranges: Ranges) -> list[Link]:
    """In execution order, from the last point where nothing was known to `value`."""
    steps: list[Link] = []
    while len(steps) < _MAX_STEPS:
        node = value.producer
        if node is None:
            steps.append(Link(value.origin, "", ranges[value]))
            break
        operands = flow.activations(node)
        only_moves = node.op in ops.MOVES and operands and ranges[operands[0]] == ranges[value]
        if not only_moves:
            steps.append(Link(node.op.removeprefix("quantplan::"), node.source, ranges[value]))
            if flow.is_layer(node) or not operands:
                break
        # Follow the operand that can go lowest, for it sets the lower bound.
        previous = operands[0] if only_moves else min(operands, key=lambda operand: ranges[operand].low)
        if not only_moves and ranges[value] == ANY == ranges[previous]:
            break
        value = previous
    return steps[::-1]


def cause(steps: list[Link]) -> str:
    """The op that first brought the lower bound to the side of zero that it ends on."""
    final = steps[-1].range
    found = steps[-1].op
    for step in reversed(steps):
        if step.range.single_sided != final.single_sided or step.range.low == ANY.low:
            break
        found = step.op
    return found
