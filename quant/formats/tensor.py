"""A quantized weight as a value. Rounding returns one, and writers take them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .grid import Grid
from .layout import Layout, bands
from .number_format import NumberFormat, Scales, format_of

if TYPE_CHECKING:
    from ..plans.specs import WeightSpec


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    spec: "WeightSpec"
    layout: Layout
    codes: Tensor  # a matrix, as `layout.rows` gives it, in the format's `code_type`
    scales: Scales
    balance: Tensor | None = None  # the codes stand for the weight times this, column by column

    @property
    def format(self) -> NumberFormat:
        return format_of(self.spec)

    @property
    def grid(self) -> Grid:
        return self.format.grid(self.scales)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weight that the codes stand for, in its stored shape."""
        rows, grid = torch.empty_like(self.codes, dtype=dtype), self.grid
        for band in bands(rows):
            spread = grid.band(band).spread(self.spec.group_size, self.layout.width, self.balance)
            rows[band] = spread.values(self.codes[band].float())
        return self.layout.stored(rows).contiguous()

    def to(self, device: torch.device | str) -> "QuantizedTensor":
        scales = {name: tensor.to(device) for name, tensor in self.scales.items()}
        balance = None if self.balance is None else self.balance.to(device)
        return replace(self, codes=self.codes.to(device), scales=scales, balance=balance)

    def pack(self) -> dict[str, Tensor]:
        balance = {} if self.balance is None else {"balance": self.balance}
        return self.format.pack(self.codes, self.scales) | balance

    @classmethod
    def unpack(cls, spec: "WeightSpec", layout: Layout, packed: Mapping[str, Tensor]) -> "QuantizedTensor":
        own = {name: tensor for name, tensor in packed.items() if name != "balance"}
        return cls(spec, layout, *format_of(spec).unpack(own, layout), packed.get("balance"))


def fit_scales(
    rows: Tensor,
    spec: "WeightSpec",
    balance: Tensor | None,
    importance: Tensor | None = None,
    peak: Tensor | None = None,
) -> Scales:
    """`importance` weighs each column's error, and `peak` is the largest of the weights that share a scale.

    Both are of the weight as it is. Under a balance, the scales are those of the balanced weight.
    """
    if balance is None:
        return format_of(spec).fit(rows, importance, peak)
    return format_of(spec).fit(rows * balance, None if importance is None else importance / balance.square())


def round_to_nearest(
    weight: Tensor, spec: "WeightSpec", layout: Layout, scales: Scales | None = None, balance: Tensor | None = None
) -> QuantizedTensor:
    """Without `scales`, they are chosen to just cover the weight."""
    rows, number_format = layout.rows(weight.detach()), format_of(spec)
    if scales is None:
        scales = fit_scales(rows, spec, balance)
    codes, grid = torch.empty(rows.shape, dtype=number_format.code_type, device=rows.device), number_format.grid(scales)
    for band in bands(rows):
        spread = grid.band(band).spread(spec.group_size, layout.width, balance)
        codes[band] = number_format.nearest(spread.steps(rows[band].float()))
    return QuantizedTensor(spec, layout, codes, scales, balance)
