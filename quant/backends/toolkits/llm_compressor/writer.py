"""A plan as a recipe."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

from ....plans.document import Lines
from ....plans.plan import LayerPlan, Plan
from ....targets.vllm import Vllm
from ....targets.vllm.schemes import HELD_FORMATS, kv_cache_scheme, scheme_of
from ...fallbacks import (
    changed,
    in_float,
    in_formats,
    obstacle,
    rounded_to_nearest,
    skip_list,
    unpacked_size,
    with_scales_in,
)
from .mappings import smoothing_modifier
from .names import expert_projections, spelled, spelled_as_saved


def adapt(layers: dict[str, LayerPlan], plan: Plan) -> dict[str, LayerPlan]:
    return {name: with_scales_in(_nearest(name, layer), plan.model.dtype) for name, layer in layers.items()}


def _nearest(name: str, layer: LayerPlan) -> LayerPlan:
    if not expert_projections(name, layer.kind) and (reason := obstacle(layer, "Linear", "Embedding")):
        return in_float(layer, reason)
    layer = in_formats(layer, *HELD_FORMATS)
    if layer.input and layer.input.observer == "percentile":
        layer = changed(
            layer, "it has no percentile observer", input=layer.input.model_copy(update={"observer": "mse"})
        )
    return rounded_to_nearest(layer) if layer.kind == "embedding" else layer


def write(plan: Plan, notes: list[str]) -> dict[str, Any]:
    alike: dict[Hashable, dict[str, LayerPlan]] = defaultdict(dict)
    for name, layer in plan.quantized_layers.items():
        alike[layer.weight, layer.input][name] = layer
    stacks = {name: layer for name, layer in plan.layers.items() if expert_projections(name, layer.kind)}
    ignore = skip_list(plan.model_copy(update={"layers": {n: x for n, x in plan.layers.items() if n not in stacks}}))
    ignore += [spelled(name, layer) for name, layer in stacks.items() if not layer.quantized]
    modifiers = smoothing_modifier(plan, notes)
    for index, layers in enumerate(alike.values()):
        first = next(iter(layers.values()))
        kind = "GPTQModifier" if first.weight and first.weight.rounding == "gptq" else "QuantizationModifier"
        modifier = modifiers.setdefault(kind, {"ignore": Lines(ignore), "config_groups": {}})
        modifier["config_groups"][f"group_{index}"] = {**_settings(first), "targets": Lines(_targets(layers))}
    if not alike:
        modifiers["QuantizationModifier"] = {"targets": [], "ignore": Lines(ignore)}
    if cache := kv_cache_scheme(plan):
        modifiers[next(reversed(modifiers))]["kv_cache_scheme"] = cache | {"observer": "static_minmax"}
    notes += _serving_notes(plan)
    return {"quant_stage": {"quant_modifiers": modifiers}}


def _targets(layers: dict[str, LayerPlan]) -> list[str]:
    """It copies them to the saved config as they are, where vLLM looks for the checkpoint's names."""
    own = [spelled(name, layer) for name, layer in layers.items()]
    saved = [entry for name, layer in layers.items() for entry in spelled_as_saved(name, layer)]
    return list(dict.fromkeys(own + saved))


def _settings(layer: LayerPlan) -> dict[str, Any]:
    weights, inputs = (numbers.as_config() if numbers else None for numbers in scheme_of(layer))
    if inputs and layer.input and layer.input.mode == "static":
        inputs["observer"] = "mse" if layer.input.observer == "mse" else "static_minmax"
    return {"weights": weights, "input_activations": inputs}


def _serving_notes(plan: Plan) -> Iterator[str]:
    if size := unpacked_size(layer for layer in plan.quantized_layers.values() if layer.input):
        yield f"llm-compressor saves a byte for each weight beside quantized inputs, so {size}."
    stacks = [name for name, layer in plan.quantized_layers.items() if layer.kind == "experts"]
    if stacks and not plan.model.dtype:  # nor does such a plan have `saved_as`
        yield "The plan does not say how its experts are saved, so vLLM may not find them. Make the plan again."
    for warning in Vllm().warnings(plan):
        yield f"{warning} To serve the result, plan with `target: vllm`."
