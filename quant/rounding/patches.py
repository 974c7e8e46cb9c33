"""A convolution as a product of rows: its patches, and what their layout tells of their statistics."""

from collections.abc import Mapping
from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from ..formats.grid import TINY

_POOLING_PER_SCARCITY = 2.0


def patches(data: Tensor, given: Mapping[str, object], limit: int, seed: int) -> Tensor:
    """[group, patch, width]: what a convolution's kernel meets, at up to `limit` places per sample."""
    weight, groups = given["weight"], given.get("groups", 1)
    assert isinstance(weight, Tensor) and isinstance(groups, int)
    kernel = weight.shape[2:]
    data = data if data.dim() == len(kernel) + 2 else data[None]

    def per_axis(name: str, default: int) -> list[int]:
        value = given.get(name, default)
        values = list(value) if isinstance(value, list | tuple) else [value if isinstance(value, int) else 0]
        return values * (len(kernel) // len(values))

    strides, dilations = per_axis("stride", 1), per_axis("dilation", 1)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    same = given.get("padding") == "same"
    margins = [
        ((span - 1) // 2, span // 2) if same else (pad, pad)
        for span, pad in zip(spans, per_axis("padding", 0), strict=True)
    ]
    windows = functional.pad(data, [side for pair in reversed(margins) for side in pair])
    for axis, (span, stride, dilation) in enumerate(zip(spans, strides, dilations, strict=True), 2):
        windows = windows.unfold(axis, span, stride)[..., ::dilation]
    windows = windows.movedim(1, len(kernel) + 1)
    places = windows.shape[1 : len(kernel) + 1]
    drawn = torch.randperm(prod(places), generator=torch.Generator().manual_seed(seed))[:limit]
    chosen = torch.unravel_index(drawn.sort().values.to(data.device), places)  # in order, as `halves_of` expects
    samples = torch.arange(len(data), device=data.device)[:, None]
    return windows[(samples, *chosen)].reshape(len(data) * len(drawn), groups, -1).transpose(0, 1)


def pool_over_kernel(moments: Tensor, kernel_size: int, rows: int) -> int:
    """Steadies the moments of few patches, in place. Returns how many rows they now stand for.

    Channels correlate much alike at each place of the kernel, and places much alike in each channel. Those two small
    matrices are well known from few patches, so the moments are drawn toward their Kronecker product.
    """
    groups, width, _ = moments.shape
    channels = width // kernel_size
    if 1 in (channels, kernel_size):  # that product would be the moments themselves
        return rows
    tiles = moments.view(groups, channels, kernel_size, channels, kernel_size)
    of_channels, of_places = tiles.diagonal(0, 2, 4).sum(3), tiles.diagonal(0, 1, 3).sum(3)
    of_places /= of_places.diagonal(0, 1, 2).sum(1)[:, None, None].clamp(min=TINY)
    own = 1 / (1 + _POOLING_PER_SCARCITY * width / rows)
    tiles.mul_(own).addcmul_(of_channels[:, :, None, :, None], of_places[:, None, :, None, :], value=1 - own)
    return rows * min(channels, kernel_size)
