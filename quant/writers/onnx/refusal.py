"""Makes a file fail on the inputs that are beyond its limits.

ONNX has no operator that raises an error. So the first output is reshaped, to a shape that fits only within the limits.
"""

from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir
import sympy
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import SymInt, Tensor
from torch.export import ExportedProgram
from torch.utils._sympy.printers import PythonPrinter

from .axes import Function, Place
from .conditions import Condition, Tests, torchs_own
from .editor import GraphEditor
from .finding import finding
from .limits import Limits

# By the name of sympy's class, or of torch's. Numbers are doubles, which hold any size exactly.
_OPERATORS = {
    "Add": "Add", "Mul": "Mul", "Min": "Min", "Max": "Max", "And": "And", "Or": "Or",
    "Pow": "Pow", "PowByNatural": "Pow", "FloatPow": "Pow", "IntTrueDiv": "Div", "FloatTrueDiv": "Div",
    "Equality": "Equal", "StrictLessThan": "Less", "LessThan": "LessOrEqual",
    "StrictGreaterThan": "Greater", "GreaterThan": "GreaterOrEqual",
    "Not": "Not", "Abs": "Abs", "ToFloat": "Identity", "Identity": "Identity", "OpaqueUnaryFn_sqrt": "Sqrt",
    "floor": "Floor", "FloorToInt": "Floor", "TruncToInt": "Floor", "ceiling": "Ceil", "CeilToInt": "Ceil",
    "RoundToInt": "Round",
}  # fmt: skip
_COUNT = sympy.Symbol("found")

Sources = Mapping[sympy.Symbol, Place | ir.Value]  # where each symbol's value is


class Untestable(Exception):
    """ONNX cannot compute a condition."""


def enforce_limits(
    exported: ir.Model,
    program: ExportedProgram,
    model: Function,
    example: list[Tensor],
    tests: Tests,
    sums: Mapping[str, Sequence[str]],
) -> str:
    """Makes the graph refuse what it would get wrong, and says what it needs. `sums` are the signature's."""
    graph, counts = exported.graph, [size.node._expr for size in tests.counts]
    axes = [(at, axis, size) for at, value in enumerate(graph.inputs) for axis, size in enumerate(value.shape or ())]
    free = {(at, axis): tests.shapes[at][axis].node for at, axis, size in axes if not isinstance(size, int)}
    if not (nodes := [*free.values(), *(size.node for size in tests.counts)]):
        return ""
    symbols = {str(size): free[at, axis].expr for at, axis, size in axes if (at, axis) in free}
    known = {name: parts for name, parts in sums.items() if {name, *parts} <= symbols.keys()}
    totals = {symbols[name]: sum(map(symbols.__getitem__, parts)) for name, parts in known.items()}
    traced_sizes = ((tests.shapes[at][axis], size) for at, axis, size in axes if isinstance(size, int))
    fixed = {own.node._expr: sympy.Integer(size) for own, size in traced_sizes if isinstance(own, SymInt)}

    def current(condition: Condition) -> Condition:
        """torch has since found some sizes equal, and fixed others."""
        same = {each: nodes[0].shape_env.replace(each) for each in condition.free_symbols - set(counts)}
        return condition.xreplace(same).xreplace(fixed).xreplace(totals)

    shapes = {place: current(node.expr) for place, node in free.items()}
    traced = program.module().forward  # the module itself would print the errors that it raises
    limits = Limits(model, traced, example, shapes, counts, lambda most: finding(most, model, exported, example))
    needs = limits.find([*map(current, tests.made)], [*map(current, torchs_own(nodes[0].shape_env))])
    words = {symbol: sympy.Symbol(name) for name, symbol in symbols.items()} | dict.fromkeys(counts, _COUNT)
    text = " and ".join(dict.fromkeys(_in_words(each.xreplace(words)) for each in needs))
    sources: dict[sympy.Symbol, Place | ir.Value] = {symbol: graph.outputs.pop() for symbol in reversed(counts)}
    sources |= {node._expr: place for place, node in free.items()}
    # The file's shapes show these by one name for two axes, but no runtime holds an input to that.
    equalities = [each for each in tests.made if isinstance(each, sympy.Eq) and each.free_symbols <= sources.keys()]
    if conditions := [*map(limits.relaxed, needs), *(each for each in equalities if current(each) is sympy.true)]:
        _refuse_unless(graph, sympy.And(*conditions), sources, text or "one size for axes of one name")
    RemoveUnusedNodesPass()(exported)
    return text


def _in_words(limit: Condition) -> str:
    if isinstance(limit, sympy.Or):
        return f"({' or '.join(map(_in_words, limit.args))})"
    return str(PythonPrinter().doprint(limit))


def _refuse_unless(graph: ir.Graph, limit: Condition, sources: Sources, text: str) -> None:
    """The runtime's error quotes `text`, as the name of a node."""
    op, output = GraphEditor(graph, "limit."), graph.outputs[0]
    name, output.name = output.name, f"{output.name}#unchecked"
    is_beyond = op("Cast", op("Not", _computed(op, limit, sources)), to=ir.DataType.INT64)
    # One more along every axis, and along a new one, is more elements whatever the shape.
    shape = op("Add", op("Concat", op("Shape", output), [1], axis=0), is_beyond)
    reshaped = op("Reshape", output, shape, allowzero=1)
    reshaped.producer().name = f"This file needs {text}"  # type: ignore[union-attr]
    graph.outputs[0] = checked = op("Squeeze", reshaped, [-1])
    checked.name, checked.type, checked.shape = name, output.type, output.shape


def _computed(op: GraphEditor, expression: Condition, sources: Sources) -> ir.Value:
    if expression.is_Number:
        return op.constant(np.float64(expression))
    if expression in sources:
        source = sources[expression]
        size = (
            source if isinstance(source, ir.Value) else op("Gather", op("Shape", op.graph.inputs[source[0]]), source[1])
        )
        return op("Cast", size, to=ir.DataType.DOUBLE)
    name, operands = type(expression).__name__, [_computed(op, each, sources) for each in expression.args]
    if name == "Unequality":
        return op("Not", op("Equal", *operands))
    if name in ("FloorDiv", "CleanDiv", "Mod", "PythonMod"):
        quotient = op("Floor", op("Div", *operands))
        return quotient if name.endswith("Div") else op("Sub", operands[0], op("Mul", quotient, operands[1]))
    if name not in _OPERATORS:
        raise Untestable(expression)
    if len(operands) == 1:
        return op(_OPERATORS[name], *operands)
    return reduce(lambda left, right: op(_OPERATORS[name], left, right), operands)
