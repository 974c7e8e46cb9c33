"""A prepared model becomes an ONNX file with integer weights."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from analyzer import QuantplanError
from analyzer.passes.blind_spots import listed

from ..extras import require
from ..files import PathLike, check_writable, replacing
from ..planning.plan import Plan
from ..targets.onnxruntime import missing_form

if TYPE_CHECKING:
    import onnx_ir as ir
    from torch import nn

_MAX_BYTES_IN_ONE_FILE = 2 * 10**9  # protobuf's limit, with room for the graph


def export_onnx(
    prepared: "nn.Module", example: Any, path: PathLike, *, to_inputs: Callable[[Any], Any] | None = None
) -> None:
    """The file's inputs are the example's tensors, in order, with any sizes that the model's code leaves free."""
    from analyzer.capture.inputs import read_example

    from ..runtime.quantization import quantization_of

    quantization = quantization_of(prepared)
    check_exportable(quantization.plan)
    check_writable(path)
    quantization.check_calibrated()

    from .axes import LIMITS_KEY
    from .lowering import lower
    from .tracing import trace

    model, marks = trace(quantization.model, read_example(example, to_inputs))
    lower(model, marks)
    write(model, path)
    if all(isinstance(value.shape[0], int) for value in model.graph.inputs if value.shape):
        warnings.warn(f"The model's code fixes its batch size, so {path} takes only the example's.", stacklevel=2)
    if limits := model.metadata_props.get(LIMITS_KEY):
        warnings.warn(
            f"The model's code takes the example's path only for {limits}, so {path} is right only there. "
            "If you need other sizes, export with an example that has them.",
            stacklevel=2,
        )


def check_exportable(plan: Plan) -> None:
    """Refuses, by layer, what ONNX cannot express."""
    for module in ("onnx", "onnx_ir", "onnxscript", "onnxruntime"):
        require(module, "onnx")
    refused: dict[str | None, list[str]] = defaultdict(list)
    for record in plan.transforms:
        if record.name == "to_nhwc":
            refused["the ops of to_nhwc"] += [name for edit in record.edits or () for name in edit]
    for name, layer in plan.layers.items():
        if layer.quantized:
            refused["fused experts" if layer.kind == "experts" else missing_form(layer.weight, layer.input)].append(
                name
            )
    for name, product in plan.matmuls.items():
        if product.quantized:
            refused[missing_form(None, product.left.input, product.right.input)].append(name)
    if faults := [f"{reason} ({listed(names)})" for reason, names in refused.items() if reason and names]:
        raise QuantplanError(
            f"ONNX Runtime has no form for {'; '.join(faults)}. It takes int8 or int4 weights and int8 inputs: "
            "change or skip these layers, or save a folder instead."
        )


def write(model: "ir.Model", path: PathLike) -> None:
    import onnx_ir as ir

    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    with replacing(path) as scratch:
        beside = f"{scratch.name}.data" if size > _MAX_BYTES_IN_ONE_FILE else None
        ir.save(model, scratch, format="protobuf", external_data=beside)
        if beside:
            os.replace(scratch.with_name(beside), scratch.parents[1] / beside)
