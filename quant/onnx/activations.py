"""Activation quantizers in ONNX. Codes are always uint8, since ONNX Runtime's fast kernels want that."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ..runtime.quantizers import TINY, ActivationQuantizer
from .building import Builder


class Quantized(NamedTuple):
    """The tensor is `(codes - zero) * scale`, times the balance if there is one."""

    codes: ir.Value
    scale: Any  # a constant, or a value of the graph
    zero: Any
    per_token: bool = False


def static_grid(quantizer: ActivationQuantizer) -> tuple[np.float32, np.uint8]:
    spec = quantizer.spec
    return np.float32(quantizer.scale.item()), np.uint8(128 if spec.signed and not spec.asymmetric else quantizer.zero)


def balance_of(quantizer: ActivationQuantizer, axis: int) -> np.ndarray | None:
    return None if quantizer.balance is None else quantizer.balance.numpy().reshape(-1, *[1] * (-1 - axis))


def quantize(op: Builder, tensor: ir.Value, quantizer: ActivationQuantizer, axis: int) -> Quantized:
    spec = quantizer.spec
    if spec.mode == "static":
        scale, zero = static_grid(quantizer)
        return Quantized(op("QuantizeLinear", tensor, scale, zero), scale, zero)
    if (balance := balance_of(quantizer, axis)) is not None:
        tensor = op("Mul", tensor, 1 / balance)
    per_token = spec.granularity == "token"
    if spec.asymmetric and not per_token:
        return Quantized(*op.several("DynamicQuantizeLinear", 3, tensor))  # type: ignore[arg-type]

    def extreme(name: str) -> ir.Value:
        return op(name, tensor, [axis]) if per_token else op(name, tensor, keepdims=0)

    high, middle = extreme("ReduceMax"), np.uint8(128 * spec.signed)
    if spec.asymmetric:
        low = op("Min", extreme("ReduceMin"), 0.0)
        scale = op("Max", op("Div", op("Sub", op("Max", high, 0.0), low), 255.0), TINY)
        shift = op("Round", op("Div", op("Neg", low), scale))
        steps = op("Add", op("Div", tensor, scale), shift)
        return Quantized(op("QuantizeLinear", steps, 1.0, np.uint8(0)), scale, shift, per_token)
    peak = op("Max", high, op("Neg", extreme("ReduceMin"))) if spec.signed else high
    scale = op("Max", op("Div", peak, 127.0 if spec.signed else 255.0), TINY)
    if per_token:
        return Quantized(op("QuantizeLinear", op("Div", tensor, scale), 1.0, middle), scale, middle, per_token)
    return Quantized(op("QuantizeLinear", tensor, scale, middle), scale, middle)


def dequantize(op: Builder, given: Quantized, balance: np.ndarray | None) -> ir.Value:
    if given.per_token:
        zero = given.zero if isinstance(given.zero, ir.Value) else float(given.zero)
        tensor = op("Mul", op("Sub", op("Cast", given.codes, to=ir.DataType.FLOAT), zero), given.scale)
    else:
        tensor = op("DequantizeLinear", given.codes, given.scale, given.zero)
    return tensor if balance is None else op("Mul", tensor, balance)
