"""Applies the range rules to a graph, in one sweep."""

from dataclasses import dataclass, field
from typing import Any

from ...ir import ops
from ...ir.graph import Graph, Node, Value
from ...ir.search import search
from .curves import MAX_SIZE, Curve, bound
from .interval import ANY, Interval, hull
from .rules import POINTWISE, RULES, Operands, as_dtype


@dataclass
class Ranges:
    """`ranges[value]` is the proved interval."""

    proved: dict[Value, Interval] = field(default_factory=dict)
    # Once the model has read a tensor into Python, any later Python number may have been made from it.
    leak: Node | None = None
    state: list[Node] = field(default_factory=list)  # what makes the tensors that the model keeps between calls

    def __getitem__(self, value: Value) -> Interval:
        return self.proved.get(value) or as_dtype(ANY, value.dtype)

    def measure(self, arg: Any) -> Interval:
        if isinstance(arg, Value):
            return self[arg]
        if isinstance(arg, list):
            # An empty tensor adds nothing to a concatenation.
            return hull(self.measure(item) for item in arg if getattr(item, "shape", None) != (0,))
        return Interval.point(float(arg)) if isinstance(arg, int | float) and not self.leak else ANY


def find_ranges(graph: Graph) -> Ranges:
    ranges = Ranges(state=_kept_state(graph))
    curves: dict[Value, tuple[Value, Curve]] = {}
    variable = {*graph.inputs, *graph.parameters}
    for node in graph.nodes:
        if ranges.state and not node.inputs:
            continue  # such as zeros that stand in for the state on the first call
        if any(value in variable or value.origin == "buffer" for value in node.inputs):
            variable.update(node.outputs)
            if node.op == ops.ESCAPE and node.args["how"] not in ("branch", "state"):
                ranges.leak = ranges.leak or node
        if node.declared:
            ranges.proved.update(dict.fromkeys(node.outputs, Interval(node.declared.low, node.declared.high)))
        elif node.op in RULES and node.outputs and not _may_be_cast(node):
            result = RULES[node.op](Operands(node.args, ranges.measure))
            if node.op in POINTWISE and not ranges.leak:
                result = _tightened(node, result, curves, ranges)
            for value in node.outputs if node.op in ops.SPLITS else node.outputs[:1]:
                ranges.proved[value] = as_dtype(result, value.dtype)
    return ranges


def _kept_state(graph: Graph) -> list[Node]:
    """Where the model makes something of its inputs that it then keeps for its next call."""
    stored = [node.inputs[0] for node in graph.find(ops.ESCAPE) if node.args["how"] == "state"]
    fed = set(search(graph.inputs)) if stored else set()
    return [value.producer or value.users[0] for value in stored if value.producer in fed or value in graph.inputs]


def _may_be_cast(node: Node) -> bool:
    """Scripted code does not show what a cast casts to."""
    return node.op in ("to", "copy") and node.output.dtype is None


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
