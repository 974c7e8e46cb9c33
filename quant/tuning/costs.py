"""What a plan spends."""

from collections.abc import Mapping

from ..plans.measured import Point
from ..plans.plan import LayerPlan, Plan, stored_copies


def stored_bits(layers: Mapping[str, LayerPlan]) -> int:
    """Weights in float count at their real width. The scales of groups count too, but not one for each channel."""
    total = 0
    for layer in stored_copies(layers):
        weight = layer.weight if layer.quantized else None
        if weight is None or weight.group_size:
            total += 8 * (weight.stored_bytes(layer.size.params, layer.size.channels) if weight else layer.size.bytes)
        else:
            total += layer.size.params * weight.bits
    return total


def stored_bytes(layers: Mapping[str, LayerPlan]) -> int:
    return sum(layer.stored_bytes for layer in stored_copies(layers))


def weight_count(plan: Plan) -> int:
    return max(plan.totals.params - plan.model.other_params, 1)


def float_macs(layers: Mapping[str, LayerPlan]) -> int:
    """Those in 16 bits count too: on an NPU, they take the place of float."""
    return sum(layer.size.macs for layer in layers.values() if layer.is_wide)


def float_product_macs(plan: Plan) -> int:
    return sum(product.macs for product in plan.matmuls.values() if not product.quantized)


def point(plan: Plan, predicted: float, measured: float | None = None) -> Point:
    totals = plan.totals
    return Point(
        weight_bits=round(stored_bits(plan.layers) / weight_count(plan), 4),
        float_macs=round((float_macs(plan.layers) + float_product_macs(plan)) / max(totals.macs, 1), 4),
        bytes=totals.bytes_after,
        damage=rounded(predicted if measured is None else measured),
        predicted=rounded(predicted),
        ran=measured is not None,
    )


def rounded(damage: float) -> float:
    return float(f"{damage:.3g}")
