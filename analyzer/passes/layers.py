"""Gathers the uses of weights into named layers."""

import math
from collections import defaultdict
from dataclasses import dataclass

from ..ir.graph import Graph, Slot, Value
from .flow import Call, Flow


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    kind: str  # conv, conv_transpose, linear, embedding, rnn or experts
    module: str  # the module that holds the weight, which need not be the one that reads it
    weights: dict[str, Value]  # by name in named_parameters(); only an RNN has several
    summed_axes: tuple[int, ...]  # the stored weight's axes that one output channel spans
    groups: int  # of a convolution
    macs: int
    calls: tuple[Call, ...]  # empty for an expert that the example never reached

    @property
    def params(self) -> int:
        return sum(weight.numel for weight in self.weights.values())

    @property
    def widths(self) -> list[int]:
        """For each weight, how many of its elements make one output channel."""
        spans = [math.prod((w.shape or ())[axis] for axis in self.summed_axes) for w in self.weights.values()]
        return [span // self.groups for span in spans] if self.kind == "conv_transpose" else spans

    @property
    def channels(self) -> int:
        pairs = zip(self.weights.values(), self.widths, strict=True)
        return sum(weight.numel // width for weight, width in pairs if width)


def find_layers(graph: Graph, flow: Flow) -> dict[str, Layer]:
    """Every weighted layer, in order of first use."""
    uses: dict[str, list[Call]] = defaultdict(list)
    for calls in flow.calls.values():
        for call in calls:
            slot = _slot(graph, call, call.parameters[0])
            name = slot.module if call.kind == "rnn" else slot.layer
            if name in uses and uses[name][0].kind != call.kind:
                name = slot.name  # such as an embedding that a parent also uses as the head
            uses[name].append(call)
    return {name: _layer(graph, name, calls) for name, calls in uses.items()}


def structural_roles(graph: Graph, layers: dict[str, Layer]) -> dict[str, set[str]]:
    """The roles that a layer's own call shows."""
    roles: dict[str, set[str]] = {"depthwise": set(), "embedding": set(), "direct": set()}
    for name, layer in layers.items():
        if layer.kind == "embedding":
            roles["embedding"].add(name)
        if layer.groups > 1 and any(_input_channels(layer, call) == layer.groups for call in layer.calls):
            roles["depthwise"].add(name)
        if any(call.node.scope != layer.module for call in layer.calls) and not graph.is_scripted(layer.module):
            roles["direct"].add(name)
    return roles


def find_ties(layers: dict[str, Layer]) -> dict[str, list[str]]:
    """For each layer that shares a weight, the layers that it shares it with."""
    readers = defaultdict(list)
    for name, layer in layers.items():
        for weight in layer.weights.values():
            readers[weight].append(name)
    tied = (names for names in readers.values() if len(names) > 1)
    return {name: [other for other in names if other != name] for names in tied for name in names}


def _slot(graph: Graph, call: Call, parameter: Value) -> Slot:
    """Of the places that hold a tied parameter, the one at or under the module that used it."""
    slots, scope = graph.parameters[parameter], call.node.scope
    return min(slots, key=lambda slot: (slot.module != scope, not slot.module.startswith(f"{scope}.")))


def _layer(graph: Graph, name: str, calls: list[Call]) -> Layer:
    first = calls[0]
    slots = {weight: _slot(graph, call, weight) for call in calls for weight in call.parameters}
    groups = first.node.args.get("groups")
    return Layer(
        name=name,
        kind=first.kind,
        module=slots[first.parameters[0]].module,
        weights={slot.name: weight for weight, slot in slots.items()},
        summed_axes=first.summed_axes,
        groups=groups if isinstance(groups, int) else 1,
        macs=sum(call.macs for call in calls),
        calls=tuple(calls),
    )


def _input_channels(layer: Layer, call: Call) -> int:
    if call.data.shape:
        return call.data.shape[call.channel_axis]
    shape = call.parameters[0].shape or (0, 0)
    return shape[0] if layer.kind == "conv_transpose" else shape[1] * layer.groups
