"""Where quantizers can go. Worked out once from the graph, whatever the plan's settings are."""

from dataclasses import dataclass

from analyzer import Facts
from analyzer.ir import ops
from analyzer.ir.graph import Value
from analyzer.passes.layers import Layer

from ..formats.layout import Layout

_ROW_BY_ROW = ops.names("linear addmm matmul mm")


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
    depth: int  # the most layers on any path to its input
    is_tied: bool  # another layer has its weight
    has_fixed_rows: bool  # it runs once, on rows that no result of the model's has picked
    has_plain_output: bool  # its result has a row for each row of its input, as a convolution's or a linear's has
    writes_stream: bool  # that result is added, as it is, to a residual stream

    @property
    def can_balance(self) -> bool:
        is_matrix = all(len(layout.shape) == 2 for layout in self.weights.values()) and self.channel_axis < 0
        return self.kind == "linear" and is_matrix and self.whole_rows and not self.computed


def layer_place(layer: Layer, facts: Facts) -> LayerPlace:
    seen = facts.layers[facts.inferred.get(layer.name, layer.name)]
    first, blocks = seen.calls[0], layer.groups if layer.kind == "conv_transpose" else 1
    scopes = {call.node.scope for call in layer.calls} or {layer.module}
    return LayerPlace(
        kind=layer.kind,
        weights={name: Layout(w.shape or (), layer.summed_axes, blocks) for name, w in layer.weights.items()},
        scopes=frozenset(scopes),
        ops=frozenset(call.node.op for call in seen.calls),
        channel_axis=first.channel_axis,
        groups=layer.groups,
        computed=any(_is_computed(weight, facts) for weight in seen.weights.values()),
        depth=facts.flow.depth.get(first.data, 0),
        is_tied=layer.name in facts.ties,
        has_fixed_rows=len(layer.calls) == 1 and layer.kind != "experts" and first.node not in facts.choosing_layers,
        has_plain_output=_has_plain_output(seen),
        writes_stream=first.node in facts.stream_writers,
        is_own=scopes == {layer.name},
        whole_rows=all(
            call.summed_axes == seen.summed_axes and [(call.data.shape or (0,))[call.channel_axis]] == seen.widths
            for call in seen.calls
            if call.kind == "linear"
        ),
    )


def _has_plain_output(layer: Layer) -> bool:
    call = layer.calls[0]
    if call.node.op == "convolution":
        return call.node.output.shape is not None and call.node.output.shape[call.channel_axis] == layer.channels
    rows = call.data.shape[:-1] if call.data.shape else None
    is_product = call.node.op in _ROW_BY_ROW and ops.factors(call.node)[0].value is call.data
    return is_product and rows is not None and call.node.output.shape == (*rows, layer.channels)


def _is_computed(weight: Value, facts: Facts) -> bool:
    steps = [node for node in weight.users if not facts.flow.is_layer(node)]
    steps = [node for node in steps if node.outputs and node.output not in facts.flow.depth]
    return any(node.op not in ops.MOVES or any(_is_computed(v, facts) for v in node.outputs) for node in steps)
