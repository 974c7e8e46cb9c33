"""One sweep that tells weights from activations and finds every use of a weight as a layer."""

import math
from dataclasses import dataclass, field

from ..ir import ops
from ..ir.graph import Graph, Node, Value
from .weights import Weight, derived

_DECLARED = {"conv": ops.CONV, "conv_transpose": ops.CONV_TRANSPOSE, "embedding": ops.EMBEDDING}
# A weight stays one when data picks from it, as a router picks experts, or updates it, as `max_norm` does.
_KEEP_WEIGHT = ops.MOVES | {ops.OVERWRITTEN}


@dataclass(frozen=True, eq=False)
class Call:
    """One use of a weight on some data."""

    node: Node
    kind: str
    data: Value
    channel_axis: int  # of the data
    parameters: tuple[Value, ...]  # one matrix, or all of an RNN's
    summed_axes: tuple[int, ...]  # of each parameter as it is stored
    macs: int


@dataclass
class Flow:
    calls: dict[Node, list[Call]] = field(default_factory=dict)
    # Every activation, with the most layers on any path to it. An activation comes from an input or a layer.
    depth: dict[Value, int] = field(default_factory=dict)

    def is_layer(self, node: Node) -> bool:
        return node in self.calls

    def activations(self, node: Node) -> list[Value]:
        return [value for value in node.inputs if value in self.depth]

    def sole_activation(self, node: Node) -> Value | None:
        """For `upstream`: steps back over anything but a layer or a merge."""
        operands = self.activations(node)
        return operands[0] if len(operands) == 1 and node not in self.calls else None


def trace_flow(graph: Graph) -> Flow:
    flow = Flow(depth=dict.fromkeys(graph.inputs, 0))
    depth = flow.depth
    weights = {value: [Weight.stored(value)] for value in graph.parameters if len(value.shape or ()) > 1}
    for node in graph.nodes:
        deepest = max([depth.get(value, -1) for value in node.inputs], default=-1)
        if not weights.keys().isdisjoint(node.inputs):
            if calls := _calls(node, weights, depth):
                flow.calls[node] = calls
                deepest = max(deepest, 0) + 1
            elif deepest < 0 or (node.op in _KEEP_WEIGHT and ops.first_operand(node) in weights):
                weights.update(dict.fromkeys(node.outputs, derived(node, weights) if node.outputs else []))
        if deepest >= 0:
            for value in node.outputs:
                depth[value] = deepest
    return flow


def _calls(node: Node, weights: dict[Value, list[Weight]], depth: dict[Value, int]) -> list[Call]:
    if node.declared:
        return _declared_calls(node, node.declared.kind, weights)
    if form := ops.weighted(node):
        listed = [node.args[name] for name in form.weights]
        operands = [v for arg in listed for v in (arg if isinstance(arg, list) else [arg]) if v in weights]
        data = next((v for v in (node.args.get(form.data), *node.inputs) if isinstance(v, Value)), None)
        return _fixed_calls(node, form, data, operands, weights) if operands and data else []
    pair = ops.factors(node)
    # `linear` has a place for its weight, so its input may be learned too, as a decoder's queries are.
    weight = next((factor for factor in reversed(pair) if factor.value in weights and factor.summed), None)
    others = [factor for factor in pair if factor is not weight]
    if weight is None or not others:
        return []
    data_factor = next((factor for factor in others if factor.value in depth), others[0])
    if data_factor.value not in depth and not (node.op in ("linear", "addmm") and weight is pair[1]):
        return []
    shape = weight.value.shape
    macs = node.output.numel * math.prod(shape[axis] for axis in weight.summed) if shape else 0
    parts = weights[weight.value]
    total = sum(part.parameter.numel for part in parts) or 1
    calls = []
    for part in parts:
        stored = part.parameter.shape or ()
        summed = _stored_axes(part, weight.summed)
        # A stack of matrices, each of which meets its own rows of the data.
        is_stack = len(stored) - len(summed) > 1 and stored[0] > 1
        kind = "experts" if is_stack and (weight.batched or 0 not in part.axes) else "linear"
        axis = data_factor.summed[-1] if data_factor.summed else -1
        share = macs * part.parameter.numel // total
        calls.append(Call(node, kind, data_factor.value, axis, (part.parameter,), summed, share))
    return calls


def _stored_axes(weight: Weight, axes: tuple[int, ...]) -> tuple[int, ...]:
    """The parameter's axes behind these axes of a use; if a reshape hides them, all but its first."""
    found = [weight.axes[axis] if -axis <= len(weight.axes) else None for axis in axes]
    known = sorted(axis for axis in found if axis is not None)
    return tuple(known if len(known) == len(axes) else range(1, len(weight.parameter.shape or ())))


def _fixed_calls(
    node: Node, form: ops.Weighted, data: Value, operands: list[Value], weights: dict[Value, list[Weight]]
) -> list[Call]:
    parts = [part for operand in operands for part in weights[operand]]
    if form.kind == "rnn":
        matrices = tuple(part.parameter for part in parts)
        steps = data.numel // data.shape[-1] if data.shape else 0
        return [Call(node, "rnn", data, -1, matrices, (1,), steps * sum(m.numel for m in matrices))]
    unbatched = data.shape and operands[0].shape and len(data.shape) < len(operands[0].shape)
    axis = 0 if unbatched and form.channel_axis == 1 else form.channel_axis
    calls = []
    for part in parts:
        kept = part.axes[form.output_axis] if part.axes else None
        rank = len(part.parameter.shape or ())
        summed = tuple(each for each in range(rank) if each != (form.output_axis if kept is None else kept))
        # Each weight is used once per position: of the output, or for a transposed convolution of the input.
        swept = data if form.kind == "conv_transpose" else node.output
        uses = swept.numel // (swept.shape[axis] or 1) if swept.shape else 0
        size = part.parameter.numel if len(parts) > 1 else operands[0].numel or part.parameter.numel
        macs = 0 if form.kind == "embedding" else uses * size
        calls.append(Call(node, form.kind, data, axis, (part.parameter,), summed, macs))
    return calls


def _declared_calls(node: Node, kind: str | None, weights: dict[Value, list[Weight]]) -> list[Call]:
    data = next((value for value in node.inputs if value not in weights), None)
    if kind in (None, "matmul") or data is None:
        return []
    operands = [value for value in node.inputs if value in weights]
    if kind != "rnn":
        operands = [max(operands, key=lambda value: value.numel)]
    return _fixed_calls(node, _DECLARED.get(str(kind), ops.Weighted(str(kind), "")), data, operands, weights)
