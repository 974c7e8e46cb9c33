"""Runs torch's exporter on the float computation, with a mark wherever a quantizer would act."""

import copy
import inspect
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from io import StringIO
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments
from analyzer.errors import brief

from ..evaluation import outputs_of
from ..execution.running import evaluating
from .axes import describe_axes
from .marks import TRANSLATIONS, Mark, marking

OPSET = 21  # the first with 4-bit weights and scales per group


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
    flat = _Flat(model, call)
    with ExitStack() as stack:
        stack.enter_context(evaluating(flat))
        stack.enter_context(_quiet())
        marks = stack.enter_context(marking(model))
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
                custom_translation_table=TRANSLATIONS,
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
    return program.model, marks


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
