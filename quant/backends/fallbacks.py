"""What the toolkits' files share when they fit a plan to what they can do."""

from typing import Any

from ..planning.plan import LayerPlan, Plan


def is_parameter(layer: LayerPlan) -> bool:
    return layer.torch_class == "Parameter"


def obstacle(layer: LayerPlan, *classes: str, swaps: bool = False) -> str:
    """Why a toolkit that knows these classes cannot quantize a layer. One that `swaps` modules cannot do subclasses."""
    if is_parameter(layer):
        return "it passes over " + ("fused experts" if layer.kind == "experts" else "weights that are not modules")
    if layer.torch_class not in classes:
        return f"it passes over {layer.torch_class}"
    if "direct" in layer.roles:
        return "another module reads the weight directly, past the toolkit's quantizer"
    if swaps and layer.base:
        return f"it cannot stand in for {layer.module}, a subclass of {layer.base}"
    return ""


def changed(layer: LayerPlan, why: str, **settings: Any) -> LayerPlan:
    """The layer with other settings. If they are its own, there is nothing to explain."""
    if all(getattr(layer, key) == value for key, value in settings.items()):
        return layer
    return layer.model_copy(update={**settings, "why": "; ".join(filter(None, (layer.why, why)))})


def in_float(layer: LayerPlan, why: str) -> LayerPlan:
    return layer.model_copy(update={"action": "skip", "why": why})


def rounded_to_nearest(layer: LayerPlan) -> LayerPlan:
    weight = layer.weight and layer.weight.model_copy(update={"rounding": "nearest"})
    return changed(layer, "it rounds this weight to nearest", weight=weight)


def quantized(plan: Plan) -> dict[str, LayerPlan]:
    return {name: layer for name, layer in plan.layers.items() if layer.quantized}


def skip_list(plan: Plan) -> list[str]:
    """All that stays in float, so that the file says so. A parameter goes by its module's name where that is safe."""
    busy = {name[:end] for name in quantized(plan) for end, char in enumerate(f"{name}.") if char == "."}
    names = []
    for name, layer in plan.layers.items():
        if not layer.quantized:
            holder = name.rpartition(".")[0]
            names.append(holder if is_parameter(layer) and holder and holder not in busy else name)
    return list(dict.fromkeys(names + plan.model.never_ran))
