"""Where quantizers can go. Worked out once from the graph, whatever the plan's settings are."""

from dataclasses import dataclass, field

from analyzer import Facts
from analyzer.ir import ops
from analyzer.ir.graph import Node, Value
from analyzer.passes.layers import Layer
from analyzer.passes.ranges.interval import Interval, hull

from ..formats.layout import Layout
from ..planning.plan import UNBOUNDED, Bounds

CLAMPS = ops.names("relu relu6 hardtanh clamp clamp_min")
# Each element of the result is one of the operand's, so it lies on the same integer grid.
KEEP_GRID = ops.names("max_pool1d max_pool2d max_pool3d")


@dataclass(frozen=True)
class LayerPlace:
    kind: str
    weights: dict[str, Layout]  # by name in named_parameters()
    scopes: frozenset[str]  # the modules that read the weight
    ops: frozenset[str]  # the ops that they read it with
    channel_axis: int  # of the input
    groups: int  # of a convolution
    computed: bool  # arithmetic lies between the parameter and the op, as in a weight norm
    is_own: bool  # the layer is a module, and only that module's own forward reads the weight
    whole_rows: bool  # each call multiplies its input by whole rows, not by a transpose or by some of the columns

    @property
    def can_balance(self) -> bool:
        is_matrix = all(len(layout.shape) == 2 for layout in self.weights.values()) and self.channel_axis < 0
        return self.kind == "linear" and is_matrix and self.whole_rows and not self.computed


@dataclass
class Result:
    """A tensor that an integer kernel would write: that of a convolution, or of a sum of two such tensors."""

    layer: str  # the convolution, or the first one behind the sum
    operands: tuple[str, ...] = ()  # of a sum, the two results
    after_norm: bool = False  # a BatchNorm follows, which the kernel takes in
    bounds: Bounds = UNBOUNDED  # of the clamp that follows, which the kernel takes in too
    readers: list[str] = field(default_factory=list)  # the layers that read nothing else


def layer_place(layer: Layer, facts: Facts) -> LayerPlace:
    seen = facts.layers[facts.inferred.get(layer.name, layer.name)]
    blocks = layer.groups if layer.kind == "conv_transpose" else 1
    scopes = {call.node.scope for call in layer.calls} or {layer.module}
    return LayerPlace(
        kind=layer.kind,
        weights={name: Layout(w.shape or (), layer.summed_axes, blocks) for name, w in layer.weights.items()},
        scopes=frozenset(scopes),
        ops=frozenset(call.node.op for call in seen.calls),
        channel_axis=seen.calls[0].channel_axis,
        groups=layer.groups,
        computed=any(_is_computed(weight, facts) for weight in seen.weights.values()),
        is_own=scopes == {layer.name},
        whole_rows=all(
            call.summed_axes == seen.summed_axes and [(call.data.shape or (0,))[call.channel_axis]] == seen.widths
            for call in seen.calls
            if call.kind == "linear"
        ),
    )


def _is_computed(weight: Value, facts: Facts) -> bool:
    steps = [node for node in weight.users if not facts.flow.is_layer(node)]
    steps = [node for node in steps if node.outputs and node.output not in facts.flow.depth]
    return any(node.op not in ops.MOVES or any(_is_computed(v, facts) for v in node.outputs) for node in steps)


def find_results(facts: Facts) -> dict[str, Result]:
    """In execution order. Integer convolutions are fast only if tensors stay integer from one to the next."""
    convolutions = {c.node: name for name, layer in facts.layers.items() if layer.kind == "conv" for c in layer.calls}
    outputs = set(facts.graph.outputs)
    results: dict[str, Result] = {}
    sums: dict[tuple[str, ...], str] = {}
    held: dict[Value, str] = {}

    def next_op(value: Value, among: frozenset[str]) -> Node | None:
        sole = value.users[0] if len(value.users) == 1 and value not in outputs else None
        return sole if sole and sole.op in among and sole.inputs[0] is value else None

    def add(name: str, result: Result, value: Value) -> None:
        if not result.operands and (norm := next_op(value, frozenset({"batch_norm"}))):
            result.after_norm, value = True, norm.output
        covered = Interval()
        if (clamp := next_op(value, CLAMPS)) and len(clamp.inputs) == 1:
            value = clamp.output
            covered = facts.ranges[value]
        if earlier := results.get(name):  # another call of the same layer
            covered = hull([covered, Interval(*earlier.bounds)])
            result.after_norm &= earlier.after_norm
        result.bounds = covered.low, covered.high
        results[name], held[value] = result, name

    for node in facts.graph.nodes:
        if node in convolutions and node.op == "convolution":
            add(f"{convolutions[node]}/output", Result(convolutions[node]), node.output)
        elif node.op in KEEP_GRID and node.inputs[0] in held:
            held[node.output] = held[node.inputs[0]]
        elif node.op == "add" and len(node.inputs) == 2 and all(value in held for value in node.inputs):
            pair = tuple(sorted(held[value] for value in node.inputs))
            name = sums.setdefault(pair, f"{node.scope}/sum_{len(sums)}")
            add(name, Result(results[pair[0]].layer, pair), node.output)

    for name, layer in facts.layers.items():
        sources = {held.get(call.data) for call in layer.calls}
        if len(sources) == 1 and (source := sources.pop()):
            results[source].readers.append(name)
    return results
