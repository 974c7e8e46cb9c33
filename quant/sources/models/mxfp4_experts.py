"""Stacks of experts that a checkpoint holds as MXFP4, as gpt-oss does."""

import torch
from torch import Tensor

from ...formats.fp4 import codes_of
from ...formats.mxfp4 import mxfp4_values
from ...formats.packing import unpack_bits
from .shards import SavedTensors, Some

_BLOCKS, _SCALES = "_blocks", "_scales"  # after the stack's name
_BLOCK_BYTES = 16


class Unpacked:
    """A checkpoint in which each such stack is decoded when it is read. `packed` has what it is decoded from."""

    def __init__(self, saved: SavedTensors) -> None:
        self._saved, self.outline = saved, dict(saved.outline)
        self.packed: dict[str, SavedTensors] = {}
        for name in [each.removesuffix(_BLOCKS) for each in saved.outline if _is_packed(saved, each)]:
            self.packed[name] = Some(saved, {part: self.outline.pop(part) for part in (name + _BLOCKS, name + _SCALES)})
            experts, outputs, groups, _ = saved.outline[name + _BLOCKS].shape
            shape = experts, 2 * _BLOCK_BYTES * groups, outputs
            self.outline[name] = torch.empty(shape, dtype=torch.bfloat16, device="meta")

    def read(self, name: str) -> Tensor:
        if name not in self.packed:
            return self._saved.read(name)
        stack = torch.empty_like(self.outline[name], device="cpu")
        parts = self._saved.read(name + _BLOCKS), self._saved.read(name + _SCALES)
        for expert, blocks, exponents in zip(stack, *parts, strict=True):
            nibbles = unpack_bits(blocks.flatten(), 4, 2 * blocks.numel(), signed=False).view(len(blocks), -1)
            expert.copy_(mxfp4_values(codes_of(nibbles), exponents).T)
        return stack


def _is_packed(saved: SavedTensors, name: str) -> bool:
    blocks, scales = saved.outline[name], saved.outline.get(name.removesuffix(_BLOCKS) + _SCALES)
    if not name.endswith(_BLOCKS) or scales is None or scales.dim() != 3:
        return False
    return blocks.dtype == scales.dtype == torch.uint8 and blocks.shape == (*scales.shape, _BLOCK_BYTES)
