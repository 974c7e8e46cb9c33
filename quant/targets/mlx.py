"""MLX: which layers mlx-lm can load quantized, and in which widths and groups."""

from collections.abc import Iterator

from analyzer import QuantplanError
from analyzer.errors import listed

from ..plans.name_patterns import named
from ..plans.plan import LayerPlan, Plan
from ..plans.specs import WeightSpec
from .weights_only import WeightsOnly, in_float

WIDTHS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (128, 64, 32)

_USUAL_GROUP_SIZE = 64
_KINDS = ("linear", "experts", "embedding")


class Mlx(WeightsOnly):
    name = "mlx"
    file_format = "mlx"
    container = "an MLX folder"

    def refusal(self, layer: LayerPlan) -> str | None:
        weight = layer.weight
        if reason := _out_of_reach(layer):
            return reason
        if layer.input or not weight:
            return "an MLX folder holds no quantizers for inputs"
        if weight.format != "affine":
            return f"MLX takes `format: affine`, and not {weight.format}"
        if weight.bits not in WIDTHS:
            return f"MLX takes 2, 3, 4, 5, 6 or 8 bits, and not {weight.bits}"
        if weight.group_size not in _group_sizes(layer):
            return f"MLX takes groups of 32, 64 or 128 that divide the width, {layer.size.width}"
        return None

    def settle(self, layer: LayerPlan) -> LayerPlan:
        if reason := _out_of_reach(layer):
            return in_float(layer, reason)
        assert layer.weight
        wanted, sizes = layer.weight, _group_sizes(layer)
        weight = WeightSpec(
            format="affine",
            bits=next(bits for bits in WIDTHS if bits >= wanted.bits),
            group_size=next((size for size in sizes if size <= (wanted.group_size or _USUAL_GROUP_SIZE)), sizes[-1]),
            rounding=wanted.rounding,
        )
        return self.with_weight(layer, weight)

    def settle_plan(self, plan: Plan) -> None:
        if plan.transforms:
            raise QuantplanError(
                f"mlx-lm builds the model from its own code, so it cannot follow {plan.transforms[0].name}. "
                "Remove the recipe's transforms."
            )
        asked = {name: layer.weight for name, layer in plan.layers.items() if layer.quantized and layer.weight}
        super().settle_plan(plan)
        unknown = [
            name for name, each in asked.items() if each.format not in ("affine", "int") or each.bits not in WIDTHS
        ]
        if changed := [name for name in unknown if plan.layers[name].quantized]:
            lacking = listed(asked[name].number_type for name in changed)
            plan.warnings.append(
                f"MLX folders have no {lacking}, so these get the nearest that they have: {named(changed)}."
            )
        for layer in plan.layers.values():
            if layer.weight:  # with scales of another type, MLX would compute in float32
                layer.weight = layer.weight.model_copy(update={"scale_type": plan.model.scale_type})

    def warnings(self, plan: Plan) -> list[str]:
        odd = [name for name, layer in plan.layers.items() if layer.kind in _KINDS and not _group_sizes(layer)]
        return [f"MLX needs a width that is a multiple of 32, so these stay in float: {named(odd)}."] if odd else []

    def weight_choices(self, layer: LayerPlan) -> Iterator[WeightSpec]:
        assert layer.weight
        for bits in WIDTHS:
            for size in _group_sizes(layer):
                yield layer.weight.model_copy(update={"bits": bits, "group_size": size})


def _out_of_reach(layer: LayerPlan) -> str | None:
    """Why the layer can have no setting."""
    if layer.kind not in _KINDS:
        return f"MLX keeps a layer of the kind {layer.kind} in float"
    if "router" in layer.roles or "expert_gate" in layer.roles:
        return "many models of mlx-lm keep their routers in float"
    if "tower" in layer.roles:
        return "mlx-lm runs the language model alone"
    if "latent" in layer.roles:
        return "mlx-lm turns this weight round, and would round it a second time"
    if layer.kind == "linear" and (layer.base == "Parameter" or layer.saved_reshaped):
        return "the checkpoint does not hold this weight as a layer of its own"
    if not _group_sizes(layer):
        return f"none of MLX's groups fits a width of {layer.size.width}"
    return None


def _group_sizes(layer: LayerPlan) -> list[int]:
    return [size for size in GROUP_SIZES if layer.size.width % size == 0]
