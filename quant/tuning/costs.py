"""What a plan spends."""

from collections.abc import Mapping
from math import ceil

from ..planning.measured import Point
from ..planning.plan import LayerPlan, Plan
from ..planning.specs import FLOAT32_BYTES


def stored_bits(layers: Mapping[str, LayerPlan]) -> int:
    """Weights in float count at their real width, and group scales count too. A tied weight counts once per copy."""
    copies = {}
    for name, layer in layers.items():
        weight = layer.weight if layer.quantized else None
        scales = ceil(layer.size.params / weight.group_size) if weight and weight.group_size else 0
        bits = layer.size.params * weight.bits + 8 * FLOAT32_BYTES * scales if weight else 8 * layer.size.bytes
        copies[frozenset([name, *layer.tied_to]), layer.stored_form] = bits
    return sum(copies.values())


def weight_count(plan: Plan) -> int:
    return max(plan.totals.params - plan.model.other_params, 1)


def float_macs(layers: Mapping[str, LayerPlan]) -> int:
    return sum(layer.size.macs for layer in layers.values() if not layer.quantized)


def float_product_macs(plan: Plan) -> int:
    return sum(product.macs for product in plan.matmuls.values() if not product.quantized)


def point(plan: Plan, damage: float) -> Point:
    totals = plan.totals
    return Point(
        weight_bits=round(stored_bits(plan.layers) / weight_count(plan), 4),
        float_macs=round((float_macs(plan.layers) + float_product_macs(plan)) / max(totals.macs, 1), 4),
        bytes=totals.bytes_after,
        damage=rounded(damage),
    )


def rounded(damage: float) -> float:
    return float(f"{damage:.3g}")
