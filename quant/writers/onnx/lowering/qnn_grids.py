"""Qualcomm's back end wants a pair on each side of every operator, and one width for them all."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from ....formats.grid import TINY
from ....plans.plan import Bounds
from ....runtime.quantizers import WIDE_HEADROOM
from ..editor import constant_of, replace
from .grids import Grid, Grids, only_picks

_REARRANGES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Gather", "MaxPool")
_TAKE_PAIRED_CONSTANTS = ("Add", "Sub", "Mul", "Div", "Concat", "MatMul")
_LARGEST = 1e4  # beyond it, a tensor holds a mask's infinity, and 16 bits would lose the rest
_TOP_CODE = 2**16 - 1

Observe = Callable[[ir.Model, set[str]], Mapping[str, Bounds]]  # the extremes of these tensors on the data


class QnnGrids(Grids):
    def pair_the_rest(self, model: ir.Model, observe: Observe) -> None:
        """Gives 16 bits to what the plan leaves in float on the way to an integer layer. Older chips have no floats."""
        nodes = self._on_the_way(model.graph)
        tensors = {value: constant_of(value) for node in nodes for value in _data_of(node) if value not in self._codes}
        names = {str(value.name) for value, constant in tensors.items() if constant is None}
        seen = observe(model, names) if names else {}

        def paired(value: ir.Value) -> ir.Value:
            low, high = seen[str(value.name)] if (known := tensors[value]) is None else (known.min(), known.max())
            return self.rounded(value, _covering(low, high)) if -_LARGEST < low <= high < _LARGEST else value

        for node in nodes:
            self._op.before, data = node, _data_of(node)
            for at, value in enumerate(node.inputs):
                if value and value in data and value in tensors:
                    node.replace_input_with(at, paired(value))
            if node.inputs[0] in self._codes:
                self._carry(node, *self._codes[node.inputs[0]])

    def even_out(self, graph: ir.Graph) -> None:
        """An operator that meets both widths computes in 16 bits, with conversions around it."""
        grids = {codes.producer(): grid for codes, grid in self._codes.values()}
        for node in [node for node in graph if node not in grids]:
            places = [(node, at, self._codes[each][1]) for at, each in enumerate(node.inputs) if each in self._codes]
            places += [(reader, 0, grids[reader]) for reader in node.successors() if places and reader in grids]
            for reader, at, grid in places if any(grid.is_wide for *_, grid in places) else ():
                if not grid.is_wide and (value := reader.inputs[at]):
                    self._op.before = reader
                    reader.replace_input_with(at, self.pair(value, grid.widened()))

    def _on_the_way(self, graph: ir.Graph) -> list[ir.Node]:
        """The operators in float whose results of a fixed shape are rounded later, and that read the model's input."""
        varying = set(graph.inputs)
        for node in graph:
            varying.update(node.outputs if not varying.isdisjoint(node.inputs) else ())
        found, wanted = [], {codes.producer().inputs[0] for codes, _ in self._codes.values()}  # type: ignore[union-attr]
        for node in reversed(graph):
            results = [each for each in node.outputs if each in wanted and each in varying and each not in self._codes]
            if results and all(map(_is_fixed_float, results)):
                found.append(node)
                wanted.update(_data_of(node))
        return found[::-1]

    def _carry(self, node: ir.Node, codes: ir.Value, grid: Grid) -> None:
        used = [output for output in node.outputs if output.uses() or output.is_graph_output()]
        if _moves(node) and all(each.dtype == ir.DataType.FLOAT for each in used):
            count = len(node.outputs) if node.op_type == "Split" else 1
            moved = self._op.several(node.op_type, count, *node.inputs, **node.attributes)
            for old, new in zip(node.outputs, moved, strict=False):
                replace(old, self.pair(new, grid))


def _moves(node: ir.Node) -> bool:
    return only_picks(node) or node.op_type in _REARRANGES


def _data_of(node: ir.Node) -> list[ir.Value]:
    """The operands that need pairs."""
    operands = node.inputs if node.op_type in _TAKE_PAIRED_CONSTANTS else node.inputs[:1]
    return [each for each in operands if each and _is_fixed_float(each)]


def _is_fixed_float(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT and value.shape is not None and value.shape.is_static()


def _covering(low: float, high: float) -> Grid:
    low, high = WIDE_HEADROOM * min(low, 0), WIDE_HEADROOM * max(high, 0)
    scale = max((high - low) / _TOP_CODE, TINY) if low < high else 1 / _TOP_CODE
    return Grid(np.float32(scale), round(-low / scale), np.uint16)
