"""What the toolkits' files share when they fit a plan to what they can do."""

from collections.abc import Iterable

from ..plans.plan import LayerPlan, Plan
from ..plans.summary import in_bytes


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


def changed(layer: LayerPlan, why: str, **settings: object) -> LayerPlan:
    """The layer with other settings. If they are its own, there is nothing to explain."""
    if all(getattr(layer, key) == value for key, value in settings.items()):
        return layer
    return layer.model_copy(update={**settings, "why": "; ".join(filter(None, (layer.why, why)))})


def in_float(layer: LayerPlan, why: str) -> LayerPlan:
    return layer.model_copy(update={"action": "skip", "why": why})


def rounded_to_nearest(layer: LayerPlan) -> LayerPlan:
    return reweighted(layer, "it rounds this weight to nearest", rounding="nearest")


def reweighted(layer: LayerPlan, why: str, **settings: object) -> LayerPlan:
    """The layer with other settings for its weight, if that is quantized."""
    return changed(layer, why, weight=layer.weight.model_copy(update=settings)) if layer.weight else layer


def in_formats(layer: LayerPlan, *formats: str) -> LayerPlan:
    """A format that the toolkit lacks gives way to integers with as many bits, in the same groups."""
    if layer.weight is None or layer.weight.format in formats:
        return layer
    name = layer.weight.format
    return reweighted(layer, f"it has no {name}", format="int", asymmetric=name == "affine")


def with_scales_in(layer: LayerPlan, dtype: str) -> LayerPlan:
    """float32 is what a plan says if its recipe did not choose, so the toolkit's own type is then no change."""
    if layer.weight is None or layer.weight.scale_type == "float32":
        return layer
    kept = dtype if dtype in ("float16", "bfloat16") else "float32"
    return reweighted(layer, f"it keeps these scales in {kept}", scale_type=kept)


def unpacked_size(layers: Iterable[LayerPlan]) -> str | None:
    """What it costs that a toolkit keeps each of these layers' weights in a whole byte."""
    narrow = [layer for layer in layers if layer.weight and layer.weight.bits < 8 and not layer.weight.blocks]
    if not narrow:
        return None
    taken, planned = sum(layer.size.params for layer in narrow), sum(layer.stored_bytes for layer in narrow)
    return f"the weights of under 8 bits will take over {in_bytes(taken)} instead of the planned {in_bytes(planned)}"


def skip_list(plan: Plan) -> list[str]:
    """All that stays in float, so that the file says so. A parameter goes by its module's name where that is safe."""
    busy = {name[:end] for name in plan.quantized_layers for end, char in enumerate(f"{name}.") if char == "."}
    names = []
    for name, layer in plan.layers.items():
        if not layer.quantized:
            holder = name.rpartition(".")[0]
            names.append(holder if is_parameter(layer) and holder and holder not in busy else name)
    return list(dict.fromkeys(names + plan.model.never_ran))
