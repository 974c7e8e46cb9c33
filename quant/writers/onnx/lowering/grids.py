"""Pairs with constant scales, and how each runtime keeps a tensor in integers from one kernel to the next."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ....plans.specs import WIDE_BITS
from ....runtime.quantizers import ActivationQuantizer
from ..editor import GraphEditor, constant_of, replace

_MAX_GATE_SCALE = 1.001 / 255  # the top code is then 1 at most
_WIDENING = 257  # 255 times this is the top code of 16 bits


class Grid(NamedTuple):
    scale: np.float32
    zero: int
    code_type: type[np.integer]

    @property
    def operands(self) -> tuple[np.float32, np.integer]:
        return self.scale, self.code_type(self.zero)

    @property
    def is_wide(self) -> bool:
        return self.code_type is np.uint16

    def widened(self) -> "Grid":
        """One of 16 bits that has all its values."""
        return self if self.is_wide else Grid(np.float32(self.scale / _WIDENING), self.zero * _WIDENING, np.uint16)


def unsigned_grid(quantizer: ActivationQuantizer) -> Grid:
    spec = quantizer.spec
    zero = 2 ** (spec.bits - 1) if spec.signed and not spec.asymmetric else int(quantizer.zero)
    return Grid(np.float32(quantizer.scale.item()), zero, np.uint16 if spec.bits == WIDE_BITS else np.uint8)


class Grids:
    """Knows which tensors are dequantized codes already."""

    def __init__(self, op: GraphEditor) -> None:
        self._op = op
        self._codes: dict[ir.Value | None, tuple[ir.Value, Grid]] = {}
        self._rounded: dict[tuple[ir.Value, Grid], ir.Value] = {}

    def of(self, quantizer: ActivationQuantizer) -> Grid:
        return unsigned_grid(quantizer)

    def rounded(self, value: ir.Value, grid: Grid) -> ir.Value:
        if value in self._codes and self._codes[value][1] == grid:
            return value
        if (value, grid) not in self._rounded:
            self._rounded[value, grid] = self.pair(value, grid)
        return self._rounded[value, grid]

    def pair(self, value: ir.Value, grid: Grid) -> ir.Value:
        return self._dequantized(self._quantized(value, grid), grid)

    def follow(self, node: ir.Node) -> None:
        """Meets each node that is no mark."""
        source = node.inputs[0] if node.inputs else None
        if source is not None and source in self._codes:
            codes, grid = self._codes[source]
            replace(node.outputs[0], source) if _changes_nothing(node, grid) else self._carry(node, codes, grid)

    def _carry(self, node: ir.Node, codes: ir.Value, grid: Grid) -> None:
        """Keeps the results on their operand's grid, if the op only picks elements and the runtime must be told."""

    def _quantized(self, value: ir.Value, grid: Grid) -> ir.Value:
        return self._op("QuantizeLinear", value, *grid.operands)

    def _dequantized(self, codes: ir.Value, grid: Grid) -> ir.Value:
        value = self._op("DequantizeLinear", codes, *grid.operands)
        self._codes[value] = codes, grid
        return value


class SignedGrids(Grids):
    def of(self, quantizer: ActivationQuantizer) -> Grid:
        return Grid(np.float32(quantizer.scale.item()), 0, np.int8)


class CpuGrids(Grids):
    def _carry(self, node: ir.Node, codes: ir.Value, grid: Grid) -> None:
        if only_picks(node):
            picked = self._op.several(node.op_type, len(node.outputs), codes, *node.inputs[1:], **node.attributes)
            for old, new in zip(node.outputs, picked, strict=True):
                replace(old, self._dequantized(new, grid))

    def _quantized(self, value: ir.Value, grid: Grid) -> ir.Value:
        """A hard sigmoid has no integer kernel, but it is a sum that saturates, and a sum has one."""
        node = value.producer()
        if node is None or node.op_type != "HardSigmoid" or node.inputs[0] not in self._codes:
            return super()._quantized(value, grid)
        slope, offset = node.attributes.get_float("alpha", 0.2), node.attributes.get_float("beta", 0.5)
        if grid.zero or grid.scale > _MAX_GATE_SCALE or min(slope, offset) <= 0:
            return super()._quantized(value, grid)
        total = self._op("Add", node.inputs[0], self._op("DequantizeLinear", np.uint8(1), offset / slope, np.uint8(0)))
        return super()._quantized(total, grid._replace(scale=np.float32(grid.scale / slope)))


def only_picks(node: ir.Node) -> bool:
    is_nearest = node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") == "nearest"
    return is_nearest or node.op_type in ("Split", "Slice")


def _changes_nothing(node: ir.Node, grid: Grid) -> bool:
    """Whether this is a clamp that the quantizer before it has already done."""
    codes = np.iinfo(grid.code_type)
    low, high = (float(code - grid.zero) * grid.scale for code in (codes.min, codes.max))
    if node.op_type == "Clip":
        ends = [*node.inputs[1:], None, None][:2]
        floor, ceiling = (
            bound if end is None else constant_of(end) for end, bound in zip(ends, (low, high), strict=True)
        )
        return floor is not None and ceiling is not None and bool(floor <= low and high - grid.scale / 100 <= ceiling)
    return node.op_type == "Relu" and bool(low >= 0)
