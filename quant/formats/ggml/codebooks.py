"""The points that several weights round to together, and the search among them."""

from functools import cache

import torch
from torch import Tensor

from ..layout import bands, piece_size

_COSTS_IN_CACHE = 2**18
_WORDS = {4: torch.int32, 8: torch.int64}  # a point's bytes, read as one number


class Codebook:
    def __init__(self, points: Tensor) -> None:
        """`points` is [point, weight], of whole numbers that fit int8."""
        self.points = points.float()
        self._terms = torch.cat([self.points.square(), -2 * self.points], 1).T.contiguous()
        self._keys, self._numbers = _key(points).sort()

    def nearest(self, steps: Tensor, importance: Tensor) -> Tensor:
        """For each run of weights along the last axis, the point with the least weighted squared error."""
        size = self.points.shape[1]
        sums = torch.cat([importance.reshape(-1, size), (importance * steps).reshape(-1, size)], 1)
        at_once = max(1, piece_size(steps, _COSTS_IN_CACHE) // len(self.points))
        numbers = torch.cat([_least(part @ self._terms) for part in sums.split(at_once)])
        return self.points[numbers].view(steps.shape)

    def numbers_of(self, codes: Tensor) -> Tensor:
        """The place in the book of each run of codes."""
        keys = _key(codes.reshape(-1, self.points.shape[1]))
        return self._numbers[torch.searchsorted(self._keys, keys)].view(len(codes), -1)

    def codes_of(self, numbers: Tensor) -> Tensor:
        points = self.points.to(torch.int8)
        return torch.cat([points[numbers[band].int()].flatten(1) for band in bands(numbers)])


@cache
def points_of(ggml_type: str) -> Tensor:
    """As the `gguf` package has them."""
    from gguf import quants

    decoder = getattr(quants, ggml_type)
    decoder.init_grid()
    return torch.from_numpy(decoder.grid.reshape(decoder.grid_shape).astype("int8"))


def _key(points: Tensor) -> Tensor:
    return points.to(torch.int8).contiguous().view(_WORDS[points.shape[1]])[:, 0]


def _least(costs: Tensor) -> Tensor:
    """On a CPU, numpy finds it several times as fast as torch."""
    return torch.from_numpy(costs.numpy().argmin(1)) if costs.device.type == "cpu" else costs.argmin(1)
