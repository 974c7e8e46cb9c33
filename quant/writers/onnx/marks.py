"""Marks that stand in for a prepared model's quantizers while it is traced."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from onnxscript import opset18
from torch import Tensor, nn

from ...execution.interceptor import Call
from ...runtime.quantization import PreparedLayer, Quantization, Tap, find_quantization
from ...runtime.quantizers import ActivationQuantizer
from ...runtime.runners import Runner, running


class WeightMark(NamedTuple):
    layer: str
    name: str  # of its rounded weight


class ActivationMark(NamedTuple):
    quantizer: ActivationQuantizer
    channel_axis: int


Mark = WeightMark | ActivationMark

_LIBRARY = torch.library.Library("quantplan", "FRAGMENT")
_LIBRARY.define("mark(Tensor self, int index) -> Tensor")
_LIBRARY.impl("mark", lambda tensor, index: tensor.clone(), "CompositeExplicitAutograd")


def mark_in_onnx(self: Any, index: int) -> Any:
    """An op that keeps its operand's shape, and that no optimizer may fold, move or merge."""
    return opset18.RandomNormalLike(self, seed=float(index), scale=0.0)


def mark_index(node: ir.Node) -> int | None:
    is_mark = node.op_type == "RandomNormalLike" and node.attributes.get_float("scale") == 0
    return int(node.attributes.get_float("seed", 0)) if is_mark else None


class Marking(Runner):
    def __init__(self, quantization: Quantization) -> None:
        super().__init__(quantization)
        self.sees_outputs = True
        self.marks: list[Mark] = []
        self._ready = {each for each in quantization.quantizers if getattr(each, "is_ready", False)}

    def weight(self, layer: PreparedLayer, name: str, weight: Tensor) -> Tensor:
        if name not in layer.weights:
            return weight
        return self._marked(weight, WeightMark(layer.name, self.quantization.stored_names[layer.weights[name]]))

    def activation(self, tap: Tap, tensor: Tensor, channel_axis: int) -> Tensor:
        if tap.quantizer is None or tap.quantizer not in self._ready:
            return tensor
        return self._marked(tensor, ActivationMark(tap.quantizer, channel_axis))

    def output(self, tap: Tap, tensor: Tensor) -> Tensor:
        return self.activation(tap, tensor, 1)

    def call(self, layer: PreparedLayer, data: Tensor, channel_axis: int, call: Call) -> Any:
        return call()

    def _marked(self, tensor: Tensor, mark: Mark) -> Tensor:
        self.marks.append(mark)
        return torch.ops.quantplan.mark(tensor, len(self.marks) - 1)  # type: ignore[no-any-return]


@contextmanager
def marking(model: nn.Module) -> Iterator[list[Mark]]:
    """The model computes in float, and leaves marks, which fill the list. One that is not prepared leaves none."""
    quantization = find_quantization(model)
    if quantization is None:
        yield []
        return
    with running(runner := Marking(quantization)):
        yield runner.marks
