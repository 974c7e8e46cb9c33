"""A plan in few words, for tables."""

from collections.abc import Mapping
from typing import Protocol

from .name_patterns import fold
from .specs import Action, InputSpec, Kind, WeightSpec

HEADER = ("layer", "count", "kind", "action", "weight", "input", "why")


class _Decision(Protocol):
    @property
    def quantized(self) -> bool: ...


class _Layer(_Decision, Protocol):
    kind: Kind
    action: Action
    weight: WeightSpec | None
    input: InputSpec | None
    why: str


class _Totals(Protocol):
    quantized: int
    skipped: int
    bytes_before: int
    bytes_after: int
    macs_quantized: float


class _Model(Protocol):
    name: str


class Summarized(Protocol):
    """What a summary reads of a `Plan`. A plan shows itself through this module, which therefore cannot import it."""

    warnings: list[str]

    @property
    def model(self) -> _Model: ...
    @property
    def layers(self) -> Mapping[str, _Layer]: ...
    @property
    def matmuls(self) -> Mapping[str, _Decision]: ...
    @property
    def totals(self) -> _Totals: ...


def rows(plan: Summarized) -> list[tuple[str, ...]]:
    """One row for each set of repeated layers that got the same decision."""
    cells = {name: _cells(layer) for name, layer in plan.layers.items()}
    return [(label, str(len(names)), *cells[names[0]]) for label, names in fold(cells).items()]


def headline(plan: Summarized) -> str:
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


def _cells(layer: _Layer) -> tuple[str, ...]:
    settings = (str(spec) if layer.quantized and spec else "-" for spec in (layer.weight, layer.input))
    return layer.kind, layer.action, *settings, layer.why


def labelled_lines(rows: Mapping[str, str]) -> list[str]:
    return [f"{label:17}{text}" for label, text in rows.items()]
