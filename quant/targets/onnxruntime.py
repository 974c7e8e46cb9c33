"""ONNX Runtime's CPU provider: what an ONNX file can hold, and what runs on integer kernels."""

from collections.abc import Collection, Iterator
from typing import get_args

from analyzer import Facts

from ..plans.plan import LayerPlan, Plan
from ..plans.specs import InputSpec, IntegerOp, WeightSpec
from .integer_runs import integer_convolutions
from .onnx_costs import faster_in_float
from .onnx_target import OnnxTarget


class OnnxRuntime(OnnxTarget):
    name = "onnxruntime"
    title = "ONNX Runtime"
    takes = "int8 or int4 weights and int8 inputs"

    def missing_form(self, kind: str, weight: WeightSpec | None, given: InputSpec | None) -> str | None:
        if kind == "experts":
            return "fused experts"
        if weight and weight.number_type not in ("int4", "int8"):
            return f"{weight.number_type} weights"
        if given and given.format == "int" and given.group_size:
            return "inputs in groups"
        return f"{given.number_type} inputs" if given and given.number_type != "int8" else None

    def refusal(self, layer: LayerPlan) -> str | None:
        is_slow = layer.input and not _has_integer_kernel(layer.kind, layer.weight, layer.input)
        return super().refusal(layer) or ("ONNX Runtime has no integer kernel for it" if is_slow else None)

    def weight_choices(self, layer: LayerPlan) -> Iterator[WeightSpec]:
        return (weight for weight in super().weight_choices(layer) if weight.bits in (4, 8))

    def input_block(self, layer: LayerPlan) -> int | None:
        is_packed = layer.quantized and layer.kind == "linear" and layer.weight and not layer.input
        return layer.weight.group_size if is_packed and layer.weight else None

    def settle_plan(self, plan: Plan) -> None:
        if integer_convolutions(plan):
            plan.integer_ops = [op for op in get_args(IntegerOp) if op != "reshape"]

    def faster_in_float(self, plan: Plan, facts: Facts, pinned: Collection[str]) -> list[str]:
        layers = integer_convolutions(plan)
        return faster_in_float(facts, self.runs(facts, plan), layers, pinned) if layers else []


def _has_integer_kernel(kind: str, weight: WeightSpec | None, given: InputSpec) -> bool:
    if weight is None or kind == "embedding":
        return weight is not None
    if weight.group_size or weight.asymmetric:
        return False
    return kind == "linear" or (kind == "conv" and given.mode == "static")
