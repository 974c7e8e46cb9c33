"""Pairs of QuantizeLinear and DequantizeLinear, from which TensorRT and Qualcomm's back end build their kernels."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass, RemoveUnusedNodesPass

from ..editor import replace
from ..marks import ActivationMark
from .base import Lowering, bias_of, matrix_of
from .grids import Grid, SignedGrids
from .qnn_grids import QnnGrids
from .weights import MAX_BIAS_CODE, Kernel, Weight

_CHANNEL_AXES = {"Conv": 0, "ConvTranspose": 1}
_MAX_NARROW_BIAS_CODE = 2**24  # its 8-bit depthwise kernel overflows well before 32 bits


class _ForAccelerator(Lowering):
    def dequantized_rows(self, weight: Weight) -> ir.Value:
        """In a spelling that is folded into floats as the file is loaded."""
        codes = self.op("Cast", self.codes(weight), to=ir.DataType.FLOAT)
        return self.op("Mul", codes, weight.scales[:, :1])

    def per_channel(self, weight: Weight, scales: np.ndarray, axis: int) -> ir.Value:
        """Neither runtime looks through a transpose between a weight and its layer, so none is shared by one."""
        bits = weight.tensor.spec.bits
        codes = self.op.codes(weight.codes, bits, f"{weight.layer}.codes", may_transpose=False)
        self.names[weight.layer].append(str(codes.name))
        zeros = self.op.codes(np.zeros(len(scales), np.int8), bits, "zeros")
        return self.op("DequantizeLinear", codes, scales, zeros, axis=axis)


class ForTensorRt(_ForAccelerator):
    """A weight goes straight into its layer, whose bias and result stay in float."""

    grids_class = SignedGrids

    def rewrite(self, node: ir.Node) -> None:
        weight = self.weights.get(node.inputs[1]) if len(node.inputs) > 1 else None
        axis = _CHANNEL_AXES.get(node.op_type)
        if matrix_of(node, weight):
            axis = 0 if node.attributes.get_int("transB") else 1
        if weight and axis is not None and (scales := weight.scales_along(axis)) is not None:
            # A channel of zeros has next to no scale, and a runtime may divide the bias by that.
            is_used = np.moveaxis(weight.codes, axis, 0).reshape(len(scales), -1).any(1)
            node.replace_input_with(1, self.per_channel(weight, np.where(is_used, scales, abs(scales).max()), axis))


class ForQnn(_ForAccelerator):
    """A layer needs a pair on its result too, of the same width as its input's. Without one, it stays in float."""

    grids_class = QnnGrids
    grids: QnnGrids

    def finish(self) -> None:
        if self.observe:
            self.grids.pair_the_rest(self.model, self.observe)
            RemoveUnusedNodesPass()(self.model)
        self.grids.even_out(self.model.graph)
        IdentityEliminationPass()(self.model)

    def rewrite(self, node: ir.Node) -> None:
        kernel, given = self._kernel(node), self.input_of(node)
        readers = kernel.result.consumers() if kernel else ()
        written = self.mark_of(readers[0].outputs[0]) if len(readers) == 1 else None
        if not (kernel and given and isinstance(written, ActivationMark)):
            return
        data, before, after = node.inputs[0], self.grids.of(given[1].quantizer), self.grids.of(written.quantizer)
        assert data
        if before.is_wide != after.is_wide:
            data = data if before.is_wide else self.grids.pair(data, before.widened())
            before, after = before.widened(), after.widened()
        largest, zero = MAX_BIAS_CODE if before.is_wide else _MAX_NARROW_BIAS_CODE, float(after.zero * after.scale)
        kernel = kernel.with_room_for_bias(before.scale, largest, zero)  # it adds the result's zero point to the bias
        kernel = kernel.rescaled(np.abs(kernel.scales))
        operands = self.per_channel(kernel.weight, kernel.scales, kernel.axis), self.integer_bias(kernel, before.scale)
        if node.op_type in _CHANNEL_AXES:
            result = self.grids.pair(self.op(node.op_type, data, *operands, **node.attributes), after)
        else:
            result = self._product(data, operands, kernel, before, after)
        replace(kernel.result, result)

    def _kernel(self, node: ir.Node) -> Kernel | None:
        weight, result = self.weights.get(node.inputs[1]) if len(node.inputs) > 1 else None, node.outputs[0]
        if weight and node.op_type in _CHANNEL_AXES:
            return Kernel.of(weight, _CHANNEL_AXES[node.op_type], bias_of(node), result)
        if not ((matrix := matrix_of(node, weight)) and result.shape is not None and result.shape.is_static()):
            return None
        bias, readers = bias_of(node), result.consumers()
        if bias is None and [reader.op_type for reader in readers] == ["Add"]:
            bias, result = next(each for each in readers[0].inputs if each is not result), readers[0].outputs[0]
        return Kernel.of(matrix.map(np.transpose), 0, bias, result)

    def _product(self, data: ir.Value, operands: tuple[ir.Value, ...], kernel: Kernel, *grids: Grid) -> ir.Value:
        """As a Gemm, since only that takes a bias."""
        op, pair, (before, after) = self.op, self.grids.pair, grids
        shape = list(kernel.result.shape or ())
        if len(shape) == 2:
            return pair(op("Gemm", data, *operands, transB=1), after)
        rows = pair(op("Reshape", data, [-1, kernel.weight.codes.shape[1]]), before)
        return pair(op("Reshape", pair(op("Gemm", rows, *operands, transB=1), after), shape), after)
