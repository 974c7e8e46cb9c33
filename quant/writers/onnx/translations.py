"""ONNX spellings for the ops that torch's exporter lacks, or spells in a way that a runtime cannot take."""

import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops import core

from .marks import mark_in_onnx

_END = 2**63 - 1
_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)


def _all_true(flags: ir.Value) -> ir.Value:
    """transformers checks its inputs with this op."""
    return op.Cast(op.ReduceMin(op.Cast(flags, to=ir.DataType.INT32), keepdims=0), to=ir.DataType.BOOL)


def _floor_divide(self: Any, other: Any) -> ir.Value:
    """Of sizes. ONNX's division rounds towards zero, which is wrong for `-(-length // 8)`."""
    if any(isinstance(each, float) or getattr(each, "dtype", None) in _FLOATS for each in (self, other)):
        return op.Floor(core.operator_truediv(self, other))
    return op.Div(op.Sub(self, op.Mod(self, other)), other)


def _slice_scatter(
    self: ir.Value, src: ir.Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    """This is how an image gets into a padded batch. Qualcomm's back end cannot build a scatter."""
    first, stop = 0 if start is None else start, _END if end is None else end
    if not (step == 1 and isinstance(first, int) and isinstance(stop, int) and 0 <= first <= stop):
        return core.aten_slice_scatter(self, src, dim, start, end, step)
    length = self.shape[dim] if self.shape and isinstance(self.shape[dim], int) else _END
    before = [op.Slice(self, [0], [first], [dim])] if first else []
    after = [op.Slice(self, [stop], [_END], [dim])] if stop < length else []  # type: ignore[operator]
    return op.Concat(*before, src, *after, axis=dim)


def _select_scatter(self: ir.Value, src: ir.Value, dim: int, index: Any) -> Any:
    if not (isinstance(index, int) and index >= 0):
        return core.aten_select_scatter(self, src, dim, index)
    return _slice_scatter(self, op.Unsqueeze(src, [dim]), dim, index, index + 1)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.quantplan.mark.default: mark_in_onnx,
    operator.floordiv: _floor_divide,
    torch.ops.aten._is_all_true.default: _all_true,
    torch.ops.aten.slice_scatter.default: _slice_scatter,
    torch.ops.aten.select_scatter.default: _select_scatter,
}
