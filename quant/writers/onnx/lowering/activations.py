"""Input quantizers for the CPU provider. Codes are always uint8, since its fast kernels want that."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ....formats.grid import TINY
from ....runtime.quantizers import ActivationQuantizer
from ..editor import GraphEditor
from .grids import unsigned_grid


class Quantized(NamedTuple):
    """The tensor is `((codes - zero) * scale - shift) * span`, times the balance if there is one.

    ONNX's integer ops take one scale and one zero point, so what varies by token is applied around them.
    """

    codes: ir.Value
    scale: Any  # a constant, or a value of the graph
    zero: Any
    span: ir.Value | None = None
    shift: ir.Value | None = None


def balance_of(quantizer: ActivationQuantizer, axis: int) -> np.ndarray | None:
    return None if quantizer.balance is None else quantizer.balance.numpy().reshape(-1, *[1] * (-1 - axis))


def quantize(op: GraphEditor, tensor: ir.Value, quantizer: ActivationQuantizer, axis: int) -> Quantized:
    spec = quantizer.spec
    if spec.mode == "static":
        scale, zero = unsigned_grid(quantizer).operands
        return Quantized(op("QuantizeLinear", tensor, scale, zero), scale, zero)
    if (balance := balance_of(quantizer, axis)) is not None:
        tensor = op("Mul", tensor, 1 / balance)
    per_token = spec.granularity == "token"

    def extreme(name: str, operand: ir.Value) -> ir.Value:
        return op(name, operand, [axis]) if per_token else op(name, operand, keepdims=0)

    if spec.asymmetric and not per_token:
        return Quantized(*op.several("DynamicQuantizeLinear", 3, tensor))
    if spec.asymmetric:
        low = op("Min", extreme("ReduceMin", tensor), 0.0)
        step = op("Max", op("Div", op("Sub", op("Max", extreme("ReduceMax", tensor), 0.0), low), 255.0), TINY)
        shift = op("Round", op("Div", op("Neg", low), step))
        codes = op("QuantizeLinear", op("Add", op("Div", tensor, step), shift), 1.0, np.uint8(0))
        return Quantized(codes, 1.0, np.uint8(0), step, shift)
    unit, middle = (1 / 127, np.uint8(128)) if spec.signed else (1 / 255, np.uint8(0))
    peak = op("Max", extreme("ReduceMax", op("Abs", tensor) if spec.signed else tensor), TINY)
    if per_token:
        return Quantized(op("QuantizeLinear", op("Div", tensor, peak), unit, middle), unit, middle, peak)
    step = op("Mul", peak, unit)
    return Quantized(op("QuantizeLinear", tensor, step, middle), step, middle)


def dequantize(op: GraphEditor, given: Quantized, balance: np.ndarray | None) -> ir.Value:
    tensor = op("DequantizeLinear", given.codes, given.scale, given.zero)
    for name, operand in (("Sub", given.shift), ("Mul", given.span), ("Mul", balance)):
        tensor = tensor if operand is None else op(name, tensor, operand)
    return tensor
