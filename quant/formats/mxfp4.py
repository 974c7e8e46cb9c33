"""MXFP4, of the Open Compute Project: 4-bit floats, and a power of two for every 32."""

import torch
from torch import Tensor

from .fp4 import Fp4
from .grid import TINY, Grid
from .number_format import Scales

_BIAS = 127  # of the stored exponent (E8M0)
_LARGEST_POWER = 2  # of two, among the codes
_MOST_STEPS = 7  # halfway from the largest code to the next power of two


class Mxfp4(Fp4):
    def fit_groups(self, groups: Tensor, importance: Tensor | None, peak: Tensor) -> Scales:
        """The standard's own choice clips weights between 6 and 8 steps, so a search also tries its neighbours."""
        reach = groups.abs().amax(2).clamp(min=torch.finfo().tiny)
        power = torch.frexp(reach).exponent - 1 - _LARGEST_POWER
        candidates = [{"exponent": (power + step + _BIAS).clamp(1, 254).to(torch.uint8)} for step in (0, 1, -1)]
        return candidates[0] if importance is None else self.best(candidates, groups, importance)

    def grid(self, scales: Scales) -> Grid:
        return Grid(mxfp4_scales(scales["exponent"]))


def mxfp4_scales(exponents: Tensor) -> Tensor:
    return torch.exp2(exponents.float() - _BIAS)


def mxfp4_input_scales(reach: Tensor) -> Tensor:
    """The least power of two that keeps a group's largest magnitude under 7 steps, as compressed-tensors has it."""
    return torch.exp2(torch.frexp(reach.clamp(min=TINY) / _MOST_STEPS).exponent.float())


def mxfp4_values(codes: Tensor, exponents: Tensor) -> Tensor:
    """Of rows of codes, with a row of exponents for each. A zero keeps its sign."""
    groups = codes.float().unflatten(1, (exponents.shape[1], -1))
    return groups.mul_(mxfp4_scales(exponents)[..., None]).flatten(1)
