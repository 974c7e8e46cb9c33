"""The two shapes of a ggml block: with one float16 scale, or with groups whose scales are multiples of one."""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from ..grid import Grid
from ..layout import Layout, bands
from ..number_format import NumberFormat, Scales
from ..search import best_scale, best_scale_and_minimum, floored
from .stripes import Stripe, unweave, weave

_LARGEST_HALF = torch.finfo(torch.float16).max


class Block(NumberFormat):
    """A weight is `code * scale`, plus `minimum` if codes start at zero."""

    low: int
    high: int
    stripes: Sequence[Stripe]

    @property
    def has_minimum(self) -> bool:
        return self.low == 0

    def nearest(self, steps: Tensor) -> Tensor:
        return steps.round_().clamp_(self.low, self.high)

    def ends(self) -> list[float]:
        return [self.low, self.high]

    def peak_codes(self) -> list[float]:
        """Where a search tries a group's largest weight: on the longer side of the codes, and just on the other."""
        longer = np.linspace(0.8 * self.low + 0.2, 1.05 * self.low - 0.8, 16)
        shorter = np.linspace(0.9 * self.high, self.high + 0.5, 4)
        return [self.low, *longer, *shorter]

    def search(self, groups: Tensor, importance: Tensor) -> Grid:
        """The best grid, if scales could be any float."""
        weights, weighing = (each.flatten(0, 1).T.contiguous() for each in (groups, importance))
        if self.has_minimum:
            scale, minimum = best_scale_and_minimum(weights, weighing, self.nearest, self.high)
            grid = Grid(scale, minimum=minimum)
        else:
            grid = Grid(best_scale(weights, weighing, self.nearest, self.peak_codes()))
        return grid.map(lambda each: each.view(groups.shape[:2]))

    def fit_groups(self, groups: Tensor, importance: Tensor | None, peak: Tensor) -> Scales:
        """These types always search, as llama.cpp's do."""
        found = self.search(groups, floored(importance, groups))
        minimum = {} if found.minimum is None else {"minimum": half(found.minimum)}
        return {"scale": half(found.scale), **minimum}

    def grid(self, scales: Scales) -> Grid:
        return Grid(scales["scale"].float(), minimum=scales["minimum"].float() if self.has_minimum else None)

    def pack(self, codes: Tensor, scales: Scales) -> dict[str, Tensor]:
        """ggml's own bytes, with one row for each row of weights."""
        rows = []
        for band in bands(codes):
            stored = self.fields(codes[band], {name: each[band] for name, each in scales.items()})
            fields = {name: stored[name].reshape(-1, length) for name, length in self.field_lengths().items()}
            rows.append(weave(self.stripes, fields).view(len(codes[band]), -1))
        return {"blocks": torch.cat(rows)}

    def unpack(self, packed: Mapping[str, Tensor], layout: Layout) -> tuple[Tensor, Scales]:
        assert self.spec.blocks
        fields = unweave(self.stripes, packed["blocks"].reshape(-1, self.spec.blocks.bytes), self.field_lengths())
        return self.from_fields({name: field.view(layout.height, -1) for name, field in fields.items()})

    def fields(self, codes: Tensor, scales: Scales) -> dict[str, Tensor]:
        """The unsigned numbers that the stripes hold."""
        return {name: self.to_stored(name, each) for name, each in {"codes": codes, **scales}.items()}

    def from_fields(self, fields: Mapping[str, Tensor]) -> tuple[Tensor, Scales]:
        scales = {name: self.from_stored(name, field) for name, field in fields.items()}
        return scales.pop("codes"), scales

    def field_lengths(self) -> dict[str, int]:
        """How many numbers of each field one block has. A float16 counts as its two bytes."""
        return {"codes": self.spec.width_step, "scale": 2} | ({"minimum": 2} if self.has_minimum else {})

    def offset(self, field: str) -> int:
        """What is added to a field's integers to store them. Those that fill a byte keep their sign instead."""
        return _offset(self.low, self.high)

    def to_stored(self, field: str, numbers: Tensor) -> Tensor:
        return (numbers if numbers.is_floating_point() else numbers + self.offset(field)).contiguous().view(torch.uint8)

    def from_stored(self, field: str, stored: Tensor) -> Tensor:
        if field in ("scale", "minimum"):
            return stored.view(torch.float16)
        return stored.view(torch.int8) - self.offset(field)


class SuperBlock(Block):
    """Each group's scale is `scale * scale_multiple`, and its minimum is `-minimum * minimum_multiple`."""

    multiples: tuple[int, int]  # the least and the greatest

    @property
    def group_count(self) -> int:
        assert self.spec.group_size
        return self.spec.width_step // self.spec.group_size

    def fit_groups(self, groups: Tensor, importance: Tensor | None, peak: Tensor) -> Scales:
        """Rounds the best float grid, then tries the neighbouring multiples of each group."""
        importance = floored(importance, groups)
        found = self.search(groups, importance)
        wanted = {"scale": found.scale}
        if found.minimum is not None:
            wanted = self._from_below_zero(found.scale, found.minimum)
        units = {name: self._unit(numbers) for name, numbers in wanted.items()}
        neighbours = [self._neighbours(name, units[name], numbers) for name, numbers in wanted.items()]
        return self.best((units | dict(trial) for trial in product(*neighbours)), groups, importance)

    def grid(self, scales: Scales) -> Grid:
        scale = self._spread(scales["scale"]) * scales["scale_multiple"]
        if not self.has_minimum:
            return Grid(scale)
        return Grid(scale, minimum=-self._spread(scales["minimum"]) * scales["minimum_multiple"])

    def field_lengths(self) -> dict[str, int]:
        lengths = super().field_lengths()
        return lengths | {f"{name}_multiple": self.group_count for name in lengths if name != "codes"}

    def offset(self, field: str) -> int:
        return super().offset(field) if field == "codes" else _offset(*self.multiples)

    def _from_below_zero(self, scale: Tensor, minimum: Tensor) -> dict[str, Tensor]:
        """Multiples have no sign, so a grid that starts above zero is stretched down to it."""
        return {"scale": scale + minimum.clamp(min=0) / self.high, "minimum": -minimum.clamp(max=0)}

    def _unit(self, numbers: Tensor) -> Tensor:
        """The float16 whose furthest multiple is the block's largest number."""
        blocks = numbers.unflatten(1, (-1, self.group_count))
        largest = blocks.gather(2, blocks.abs().argmax(2, keepdim=True))[..., 0]
        return half(largest / max(self.multiples, key=abs))

    def _neighbours(self, name: str, unit: Tensor, numbers: Tensor) -> list[tuple[str, Tensor]]:
        nearest = Grid(self._spread(unit)).steps(numbers).round_()
        return [(f"{name}_multiple", (nearest + move).clamp_(*self.multiples).to(torch.int8)) for move in (0, -1, 1)]

    def _spread(self, unit: Tensor) -> Tensor:
        return unit.float().repeat_interleave(self.group_count, 1)


def half(numbers: Tensor) -> Tensor:
    return numbers.clamp(-_LARGEST_HALF, _LARGEST_HALF).half()


def _offset(low: int, high: int) -> int:
    return 0 if high == torch.iinfo(torch.int8).max else -low
