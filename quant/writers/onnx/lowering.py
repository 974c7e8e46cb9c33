"""Turns the marks in an exported graph into integer arithmetic.

A product, convolution or look-up whose operands are marked is rewritten into the form that ONNX Runtime has an
integer kernel for. Any other reader gets the dequantized tensor, so the file is right even where it is not fast.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from onnx_ir.passes.common import RemoveUnusedNodesPass

from analyzer import QuantplanError

from ...formats.tensor import QuantizedTensor
from ...rounding.spool import Weights
from . import editor
from .activations import Quantized, balance_of, dequantize, quantize, static_grid
from .editor import GraphEditor, constant_of
from .grids import Grids
from .marks import ActivationMark, Mark, WeightMark, mark_index
from .names import WEIGHTS_KEY
from .respelling import sum_before_norms
from .tracing import OPSET

_MOVES = {"Transpose", "Slice", "Split", "Reshape", "Squeeze", "Unsqueeze", "Identity"}
_MAX_BIAS_CODE = 2**30


@dataclass(frozen=True)
class _Weight:
    """Each element is `codes * scales`, divided by the balance if there is one."""

    layer: str
    tensor: QuantizedTensor
    codes: np.ndarray
    scales: np.ndarray  # of the same shape

    @property
    def bits(self) -> int:
        return self.tensor.spec.bits

    def scales_along(self, axis: int) -> np.ndarray | None:
        """One for each index of this axis, if there are no more than that."""
        rows = np.moveaxis(self.scales, axis, 0)
        corner = (slice(None), *[slice(1)] * (rows.ndim - 1))
        first = rows[corner]
        return first.flatten() if (rows == first).all() else None


def lower(model: ir.Model, marks: list[Mark], rounded: Weights) -> None:
    lowering = _Lowering(model.graph, marks, rounded)
    lowering.rewrite_kernels()
    RemoveUnusedNodesPass()(model)
    lowering.rewrite_other_marks()
    sum_before_norms(model.graph)
    RemoveUnusedNodesPass()(model)
    if any(mark_index(node) is not None for node in model.graph.all_nodes()):
        raise QuantplanError("A quantized layer lies inside a branch or loop of the ONNX graph. Skip it in the plan.")
    model.graph.sort()
    model.metadata_props[WEIGHTS_KEY] = json.dumps(lowering.names)


class _Lowering:
    def __init__(self, graph: ir.Graph, marks: list[Mark], rounded: Weights) -> None:
        self.graph, self.marks, self.op = graph, marks, GraphEditor(graph)
        self._rounded = cache(lambda name: rounded[name].to("cpu"))
        self.names: dict[str, list[str]] = defaultdict(list)
        self._weights: dict[ir.Value | None, _Weight] = {}
        self._quantized: dict[Any, Quantized] = {}

    def rewrite_kernels(self) -> None:
        rewrites = {"MatMul": self._product, "Gemm": self._product, "Conv": self._convolution, "Gather": self._look_up}
        for node in list(self.graph):
            self.op.before = node
            if isinstance(mark := self._mark(node.outputs[0]), WeightMark):
                self._weights[node.outputs[0]] = _as_stored(mark.layer, self._rounded(mark.name))
            elif node.op_type in _MOVES and node.inputs[0] in self._weights:
                self._follow(node)
            elif node.op_type in rewrites:
                rewrites[node.op_type](node)

    def rewrite_other_marks(self) -> None:
        grids = Grids(self.op)
        for node in list(self.graph):
            self.op.before, source, result = node, node.inputs[0] if node.inputs else None, node.outputs[0]
            mark = self._mark(result)
            if isinstance(mark, WeightMark):
                editor.replace(result, self._dequantized(mark))
            elif mark and source and mark.quantizer.spec.mode == "static":
                editor.replace(result, grids.rounded(source, static_grid(mark.quantizer)))
            elif mark and source:
                balance = balance_of(mark.quantizer, mark.channel_axis)
                editor.replace(result, dequantize(self.op, self._quantize(source, mark), balance))
            else:
                grids.follow(node)

    def _mark(self, value: ir.Value | None) -> Mark | None:
        index = mark_index(node) if value is not None and (node := value.producer()) else None
        return None if index is None else self.marks[index]

    def _input(self, value: ir.Value | None) -> tuple[ir.Value, ActivationMark] | None:
        mark = self._mark(value)
        return (value.producer().inputs[0], mark) if isinstance(mark, ActivationMark) else None  # type: ignore

    def _quantize(self, source: ir.Value, mark: ActivationMark) -> Quantized:
        if (source, mark) not in self._quantized:
            self._quantized[source, mark] = quantize(self.op, source, *mark)
        return self._quantized[source, mark]

    def _codes(self, weight: _Weight, as_bytes: bool = True) -> ir.Value:
        layer = weight.layer
        value = self.op.codes(weight.codes, weight.bits, f"{layer}.codes")
        if as_bytes and weight.bits != 8:
            value = self.op("Cast", value, to=ir.DataType.INT8)  # done once, when the file is loaded
        self.names[layer].append(str(value.name))
        return value

    def _factor(self, weight: _Weight) -> tuple[ir.Value, np.integer]:
        """Codes and zero point for an integer product that no processor gets wrong.

        Without VNNI, x86 multiplies uint8 by int8 in pairs whose sum saturates at 16 bits. uint8 by uint8 is exact,
        and slower there, so wide codes are shifted to uint8 when the file is loaded.
        """
        if weight.bits < 8 or weight.tensor.spec.is_reduced:
            return self._codes(weight), np.int8(0)
        octets = self.op("Cast", self._codes(weight), to=ir.DataType.UINT8)
        shifted = self.op("BitwiseXor", octets, zero := np.uint8(128))
        self.names[weight.layer][-1] = str(shifted.name)
        return shifted, zero

    def _follow(self, node: ir.Node) -> None:
        """Codes and scales go through a transpose or a slice as the weight would."""
        weight = self._weights[node.inputs[0]]
        others = {value.name: constant_of(value) for value in node.inputs[1:] if value is not None}
        if all(each is not None for each in others.values()):
            run = ReferenceEvaluator(ir.to_proto(node), opsets={"": OPSET}).run
            moved = (run(None, {node.inputs[0].name: each, **others}) for each in (weight.codes, weight.scales))  # type: ignore
            for value, codes, scales in zip(node.outputs, *moved, strict=True):
                self._weights[value] = replace(weight, codes=codes, scales=scales)

    def _product(self, node: ir.Node) -> None:
        op, weight, given = self.op, self._weights.get(node.inputs[1]), self._input(node.inputs[0])
        settings = {name: attribute.value for name, attribute in node.attributes.items()}
        is_plain = not settings.get("transA") and settings.get("alpha", 1) == settings.get("beta", 1) == 1
        if weight is None or weight.codes.ndim != 2 or not is_plain:
            return
        if settings.get("transB"):
            weight = replace(weight, codes=weight.codes.T, scales=weight.scales.T)
        scales, balance = weight.scales_along(1), weight.tensor.balance
        if given and scales is not None and (balance is None) == (given[1].quantizer.balance is None):
            result = self._integer_product(self._quantize(*given), weight, scales)
        elif balance is None and (matrix := self._dequantized_matrix(weight, scales)):
            result = op("MatMul", node.inputs[0], matrix)
        else:
            return
        bias = node.inputs[2] if len(node.inputs) > 2 else None
        editor.replace(node.outputs[0], result if bias is None else op("Add", result, bias))

    def _integer_product(self, given: Quantized, weight: _Weight, scales: np.ndarray) -> ir.Value:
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

    def _dequantized_matrix(self, weight: _Weight, scales: np.ndarray | None) -> ir.Value | None:
        """In the layout for which ONNX Runtime has a kernel that reads packed weights."""
        if scales is not None:
            return self.op("DequantizeLinear", self._codes(weight, as_bytes=False), scales, axis=1)
        size = weight.tensor.spec.group_size or 1
        blocks = weight.scales[::size]
        if size == 1 or not np.array_equal(blocks.repeat(size, 0)[: len(weight.scales)], weight.scales):
            return None
        return self.op("DequantizeLinear", self._codes(weight, as_bytes=False), blocks, axis=0, block_size=size)

    def _convolution(self, node: ir.Node) -> None:
        op, weight, given = self.op, self._weights.get(node.inputs[1]), self._input(node.inputs[0])
        if weight is None or not given or given[1].quantizer.spec.mode != "static":
            return
        scales, has_bias = weight.scales_along(0), len(node.inputs) > 2 and node.inputs[2] is not None
        bias = constant_of(node.inputs[2]) if has_bias else np.zeros(len(weight.codes), np.float32)
        if scales is None or bias is None:
            return
        result = node.outputs[0]
        if norm := _norm_after(result):
            result, gain, shift = norm
            scales, bias = scales * gain, bias * gain + shift
        # A channel that is nearly all bias needs coarser weights, or the bias would overflow its 32 bits.
        input_scale = static_grid(given[1].quantizer)[0]
        least = np.maximum(np.abs(bias) / input_scale / _MAX_BIAS_CODE, 1e-20).astype(np.float32)
        coarser = np.where(np.abs(scales) < least, least, scales)
        shrunk = (weight.codes.T * (scales / coarser)).T.round().astype(np.int8)
        codes, zero = self._factor(replace(weight, codes=shrunk))
        kernel = op("DequantizeLinear", codes, coarser, np.full(len(scales), zero), axis=0)
        unit = coarser * input_scale
        offset = op("DequantizeLinear", (bias / unit).round().astype(np.int32), unit, axis=0)
        editor.replace(result, op("Conv", node.inputs[0], kernel, offset, **node.attributes))

    def _look_up(self, node: ir.Node) -> None:
        op, weight, indices = self.op, self._weights.get(node.inputs[0]), node.inputs[1]
        if weight is None or weight.codes.ndim != 2 or node.attributes.get_int("axis", 0) != 0:
            return
        scales, tensor = weight.scales_along(0), weight.tensor
        is_table = tensor.layout.summed_axes == (1,) and weight.codes.shape == tensor.layout.shape
        if tensor.balance is not None or (scales is None and not is_table):
            return
        rows = op("Gather", self._codes(weight), indices)
        if scales is not None:
            result = op("Mul", op("Cast", rows, to=ir.DataType.FLOAT), op("Gather", scales[:, None], indices))
        else:
            blocks = op("Gather", tensor.scales["scale"].float().numpy(), indices)
            result = op("DequantizeLinear", rows, blocks, axis=-1, block_size=tensor.spec.group_size)
        editor.replace(node.outputs[0], result)

    def _dequantized(self, mark: WeightMark) -> ir.Value:
        op, tensor = self.op, self._rounded(mark.name)
        layout = tensor.layout
        codes, scale = tensor.codes.numpy(), tensor.grid.scale.numpy()
        stored = self._codes(_Weight(mark.layer, tensor, codes, scale), as_bytes=False)
        if scale.shape[1] > 1:
            rows = op("DequantizeLinear", stored, scale, axis=1, block_size=tensor.spec.group_size)
        else:
            rows = op("DequantizeLinear", stored, scale.squeeze(), axis=0)
        if tensor.balance is not None:
            rows = op("Div", rows, tensor.balance.numpy())
        moved = op("Reshape", rows, [layout.blocked[axis] for axis in layout.order])
        return op("Reshape", op("Transpose", moved, perm=np.argsort(layout.order).tolist()), list(layout.shape))


def _as_stored(layer: str, tensor: QuantizedTensor) -> _Weight:
    scales = tensor.grid.spread(tensor.spec.group_size, tensor.layout.width).scale.expand(tensor.codes.shape)
    return _Weight(layer, tensor, tensor.layout.stored(tensor.codes).numpy(), tensor.layout.stored(scales).numpy())


def _norm_after(value: ir.Value) -> tuple[ir.Value, np.ndarray, np.ndarray] | None:
    """The result, gain and shift of a BatchNorm that alone reads this. Scales per channel take it in exactly."""
    readers = value.consumers()
    if len(readers) != 1 or readers[0].op_type != "BatchNormalization" or value.is_graph_output():
        return None
    weight, bias, mean, variance = map(constant_of, readers[0].inputs[1:])
    if weight is None or bias is None or mean is None or variance is None:
        return None
    gain = weight / np.sqrt(variance + np.float32(readers[0].attributes.get_float("epsilon", 1e-5)))
    return readers[0].outputs[0], gain, bias - mean * gain
