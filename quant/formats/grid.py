"""What a code is worth. Every format comes down to this one affine map."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

TINY = 1e-12  # the least scale, so that a tensor of zeros divides safely


@dataclass(frozen=True)
class Grid:
    """A weight is `(code - zero) * scale + minimum`.

    Each tensor has one row for every row of weights, or one for them all, and one column for each group.
    """

    scale: Tensor
    zero: Tensor | None = None
    minimum: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Grid":
        zero, minimum = (None if each is None else change(each) for each in (self.zero, self.minimum))
        return Grid(change(self.scale), zero, minimum)

    def band(self, rows: slice) -> "Grid":
        return self.map(lambda each: each[rows] if len(each) > 1 else each)

    def spread(self, group_size: int | None, width: int, balance: Tensor | None = None) -> "Grid":
        """The same grid in a shape that broadcasts over the weights. The codes stand for `weight * balance`."""
        grid = self
        if group_size and self.scale.shape[1] > 1:
            grid = self.map(lambda each: each.repeat_interleave(group_size, 1)[:, :width])
        if balance is None:
            return grid
        return Grid(grid.scale / balance, grid.zero, None if grid.minimum is None else grid.minimum / balance)

    def steps(self, values: Tensor) -> Tensor:
        """The codes that would give these values, if codes could be any number."""
        if self.minimum is not None:
            values = values - self.minimum
        steps = values / torch.where(self.scale == 0, 1, self.scale)
        return steps if self.zero is None else steps + self.zero

    def values(self, codes: Tensor) -> Tensor:
        values = (codes if self.zero is None else codes - self.zero) * self.scale
        return values if self.minimum is None else values + self.minimum
