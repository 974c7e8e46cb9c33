"""Runs torch's exporter on the float computation, with a mark wherever a quantizer would act."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments
from analyzer.capture.isolation import scratch
from analyzer.errors import brief
from analyzer.ir import ops

from ...evaluation.outputs import Outputs
from ...execution.copies import copy_model
from ...execution.interceptor import Call, Interceptor, Op
from ...runtime.attention import open_attention
from .axes import agree, attempt, fixed_sizes, name_axes, resized
from .conditions import Tests
from .counts import FewAreFound, SymbolicLengths, may_stop_early
from .marks import Mark, marking
from .names import OPSET
from .refusal import Untestable, enforce_limits
from .signature import Signature
from .simplification import simplify
from .translations import TRANSLATIONS


class ExportError(QuantplanError):
    """torch's exporter cannot follow the model's code."""

    def __init__(self, signature: Signature, cause: str) -> None:
        example = Arguments((), signature.inputs).describe()
        super().__init__(
            f"torch cannot export this model to ONNX on the example ({example}): {cause}. "
            "Fix its sizes (--dynamic-axes none), choose outputs that come before that code (--outputs), "
            "or try a newer torch."
        )
        self.cause = cause


@dataclass(frozen=True)
class Traced:
    model: ir.Model
    marks: list[Mark]
    outputs: Outputs  # on the example, in float
    limits: str  # such as "sequence <= 8". The file refuses other inputs.


class _OpenAttention(Interceptor):
    """torch's own ONNX form of attention copies all keys at each call: in Whisper, a third of a token's time."""

    def opens(self, composite: str) -> bool:
        return composite == "multi_head_attention_forward"

    def intercept(self, op: Op, call: Call) -> Any:
        return _float_attention(*call.args, **call.kwargs) if op.name == ops.ATTENTION else call()


def _float_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Without dropout, which some models ask for even in eval mode."""

    def unchanged(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        return left, right

    return open_attention(unchanged, unchanged, query, key, value, attn_mask, 0.0, *args, **kwargs)


class _Flat(nn.Module):
    """Tensors in, tensors out."""

    def __init__(self, model: nn.Module, signature: Signature) -> None:
        super().__init__()
        self.model, self.signature = model, signature
        self.lengths = SymbolicLengths()
        self.tests = Tests()

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        if torch.compiler.is_dynamo_compiling():  # the exporter's second way, which takes long to fail on such code
            raise NotImplementedError
        if not torch.compiler.is_compiling():
            return tuple(self.signature.function(tensors).values())
        try:
            with (
                self.lengths.lent(),
                FewAreFound(self.lengths) as found,
                _OpenAttention(),
                may_stop_early(),
                self.tests.recording(tensors),
            ):
                outputs = self.signature.function(tensors).values()
        except GuardOnDataDependentSymNode as error:  # on meeting this class, torch prints the whole graph so far
            raise ValueError("The code depends on a tensor's values") from error
        return *outputs, *(torch.scalar_tensor(size, dtype=torch.int64) for size in self.tests.among(found.sizes))


def in_float32(model: nn.Module) -> nn.Module:
    """On the CPU. A copy, if it is not so already."""
    parameters = list(model.parameters())
    if all(p.device.type == "cpu" and (p.dtype == torch.float32 or not p.is_floating_point()) for p in parameters):
        return model
    return copy_model(model).to("cpu", torch.float32)


def trace(model: nn.Module, signature: Signature) -> Traced:
    """`model` holds the weights that the signature's function uses."""
    flat, example = _Flat(model, signature).train(model.training), list(signature.inputs.values())
    with scratch(flat), torch.no_grad(), _quiet(), marking(model) as marks:
        outputs = signature.function([tensor.clone() for tensor in example])
        wider = _widened(flat, example, len(outputs))
        exported, program = _export(flat, wider, outputs)
        # Where the code fixed an axis that we widened, the file would refuse its own example.
        if fixed := [
            (at, axis) for (at, axis), size in fixed_sizes(exported).items() if size != example[at].shape[axis]
        ]:
            for at, axis in fixed:
                wider[at] = resized(wider[at], axis, 1)
            exported, program = _export(flat, wider, outputs)
        if any(one.shape != other.shape for one, other in zip(wider, example, strict=True)):
            found = attempt(program.module().forward, example)
            if not agree(found and found[: len(outputs)], tuple(outputs.values())):  # a size of one has its own path
                exported, program = _export(flat, wider := example, outputs)
        try:
            limits = enforce_limits(exported, program, flat, wider, flat.tests, signature.sums)
        except Untestable as error:
            raise ExportError(signature, f"its code tests a size in a way that ONNX cannot ({error})") from error
    ClearMetadataAndDocStringPass()(exported)  # stack traces would carry this machine's paths
    return Traced(exported, marks, outputs, limits)


def _export(flat: _Flat, tensors: list[Tensor], outputs: Outputs) -> tuple[ir.Model, ExportedProgram]:
    """With the program that it was translated from."""
    names = list(flat.signature.inputs)
    # The exporter works out which of these the model needs fixed. An axis that is still of size one is.
    free = [
        {axis: torch.export.Dim.AUTO for axis in flat.signature.free_axes(name) if tensor.shape[axis] > 1}
        for name, tensor in zip(names, tensors, strict=True)
    ]
    if any(0 in axes for axes in free):
        # What the model keeps for its latest shape, such as a grid, must not be kept for the traced one.
        attempt(flat, [resized(t, 0, len(t) + 1) if 0 in axes else t for t, axes in zip(tensors, free, strict=True)])
    askers = len(flat.lengths.askers)
    try:
        program = torch.onnx.export(
            flat,
            (tensors,),
            dynamo=True,
            opset_version=OPSET,
            input_names=names,
            output_names=[f"output.{name}" if name in names else name for name in outputs],
            dynamic_shapes=(free,),
            custom_translation_table=TRANSLATIONS,
            optimize=False,
            verbose=False,
        )
        assert program is not None and program.exported_program is not None
        simplify(program.model)
    except Exception as error:
        if len(flat.lengths.askers) > askers:  # stopped on purpose, to give one more module its `len`
            return _export(flat, tensors, outputs)
        raise ExportError(flat.signature, brief(_root(error))) from error
    name_axes(program.model, flat.signature, program.exported_program.range_constraints)
    return program.model, program.exported_program


def _widened(flat: _Flat, tensors: list[Tensor], output_count: int) -> list[Tensor]:
    """The exporter takes an axis of size one for a constant, so each is doubled if the model allows it."""
    free = [flat.signature.free_axes(name) for name in flat.signature.inputs]
    tensors = list(tensors)
    for axis in sorted({axis for axes in free for axis in axes}):
        narrow = [at for at, tensor in enumerate(tensors) if axis in free[at] and tensor.shape[axis] == 1]
        if not narrow:
            continue
        # All together, as inputs share their batch. Or else one by one, as a prompt's length is its own.
        for group in [narrow, *([at] for at in narrow if axis and len(narrow) > 1)]:
            wider = [resized(tensor, axis, 2) if at in group else tensor for at, tensor in enumerate(tensors)]
            if len(attempt(flat, wider) or ()) == output_count:  # a detector has outputs for each image
                tensors = wider
                if group is narrow:
                    break
    return tensors


def _root(error: BaseException) -> BaseException:
    return _root(error.__cause__) if error.__cause__ else error


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter talks of its own internals."""
    names = (
        "torch.onnx",
        "torch.export",
        "torch.utils",
        "torch.fx.experimental.symbolic_shapes",
        "onnxscript",
        "onnx_ir",
    )
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for logger in map(logging.getLogger, names):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
