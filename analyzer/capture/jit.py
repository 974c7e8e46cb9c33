"""The jit front end: traces the model, and hands the inlined graph to the translator."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ir import ops
from ..ir.graph import Graph, Node, Value
from ..ir.search import upstream
from . import torchscript
from .inputs import Arguments, map_tensors, tensors_in
from .markers import MARKERS
from .run import Run
from .translate import ScriptedCall, Translator


def trace(run: Run) -> Graph:
    tracer = _Tracer()
    ends = []

    def traced(*_: Tensor) -> tuple[Tensor, ...]:
        tracer.enter(0)
        results = run.execute(tracer)
        tracer.leave(results, ())
        ends.extend([len(results), len(results) + len(run.kept)])
        # The tracer drops what nothing reads, and that includes writes through views that it does not know of.
        return (*results, *run.kept, *run.written, torch.empty(()))

    # Parameters and buffers go in as inputs, so the graph shows which is which.
    graph = torchscript.trace(traced, [tensor for tensor, _ in run.sources])
    (results,) = Translator(run, tracer.scripted_calls).graph(graph, [value for _, value in run.sources])
    outputs, kept = (
        [v for v in part if isinstance(v, Value)] for part in (results[: ends[0]], results[ends[0] : ends[1]])
    )
    return run.finish("jit", outputs, kept)


class _Tracer:
    def __init__(self) -> None:
        self.scripted_calls: list[ScriptedCall] = []

    def enter(self, call: int) -> None:
        torchscript.push_scope(str(call))

    def leave(self, result: object, arguments: object) -> None:
        torchscript.pop_scope()

    def call_scripted(self, name: str, forward: Callable[..., Any], arguments: Arguments) -> Any:
        """A scripted module has a graph already, with all of its branches. A marker holds its place."""
        with torchscript.paused():
            result = arguments(forward)
        self.scripted_calls.append(ScriptedCall(name, forward, arguments))
        inputs = tensors_in((arguments.args, arguments.kwargs))
        marked = iter(MARKERS.opaque(inputs, tensors_in(result), -len(self.scripted_calls)))
        return map_tensors(result, lambda _: next(marked))


def lacks_shapes(graph: Graph) -> bool:
    return any(node.output.shape is None for node in graph if node.outputs and _weight_use(node))


def borrow_shapes(graph: Graph, recorded: Graph) -> None:
    """Scripted code has no shapes. Around each weight, where MACs need them, take them from a recorded run."""
    runs = defaultdict(list)
    for node in reversed(recorded.nodes):
        runs[_weight_use(node)].append(node)
    for node in graph:
        if (use := _weight_use(node)) and runs[use]:
            twin = runs[use].pop()
            pairs: list[tuple[Any, Any]] = [*zip(node.outputs, twin.outputs, strict=False)]
            pairs += [(arg, twin.args.get(name)) for name, arg in node.args.items()]
            for value, known in pairs:
                if isinstance(value, Value) and isinstance(known, Value) and value.shape is None:
                    value.shape, value.dtype = known.shape, known.dtype


def _weight_use(node: Node) -> tuple[str, str] | None:
    for operand in node.inputs:
        *_, source = upstream(operand, ops.moved_from)
        if source.origin == "parameter":
            return node.op, source.name
    return None
