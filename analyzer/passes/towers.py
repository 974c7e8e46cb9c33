"""Towers: the layers that only one of a model's inputs reaches, with what describes that input."""

from ..ir import ops
from ..ir.graph import Graph, Value
from ..ir.search import upstream
from .flow import Flow
from .layers import Layer

Inputs = frozenset[Value]


def find_towers(graph: Graph, flow: Flow, layers: dict[str, Layer]) -> dict[str, str]:
    """Layer name -> input name. Integers with no network of their own, such as a grid, only describe another input."""
    if len(graph.inputs) < 2:
        return {}
    reach = streams(graph, flow)
    entered = frozenset[Value]().union(*reach.values())
    reached = {
        name: frozenset(value for call in layer.calls for value in reach.get(call.data, ()))
        for name, layer in layers.items()
        if layer.kind != "embedding"
    }
    leading = {value for value in entered if not value.is_integer}
    for name, inputs in reached.items():
        if len(inputs) == 1 and any(flow.depth.get(call.data) for call in layers[name].calls):
            leading |= inputs
    return {
        name: min(inputs & leading or inputs, key=graph.inputs.index).name
        for name, inputs in reached.items()
        if inputs and inputs < entered and len(inputs & leading) <= 1
    }


def streams(graph: Graph, flow: Flow) -> dict[Value, Inputs]:
    """The model inputs behind each value. An input counts only if some layer reads it, which leaves out masks."""
    reach = _reach(graph)
    entered = frozenset[Value]().union(
        *(reach[calls[0].data] for calls in flow.calls.values() if flow.depth.get(calls[0].data) == 0)
    )
    return {value: inputs & entered for value, inputs in reach.items()}


def side_inputs(graph: Graph, flow: Flow) -> set[Value]:
    """Masks, lengths and the like: integer inputs that no layer reads, and all that is made from them alone."""
    read = {value for calls in flow.calls.values() for value in upstream(calls[0].data, ops.moved_from)}
    side = {value for value in graph.inputs if value.is_integer} - read
    return {value for value, inputs in _reach(graph).items() if inputs <= side and flow.depth.get(value) == 0}


def _reach(graph: Graph) -> dict[Value, Inputs]:
    reach = {value: frozenset([value]) for value in graph.inputs}
    for node in graph.nodes:
        inputs: Inputs = frozenset()
        for value in node.inputs:
            inputs = inputs | reach[value] if value in reach else inputs
        if inputs:
            reach.update(dict.fromkeys(node.outputs, inputs))
    return reach
