"""Runs torch's exporter on the float computation, with a mark wherever a quantizer would act."""

import copy
import inspect
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from io import StringIO
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxscript import opset18
from torch import Tensor, nn

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments
from analyzer.errors import brief

from ..evaluation import outputs_of
from ..execution.running import evaluating
from ..runtime.quantization import PreparedLayer, Quantization, Tap, find_quantization
from ..runtime.quantizers import ActivationQuantizer, WeightQuantizer
from ..runtime.runners import Runner, running
from .axes import describe_axes

OPSET = 21  # the first with 4-bit weights and scales per group


class WeightMark(NamedTuple):
    layer: str
    quantizer: WeightQuantizer
    weight: Tensor


class ActivationMark(NamedTuple):
    quantizer: ActivationQuantizer
    channel_axis: int


Mark = WeightMark | ActivationMark

_LIBRARY = torch.library.Library("quantplan", "FRAGMENT")
_LIBRARY.define("mark(Tensor self, int index) -> Tensor")
_LIBRARY.impl("mark", lambda tensor, index: tensor.clone(), "CompositeExplicitAutograd")


def _mark_in_onnx(self: Any, index: int) -> Any:
    """An op that keeps its operand's shape, and that no optimizer may fold, move or merge."""
    return opset18.RandomNormalLike(self, seed=float(index), scale=0.0)


def mark_index(node: ir.Node) -> int | None:
    is_mark = node.op_type == "RandomNormalLike" and node.attributes.get_float("scale") == 0
    return int(node.attributes.get_float("seed", 0)) if is_mark else None


class _Marking(Runner):
    def __init__(self, quantization: Quantization) -> None:
        super().__init__(quantization)
        self.sees_outputs = True
        self.marks: list[Mark] = []
        # While it is traced, the model holds stand-ins for its tensors.
        self._weights = {
            n: quantization.parameter_of(n) for layer in quantization.layers.values() for n in layer.weights
        }
        self._ready = {each for each in quantization.quantizers if getattr(each, "is_ready", False)}

    def weight(self, layer: PreparedLayer, name: str, weight: Tensor) -> Tensor:
        if name not in layer.weights:
            return weight
        return self._marked(weight, WeightMark(layer.name, layer.weights[name], self._weights[name]))

    def activation(self, tap: Tap, tensor: Tensor, channel_axis: int) -> Tensor:
        if tap.quantizer is None or tap.quantizer not in self._ready:
            return tensor
        return self._marked(tensor, ActivationMark(tap.quantizer, channel_axis))

    def output(self, tap: Tap, tensor: Tensor) -> Tensor:
        return self.activation(tap, tensor, 1)

    def call(self, layer: PreparedLayer, data: Tensor, channel_axis: int, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def _marked(self, tensor: Tensor, mark: Mark) -> Tensor:
        self.marks.append(mark)
        return torch.ops.quantplan.mark(tensor, len(self.marks) - 1)  # type: ignore[no-any-return]


class _Flat(nn.Module):
    """Tensors in, tensors out."""

    def __init__(self, model: nn.Module, call: Arguments) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.named(tensors).values())

    def named(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        given = iter(tensors)
        return outputs_of(self.call.map(lambda _: next(given))(self.model))


def trace(model: nn.Module, call: Arguments) -> tuple[ir.Model, list[Mark]]:
    """The model in float32 and eval mode. One that is not prepared has no marks."""
    if any(p.device.type != "cpu" or (p.is_floating_point() and p.dtype != torch.float32) for p in model.parameters()):
        model = copy.deepcopy(model).to("cpu", torch.float32)
    call = call.for_model(model)
    if "use_cache" in inspect.signature(model.forward).parameters and hasattr(model, "config"):
        call = Arguments(call.args, {"use_cache": False, **call.kwargs})
    names, tensors = map(list, zip(*call.named_tensors(model), strict=True))
    flat, quantization = _Flat(model, call), find_quantization(model)
    runner = quantization and _Marking(quantization)
    with ExitStack() as stack:
        stack.enter_context(evaluating(flat))
        stack.enter_context(_quiet())
        if runner:
            stack.enter_context(running(runner))
        try:
            outputs = list(flat.named(tensors))
            tensors = _widened(flat, _widened(flat, tensors, 0), 1)
            program = torch.onnx.export(
                flat,
                (tensors,),
                dynamo=True,
                opset_version=OPSET,
                input_names=names,
                output_names=[f"output.{name}" if name in names else name for name in outputs],
                dynamic_shapes=([_free_axes(tensor) for tensor in tensors],),
                custom_translation_table={torch.ops.quantplan.mark.default: _mark_in_onnx},
                optimize=True,
                verbose=False,
            )
        except Exception as error:
            raise QuantplanError(
                f"torch cannot export this model to ONNX on the example ({call.describe()}): {brief(_root(error))}. "
                "Try a newer torch, or save a folder instead."
            ) from error
    assert program is not None and program.exported_program is not None
    ClearMetadataAndDocStringPass()(program.model)  # stack traces would carry this machine's paths
    describe_axes(program.model, program.exported_program.range_constraints)
    return program.model, runner.marks if runner else []


def _widened(flat: _Flat, tensors: list[Tensor], axis: int) -> list[Tensor]:
    """The exporter takes an axis of size one for a constant."""
    wider = [torch.cat([t, t], axis) if axis in _free_axes(t) and t.shape[axis] == 1 else t for t in tensors]
    if all(new is old for new, old in zip(wider, tensors, strict=True)):
        return tensors
    try:
        flat(wider)
    except (RuntimeError, ValueError, AssertionError, IndexError):
        return tensors  # the model needs it to be one
    return wider


def _free_axes(tensor: Tensor) -> dict[int, Any]:
    """Images keep their size. The exporter works out which other axes the model needs fixed."""
    return dict.fromkeys(range(tensor.dim() if tensor.dim() <= 3 else 1), torch.export.Dim.AUTO)


def _root(error: BaseException) -> BaseException:
    return _root(error.__cause__) if error.__cause__ else error


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter talks of its own internals, and prints whole graphs when it fails."""
    loggers = [
        logging.getLogger(name) for name in ("torch.onnx", "torch.export", "torch.utils", "onnxscript", "onnx_ir")
    ]
    with ExitStack() as stack, warnings.catch_warnings(), redirect_stderr(StringIO()):
        warnings.simplefilter("ignore")
        for logger in loggers:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
