"""A plan in few words, for tables."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .name_patterns import fold

if TYPE_CHECKING:
    from .plan import LayerPlan, Plan

HEADER = ("layer", "count", "kind", "action", "weight", "input", "why")


def rows(plan: Plan) -> list[tuple[str, ...]]:
    """One row for each set of repeated layers that got the same decision."""
    cells = {name: _cells(layer) for name, layer in plan.layers.items()}
    return [(label, str(len(names)), *cells[names[0]]) for label, names in fold(cells).items()]


def headline(plan: Plan) -> str:
    totals = plan.totals
    products = sum(product.quantized for product in plan.matmuls.values())
    return (
        f"{totals.quantized} layers quantized, {totals.skipped} skipped"
        + (f"; {products} of {len(plan.matmuls)} activation products quantized" if plan.matmuls else "")
        + f". {in_bytes(totals.bytes_before)} -> {in_bytes(totals.bytes_after)}."
        + f" {totals.macs_quantized:.1%} of MACs quantized."
    )


def in_bytes(count: int) -> str:
    for unit, size in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def in_units(count: int) -> str:
    """Such as `1.8 G`."""
    return in_bytes(count).removesuffix("B").strip()


def _cells(layer: LayerPlan) -> tuple[str, ...]:
    settings = (str(spec) if layer.quantized and spec else "-" for spec in (layer.weight, layer.input))
    return layer.kind, layer.action, *settings, layer.why
