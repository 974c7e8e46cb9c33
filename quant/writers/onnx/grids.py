"""Keeps tensors in 8 bits between kernels, in the spellings that ONNX Runtime has integer kernels for."""

import numpy as np
import onnx_ir as ir

from .editor import GraphEditor, constant_of, replace

_MAX_GATE_SCALE = 1.001 / 255  # the top code is then 1 at most

Grid = tuple[np.float32, np.uint8]  # a scale and a zero point


class Grids:
    """Knows which tensors are dequantized codes already."""

    def __init__(self, op: GraphEditor) -> None:
        self._op = op
        self._codes: dict[ir.Value | None, tuple[ir.Value, Grid]] = {}
        self._rounded: dict[tuple[ir.Value, Grid], ir.Value] = {}

    def rounded(self, value: ir.Value, grid: Grid) -> ir.Value:
        if value in self._codes and self._codes[value][1] == grid:
            return value
        if (value, grid) not in self._rounded:
            codes = self._gate(value, grid) or self._op("QuantizeLinear", value, *grid)
            self._rounded[value, grid] = self._dequantized(codes, grid)
        return self._rounded[value, grid]

    def follow(self, node: ir.Node) -> None:
        """An op that only picks elements works on the codes."""
        source = node.inputs[0] if node.inputs else None
        if source is None or source not in self._codes:
            return
        codes, grid = self._codes[source]
        if _changes_nothing(node, *grid):
            replace(node.outputs[0], source)
        elif _only_picks(node):
            picked = self._op.several(node.op_type, len(node.outputs), codes, *node.inputs[1:], **node.attributes)
            for old, new in zip(node.outputs, picked, strict=True):
                replace(old, self._dequantized(new, grid))

    def _dequantized(self, codes: ir.Value, grid: Grid) -> ir.Value:
        value = self._op("DequantizeLinear", codes, *grid)
        self._codes[value] = codes, grid
        return value

    def _gate(self, value: ir.Value, grid: Grid) -> ir.Value | None:
        """The codes of a hard sigmoid. It has no integer kernel, but it is a sum that saturates, and a sum has one."""
        node, (scale, zero) = value.producer(), grid
        if node is None or node.op_type != "HardSigmoid" or node.inputs[0] not in self._codes:
            return None
        slope, offset = node.attributes.get_float("alpha", 0.2), node.attributes.get_float("beta", 0.5)
        if zero or scale > _MAX_GATE_SCALE or min(slope, offset) <= 0:
            return None
        addend = self._op("DequantizeLinear", np.uint8(1), offset / slope, zero)
        return self._op("QuantizeLinear", self._op("Add", node.inputs[0], addend), np.float32(scale / slope), zero)


def _only_picks(node: ir.Node) -> bool:
    is_nearest = node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") == "nearest"
    return is_nearest or node.op_type in ("Split", "Slice")


def _changes_nothing(node: ir.Node, scale: np.float32, zero: np.uint8) -> bool:
    """Whether this is a clamp that the quantizer before it has already done."""
    low, high = -float(zero) * scale, (255 - float(zero)) * scale
    if node.op_type == "Clip":
        ends = [*node.inputs[1:], None, None][:2]
        floor, ceiling = (
            bound if end is None else constant_of(end) for end, bound in zip(ends, (low, high), strict=True)
        )
        return floor is not None and ceiling is not None and bool(floor <= low and high - scale / 100 <= ceiling)
    return node.op_type == "Relu" and bool(low >= 0)
