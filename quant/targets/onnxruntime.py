"""ONNX Runtime's CPU provider: what an ONNX file can hold, and what runs on integer kernels."""

from collections.abc import Collection, Iterator
from typing import get_args

from analyzer import Facts

from ..plans.plan import LayerPlan, Plan
from ..plans.specs import InputSpec, IntegerOp, WeightSpec
from .integer_runs import find_runs, writes_integers
from .onnx_costs import faster_in_float
from .target import Target, regrouped


class OnnxRuntime(Target):
    name = "onnxruntime"
    file_format = "onnx"
    rounds_outputs = True
    has_fp8_cache = False
    allowed_findings = ("head", "tied", "unserved")  # its plans quantize from end to end, and fall back on float

    def refusal(self, layer: LayerPlan) -> str | None:
        if reason := missing_form(layer.weight, layer.input):
            return f"ONNX Runtime has no form for {reason}"
        if layer.input and not has_integer_kernel(layer.kind, layer.weight, layer.input):
            return "ONNX Runtime has no integer kernel for it"
        return None

    def weight_choices(self, layer: LayerPlan) -> Iterator[WeightSpec]:
        assert layer.weight
        for bits in (4, 8):
            yield (weight := layer.weight.model_copy(update={"bits": bits}))
            yield from regrouped(layer, weight)

    def settle_plan(self, plan: Plan) -> None:
        if _integer_convolutions(plan):
            plan.integer_ops = list(get_args(IntegerOp))

    def faster_in_float(self, plan: Plan, facts: Facts, pinned: Collection[str]) -> list[str]:
        layers = _integer_convolutions(plan)
        return faster_in_float(facts, find_runs(facts, plan.integer_ops), layers, pinned) if layers else []


def _integer_convolutions(plan: Plan) -> list[str]:
    layers = {name: layer for name, layer in plan.layers.items() if layer.quantized}
    return [name for name, layer in layers.items() if writes_integers(layer.kind, layer.weight, layer.input)]


def missing_form(weight: WeightSpec | None, *inputs: InputSpec | None) -> str | None:
    """Which of these settings cannot be exported, if any."""
    if weight and weight.number_type not in ("int4", "int8"):
        return f"{weight.number_type} weights"
    if weight and weight.asymmetric:
        return "asymmetric weights"
    if any(spec and spec.format == "int" and spec.group_size for spec in inputs):
        return "inputs in groups"
    return next((f"{spec.number_type} inputs" for spec in inputs if spec and spec.number_type != "int8"), None)


def has_integer_kernel(kind: str, weight: WeightSpec | None, given: InputSpec | None) -> bool:
    if weight is None or missing_form(weight, given):
        return False
    if kind == "embedding":
        return True
    if given is None or weight.granularity == "group":
        return False
    return kind == "linear" or (kind == "conv" and given.mode == "static")
