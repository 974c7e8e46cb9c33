"""A quantized weight as an operator of the graph reads it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
import torch

from ....formats.tensor import QuantizedTensor
from ..editor import constant_of

MAX_BIAS_CODE = 2**30


@dataclass(frozen=True)
class Weight:
    """Each element is `(codes - zeros) * scales`, divided by the balance if there is one."""

    layer: str
    tensor: QuantizedTensor
    codes: np.ndarray
    scales: np.ndarray  # of the same shape
    zeros: np.ndarray | None  # likewise

    @classmethod
    def as_rows(cls, layer: str, tensor: QuantizedTensor) -> "Weight":
        grid = tensor.grid.spread(tensor.spec.group_size, tensor.layout.width)
        grid = grid.map(lambda each: each.expand(tensor.codes.shape))
        zeros = None if grid.zero is None else grid.zero.char().numpy()
        return cls(layer, tensor, tensor.codes.numpy(), grid.scale.numpy(), zeros)

    @classmethod
    def as_stored(cls, layer: str, tensor: QuantizedTensor) -> "Weight":
        return cls.as_rows(layer, tensor).map(lambda rows: tensor.layout.stored(torch.from_numpy(rows)).numpy())

    @property
    def arrays(self) -> list[np.ndarray]:
        return [each for each in (self.codes, self.scales, self.zeros) if each is not None]

    def with_arrays(self, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None = None) -> "Weight":
        return replace(self, codes=codes, scales=scales, zeros=zeros)

    def map(self, move: Callable[[np.ndarray], np.ndarray]) -> "Weight":
        return self.with_arrays(*map(move, self.arrays))

    def scales_along(self, axis: int) -> np.ndarray | None:
        """One for each index of this axis, if there are no more than that, and no zero points."""
        rows = np.moveaxis(self.scales, axis, 0)
        first = rows[(slice(None), *[slice(1)] * (rows.ndim - 1))]
        return first.flatten() if self.zeros is None and (rows == first).all() else None

    def blocks_along(self, axis: int) -> tuple[int, np.ndarray, np.ndarray | None] | None:
        """Of a matrix: how many neighbours along this axis share a scale, with those scales and their zero points.

        If all of them do, the scales lose that axis.
        """
        length = self.codes.shape[axis]
        size = min(self.tensor.spec.group_size or length, length)
        whole = self.arrays[1:]
        firsts = [each.take(range(0, length, size), axis) for each in whole]
        places = np.arange(length) // size
        is_exact = all(np.array_equal(few.take(places, axis), each) for few, each in zip(firsts, whole, strict=True))
        scales, *zeros = (each.squeeze(axis) if size == length else each for each in firsts)
        return (size, scales, next(iter(zeros), None)) if is_exact else None


@dataclass(frozen=True)
class Kernel:
    """A layer whose sums and bias are whole numbers, with a scale for each output channel."""

    weight: Weight
    axis: int  # of the channels in the weight
    scales: np.ndarray
    bias: np.ndarray
    result: ir.Value  # what it takes the place of

    @classmethod
    def of(cls, weight: Weight, axis: int, bias: ir.Value | None, result: ir.Value) -> "Kernel | None":
        """It takes in a BatchNorm that alone reads the result. None if the scales or the bias do not fit."""
        scales = weight.scales_along(axis)
        offsets = np.zeros(weight.codes.shape[axis], np.float32) if bias is None else constant_of(bias)
        if scales is None or offsets is None or offsets.shape != scales.shape:
            return None
        has_channels_second = weight.codes.ndim > 2 or (result.shape is not None and len(result.shape) == 2)
        if has_channels_second and (norm := _norm_after(result)):
            result, gain, shift = norm
            scales, offsets = scales * gain, offsets * gain + shift
        return cls(weight, axis, scales, offsets, result)

    def rescaled(self, scales: np.ndarray) -> "Kernel":
        codes = np.moveaxis(self.weight.codes, self.axis, -1) * (self.scales / scales)
        nearest = np.moveaxis(codes, -1, self.axis).round().clip(max=2 ** (self.weight.tensor.spec.bits - 1) - 1)
        return replace(self, weight=replace(self.weight, codes=nearest.astype(np.int8)), scales=scales)

    def with_room_for_bias(self, input_scale: np.float32, largest_code: int, added: float = 0) -> "Kernel":
        """A channel that is nearly all bias needs coarser weights, or the bias would overflow."""
        least = np.maximum((np.abs(self.bias) + added) / input_scale / largest_code, 1e-20).astype(np.float32)
        return self.rescaled(np.where(np.abs(self.scales) < least, least, self.scales))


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
