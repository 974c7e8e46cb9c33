"""Applies the range rules to a graph, in one sweep."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ...ir import ops
from ...ir.graph import Graph, Node, Value
from .curves import MAX_SIZE, Curve, bound
from .interval import ANY, Interval, hull
from .number_types import after_cast, as_dtype
from .rules import POINTWISE, RULES, Operands

# An infinity that goes into one of these comes out as an infinity or a NaN, or not at all.
_KEEP_INFINITY = (
    ops.MOVES | ops.names("add sub rsub mul neg cat stack sum mean where matmul bmm mm") | {ops.OVERWRITTEN}
)


@dataclass
class Ranges:
    """`ranges[value]` is the proved interval."""

    proved: dict[Value, Interval] = field(default_factory=dict)
    # Once the model has read a tensor into Python, any later Python number may have been made from it.
    leak: Node | None = None

    def __getitem__(self, value: Value) -> Interval:
        return self.proved.get(value) or as_dtype(ANY, value.dtype)

    def measure(self, arg: Any) -> Interval:
        if isinstance(arg, Value):
            return self[arg]
        if isinstance(arg, list):
            return hull(self.measure(item) for item in arg if not _is_always_empty(item))
        return Interval.point(float(arg)) if isinstance(arg, int | float) and not self.leak else ANY


def find_ranges(graph: Graph, unknown: Collection[Value] = ()) -> Ranges:
    """Nothing is proved of the `unknown` values."""
    ranges = Ranges()
    curves: dict[Value, tuple[Value, Curve]] = {}
    variable = {*graph.inputs, *graph.parameters}
    # Dividing by zero gives an infinity of either sign, since zero has two. Their bounds cover only the rest.
    stray: set[Value] = set()
    for node in graph.nodes:
        if any(value in variable or value.origin == "buffer" for value in node.inputs):
            variable.update(node.outputs)
            if node.op == ops.ESCAPE and node.args["how"] not in ("branch", "state"):
                ranges.leak = ranges.leak or node
        if node.declared:
            ranges.proved.update(dict.fromkeys(node.outputs, Interval(node.declared.low, node.declared.high)))
        elif node.op in RULES and node.outputs and node.output not in unknown:
            reads_stray = not stray.isdisjoint(node.inputs)
            keeps_stray = reads_stray and node.op in _KEEP_INFINITY and not node.output.is_integer
            result = _apply_rule(node, ranges, () if keeps_stray else stray)
            if keeps_stray or _may_divide_by_zero(node, ranges):
                stray.update(node.outputs)
            elif node.op in POINTWISE and not (ranges.leak or reads_stray or node.sliced):
                result = _tightened(node, result, curves, ranges)
            for value in node.outputs if node.op in ops.SPLITS else node.outputs[:1]:
                if value not in unknown:
                    ranges.proved[value] = as_dtype(result, value.dtype)
    return ranges


def _apply_rule(node: Node, ranges: Ranges, unbounded: Collection[Value]) -> Interval:
    def measure(arg: Any) -> Interval:
        items = arg if isinstance(arg, list) else [arg]
        return ANY if any(isinstance(item, Value) and item in unbounded for item in items) else ranges.measure(arg)

    result = RULES[node.op](Operands(node.args, measure if unbounded else ranges.measure))
    return after_cast(result, node.output.dtype) if node.op in ("to", "copy") else result


def _may_divide_by_zero(node: Node, ranges: Ranges) -> bool:
    if node.op in ("div", "floor_divide"):
        divisor = node.args.get("other")
    elif node.op in ("reciprocal", "rsqrt") or (node.op == "pow" and ranges.measure(node.args.get("exponent")).low < 0):
        divisor = node.args.get("self")
    else:
        return False
    return abs(ranges.measure(divisor)).low == 0


def _is_always_empty(item: Any) -> bool:
    """As the tensor that a cache starts from. It adds nothing to a concatenation."""
    if not isinstance(item, Value) or item.shape != (0,):
        return False
    return item.producer.op in ("empty", "new_empty") if item.producer else item.origin == "constant"


def _tightened(node: Node, plain: Interval, curves: dict[Value, tuple[Value, Curve]], ranges: Ranges) -> Interval:
    """Notes the node as a function of one tensor, and uses that where the tensor meets itself."""
    operands = {name: curves.get(arg) or (arg, Curve()) for name, arg in node.args.items() if isinstance(arg, Value)}
    roots = {root for root, _ in operands.values()}
    size = 1 + sum(curve.size for _, curve in operands.values())
    if len(roots) != 1 or size > MAX_SIZE or node.output.is_integer:
        return plain
    root = roots.pop()
    args = tuple((name, operands[name][1] if name in operands else arg) for name, arg in node.args.items())
    curve = Curve(node.op, args, size)
    curves[node.output] = root, curve
    if node.op != "mul" or len(operands) < 2:
        return plain
    tight = bound(curve, ranges[root])
    return Interval(max(plain.low, tight.low), min(plain.high, tight.high))
