"""The spellings for which ONNX Runtime's CPU provider has integer kernels."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ....rounding.spool import Weights
from ..editor import replace
from ..marks import ActivationMark, Mark
from .activations import Quantized, balance_of, dequantize, quantize
from .base import Lowering, bias_of, matrix_of
from .grids import CpuGrids
from .qnn_grids import Observe
from .respelling import sum_before_norms
from .weights import MAX_BIAS_CODE, Kernel, Weight


class ForCpu(Lowering):
    grids_class = CpuGrids

    def __init__(self, model: ir.Model, marks: list[Mark], rounded: Weights, observe: Observe | None) -> None:
        super().__init__(model, marks, rounded, observe)
        self._quantized: dict[Any, Quantized] = {}

    def finish(self) -> None:
        sum_before_norms(self.model.graph)

    def rewrite(self, node: ir.Node) -> None:
        if node.op_type == "Gather" and (table := self.weights.get(node.inputs[0])):
            self._look_up(node, table)
        elif node.op_type == "Conv" and (weight := self.weights.get(node.inputs[1])):
            self._convolution(node, weight)
        elif len(node.inputs) > 1 and (matrix := matrix_of(node, self.weights.get(node.inputs[1]))):
            self._product(node, matrix)

    def rounded(self, source: ir.Value, mark: ActivationMark) -> ir.Value:
        if mark.quantizer.spec.mode == "static":
            return super().rounded(source, mark)
        return dequantize(self.op, self._quantize(source, mark), balance_of(*mark))

    def dequantized_rows(self, weight: Weight) -> ir.Value:
        rows = self._dequantized_matrix(weight, summed_axis=1)
        assert rows
        return rows

    def _quantize(self, source: ir.Value, mark: ActivationMark) -> Quantized:
        if (source, mark) not in self._quantized:
            self._quantized[source, mark] = quantize(self.op, source, *mark)
        return self._quantized[source, mark]

    def _factor(self, weight: Weight) -> tuple[ir.Value, np.integer]:
        """Codes and zero point for an integer product that no processor gets wrong.

        Without VNNI, x86 multiplies uint8 by int8 in pairs whose sum saturates at 16 bits. uint8 by uint8 is exact,
        and slower there, so wide codes are shifted to uint8 when the file is loaded.
        """
        if weight.tensor.spec.bits < 8 or weight.tensor.spec.is_reduced:
            return self.codes(weight, as_bytes=True), np.int8(0)
        octets = self.op("Cast", self.codes(weight), to=ir.DataType.UINT8)
        shifted = self.op("BitwiseXor", octets, zero := np.uint8(128))
        self.names[weight.layer][-1] = str(shifted.name)
        return shifted, zero

    def _product(self, node: ir.Node, weight: Weight) -> None:
        op, given, bias = self.op, self.input_of(node), bias_of(node)
        scales, balance = weight.scales_along(1), weight.tensor.balance
        if given and scales is not None and (balance is None) == (given[1].quantizer.balance is None):
            result = self._integer_product(self._quantize(*given), weight, scales)
        elif balance is None and (matrix := self._dequantized_matrix(weight, summed_axis=0)):
            result = op("MatMul", node.inputs[0], matrix)  # the runtime's kernel for packed weights takes this
        else:
            return
        replace(node.outputs[0], result if bias is None else op("Add", result, bias))

    def _integer_product(self, given: Quantized, weight: Weight, scales: np.ndarray) -> ir.Value:
        op, (codes, zero) = self.op, self._factor(weight)
        if given.span is None:
            sums = op("Cast", op("MatMulInteger", given.codes, codes, given.zero, zero), to=ir.DataType.FLOAT)
            return op("Mul", sums, op("Mul", given.scale, scales))
        # With constant scales, only this spelling becomes one kernel. A bias straight after it would prevent that.
        left = op("DequantizeLinear", given.codes, given.scale, given.zero)
        result = op("MatMul", left, op("DequantizeLinear", codes, scales, np.full(len(scales), zero), axis=1))
        if given.shift is not None:
            result = op(
                "Sub", result, op("MatMul", given.shift, (weight.codes.sum(0, dtype=np.float32) * scales)[None])
            )
        return op("Mul", result, given.span)

    def _dequantized_matrix(self, weight: Weight, summed_axis: int) -> ir.Value | None:
        if (blocks := weight.blocks_along(summed_axis)) is None:
            return None
        size, scales, zeros = blocks
        settings = {"axis": summed_axis, "block_size": size} if scales.ndim > 1 else {"axis": 1 - summed_axis}
        return self.op("DequantizeLinear", self.codes(weight), *self._grid(weight, scales, zeros), **settings)

    def _grid(self, weight: Weight, scales: np.ndarray, zeros: np.ndarray | None) -> list[ir.Value]:
        """The scales and any zero points, stored as narrow as the plan counts them."""
        spec, layer = weight.tensor.spec, weight.layer
        grid = [self.op.floats(scales, spec.scale_type, f"{layer}.scales")]
        return grid if zeros is None else [*grid, self.op.codes(zeros, spec.bits, f"{layer}.zeros")]

    def _convolution(self, node: ir.Node, weight: Weight) -> None:
        op, given = self.op, self.input_of(node)
        kernel = Kernel.of(weight, 0, bias_of(node), node.outputs[0])
        if not (kernel and given and given[1].quantizer.spec.mode == "static"):
            return
        input_scale = self.grids.of(given[1].quantizer).scale
        kernel = kernel.with_room_for_bias(input_scale, MAX_BIAS_CODE)
        codes, zero = self._factor(kernel.weight)
        filters = op("DequantizeLinear", codes, kernel.scales, np.full(len(kernel.scales), zero), axis=0)
        bias = self.integer_bias(kernel, input_scale)
        replace(kernel.result, op("Conv", node.inputs[0], filters, bias, **node.attributes))

    def _look_up(self, node: ir.Node, weight: Weight) -> None:
        op, indices = self.op, node.inputs[1]
        is_plain = weight.codes.ndim == 2 and weight.tensor.balance is None and not node.attributes.get_int("axis", 0)
        if not (is_plain and (blocks := weight.blocks_along(1))):
            return
        size, *arrays = blocks
        scales, *zeros = self._grid(weight, *arrays)  # type: ignore[arg-type]
        tables = [self.codes(weight, as_bytes=True), scales, *(op("Cast", each, to=ir.DataType.INT8) for each in zeros)]
        rows, *grid = (op("Gather", table, indices) for table in tables)
        if size == weight.codes.shape[1]:
            grid = [op("Unsqueeze", each, [-1]) for each in grid]
        if size == weight.codes.shape[1] and not zeros:
            replace(node.outputs[0], op("Mul", op("Cast", rows, to=ir.DataType.FLOAT), *grid))
        else:
            replace(node.outputs[0], op("DequantizeLinear", rows, *grid, axis=-1, block_size=size))
