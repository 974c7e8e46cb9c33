"""A model that keeps state may do something else on its next call, so that call is recorded too."""

from dataclasses import replace

from ..ir import ops
from ..ir.graph import Graph, KeptState
from ..ir.search import search
from . import eager
from .run import ModelError, Run


def with_later_call(graph: Graph, first: Run) -> Graph:
    """The first call's graph, with the next call's attached if the first changed any state."""
    changed = first.changes.modules
    if not changed:
        return graph
    try:
        if graph.frontend == "jit":  # the tracer leaves tensors in the state where a real call leaves sizes
            first.state.restore()
            first = first.again()
            eager.record(first)
        second = first.again()
        later = eager.record(second)
    except ModelError:  # it needs a reset or another input, and what it does then is unknown
        return replace(graph, state=KeptState(None, frozenset(changed), frozenset(changed)))
    # If only the numbers in tensors change from here on, then each later call runs the same ops.
    unsettled = second.changes.in_python
    if _reads_data_into_python(graph) or _reads_data_into_python(later):
        unsettled = unsettled | first.changes.in_python  # it may have settled only because the example is the same
    return replace(graph, state=KeptState(later, frozenset(changed), frozenset(unsettled)))


def _reads_data_into_python(graph: Graph) -> bool:
    escapes = {node for node in graph.find(ops.ESCAPE) if node.args["how"] != "state"}
    return bool(escapes) and not escapes.isdisjoint(search(graph.inputs))
