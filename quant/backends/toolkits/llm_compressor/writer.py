"""A plan as a recipe."""

from collections import defaultdict
from typing import Any

from ....planning.document import Lines
from ....planning.plan import LayerPlan, Plan
from ....planning.specs import InputSpec, WeightSpec
from ...fallbacks import changed, in_float, obstacle, quantized, rounded_to_nearest, skip_list
from .mappings import smoothing_modifier
from .names import expert_projections, spelled


def adapt(layers: dict[str, LayerPlan], plan: Plan) -> dict[str, LayerPlan]:
    return {name: _nearest(name, layer) for name, layer in layers.items()}


def _nearest(name: str, layer: LayerPlan) -> LayerPlan:
    if not expert_projections(name, layer.kind) and (reason := obstacle(layer, "Linear", "Embedding")):
        return in_float(layer, reason)
    if layer.input and layer.input.observer == "percentile":
        layer = changed(
            layer, "it has no percentile observer", input=layer.input.model_copy(update={"observer": "mse"})
        )
    return rounded_to_nearest(layer) if layer.kind == "embedding" else layer


def write(plan: Plan, notes: list[str]) -> dict[str, Any]:
    targets: dict[tuple[WeightSpec | None, InputSpec | None], list[str]] = defaultdict(list)
    for name, layer in quantized(plan).items():
        targets[layer.weight, layer.input].append(spelled(name, layer))
    stacks = {name: layer for name, layer in plan.layers.items() if expert_projections(name, layer.kind)}
    ignore = skip_list(plan.model_copy(update={"layers": {n: x for n, x in plan.layers.items() if n not in stacks}}))
    ignore += [spelled(name, layer) for name, layer in stacks.items() if not layer.quantized]
    modifiers = smoothing_modifier(plan, notes)
    for index, ((weight, inputs), names) in enumerate(targets.items()):
        kind = "GPTQModifier" if weight and weight.rounding == "gptq" else "QuantizationModifier"
        modifier = modifiers.setdefault(kind, {"ignore": Lines(ignore), "config_groups": {}})
        group = {"weights": weight and _weights(weight), "input_activations": inputs and _inputs(inputs)}
        modifier["config_groups"][f"group_{index}"] = {**group, "targets": Lines(names)}
    if not targets:
        modifiers["QuantizationModifier"] = {"targets": [], "ignore": Lines(ignore)}
    return {"quant_stage": {"quant_modifiers": modifiers}}


def _weights(spec: WeightSpec) -> dict[str, Any]:
    groups = {"group_size": spec.group_size} if spec.group_size else {}
    return {**_numbers(spec), "symmetric": True, "strategy": spec.granularity, **groups}


def _inputs(spec: InputSpec) -> dict[str, Any]:
    """It has no unsigned type. A zero point gives the same range."""
    dynamic = spec.mode == "dynamic"
    observer = {} if dynamic else {"observer": "mse" if spec.observer == "mse" else "static_minmax"}
    symmetric = spec.signed and not spec.asymmetric
    return {**_numbers(spec), "symmetric": symmetric, "strategy": spec.granularity, "dynamic": dynamic, **observer}


def _numbers(spec: WeightSpec | InputSpec) -> dict[str, Any]:
    return {"num_bits": spec.bits, "type": "float" if spec.format == "fp8" else "int"}
