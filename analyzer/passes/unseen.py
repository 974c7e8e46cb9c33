"""The values that code can touch which capture never saw run: the other side of a branch, or a later call."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from ..ir.graph import Graph, Value
from .layers import Layer


@dataclass(frozen=True)
class Unseen:
    changed: frozenset[Value]  # these may hold something else, so nothing is proved of them
    used: frozenset[Value]  # these may have more readers or other writers, so no transform may alter them


def find_unseen(graph: Graph, layers: dict[str, Layer], routers: set[str], experts: set[str]) -> Unseen:
    ran = _above(layer.module for layer in layers.values())
    idle = _above(slots[0].module for value, slots in graph.parameters.items() if len(value.shape or ()) > 1) - ran
    # A test of an optional argument counts only if a layer waits behind it.
    forks = [fork for fork in graph.forks if fork.by_input or fork.modules & idle]
    # A fork that picks among experts is understood: each is treated as those that ran.
    dispatchers, in_experts = _dispatchers(routers, experts), _above(experts)
    forks = [fork for fork in forks if not (fork.scope in dispatchers and fork.modules <= in_experts)]
    state = graph.state
    changed = {value for fork in forks for value in fork.values}
    changed |= _crossing(graph, {module for fork in forks for module in fork.modules})
    changed |= _handled_by(graph, state.unsettled if state else ())
    changed |= {
        call.data for layer in layers.values() for call in layer.calls if not changed.isdisjoint(call.parameters)
    }
    takes_another_path = state and state.later_call and _steps(state.later_call) != _steps(graph)
    used = changed | _handled_by(graph, state.modules if state and takes_another_path else ())
    return Unseen(frozenset(changed), frozenset(used))


def _dispatchers(routers: set[str], experts: set[str]) -> set[str]:
    """The modules from each router or expert up to the first that holds both kinds."""
    mixtures = _above(routers) & _above(experts)
    if not mixtures:
        return set()
    found = set()
    for name in routers | experts:
        for module in _lineage(name):
            found.add(module)
            if module in mixtures:
                break
    return found


def _crossing(graph: Graph, modules: set[str]) -> set[Value]:
    """The activations that go into or come out of any of these modules."""
    if not modules:
        return set()
    around = {scope: modules.intersection(_lineage(scope)) for scope in graph.modules}
    found = set()
    for node in graph.nodes:
        for value in node.inputs:
            maker = value.producer.scope if value.producer else ""
            if value.origin in ("computed", "input") and around[maker] != around[node.scope]:
                found.add(value)
    return found


def _handled_by(graph: Graph, modules: Iterable[str]) -> set[Value]:
    """The values that pass through the own code of these modules, or of those above them."""
    handlers = _above(modules)
    if not handlers:
        return set()
    found = set()
    for node in graph.nodes:
        for value in node.inputs:
            if value.producer and _common_parent(value.producer.scope, node.scope) in handlers:
                found.add(value)
    return found


def _steps(graph: Graph) -> list[tuple[str, str]]:
    """The ops that read what is made from an input. Filling a cache from weights or constants is not among them."""
    fed = set(graph.inputs)
    steps = []
    for node in graph.nodes:
        if not fed.isdisjoint(node.inputs):
            fed.update(node.outputs)
            steps.append((node.scope, node.op))
    return steps


def _common_parent(one: str, other: str) -> str:
    return next(module for module in _lineage(one) if module in _lineage(other))


def _above(modules: Iterable[str]) -> set[str]:
    return {above for module in modules for above in _lineage(module)}


@cache
def _lineage(module: str) -> tuple[str, ...]:
    """The module, its parent, and so on up to the model, whose name is empty."""
    return (module, *_lineage(module.rpartition(".")[0])) if module else ("",)
