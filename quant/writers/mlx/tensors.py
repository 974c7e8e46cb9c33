"""The tensors that stand for one quantized weight, and the way back from them.

The codes take the float weight's place in the checkpoint, so mlx-lm renames, stacks and splits them as it would the
weight. It does not always do that for scales and biases, so those are saved as its own modules have them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...formats.layout import Layout
from ...formats.packing import pack_bits
from ...formats.tensor import QuantizedTensor
from ...plans.specs import WeightSpec
from ...sources.models.saved_layout import SavedLayout

_WORD_BITS = 32
_PARTS = {"scale": "scales", "minimum": "biases"}


class Module(NamedTuple):
    """One of mlx-lm, which holds a weight or a part of it."""

    path: str
    rows: Sequence[int]  # of the matrix, or of each expert's


@dataclass(frozen=True)
class Weight:
    """A matrix of the model, or a stack of them."""

    name: str
    layout: Layout
    saved: SavedLayout

    @property
    def rows_shape(self) -> list[int]:
        return [size for axis, size in enumerate(self.layout.shape) if axis not in self.layout.summed_axes]

    def as_saved(self, words: Tensor) -> dict[str, Tensor]:
        """Rows of int32, as the checkpoint would hold them if they were this weight's."""
        stored = self._with_width(words.shape[1]).stored(words)
        tensors = self.saved.tensors(self.saved.conversions[self.name], lambda _: stored)
        return {name: tensor.view(torch.uint32) for name, tensor in tensors.items()}

    def outline(self, spec: WeightSpec, modules: Sequence[Module]) -> dict[str, Tensor]:
        height, width = self.layout.height, self.layout.width
        words = torch.empty(height, width * spec.bits // _WORD_BITS, dtype=torch.int32, device="meta")
        experts, groups, dtype = self.rows_shape[:-1], width // spec.width_step, getattr(torch, spec.scale_type)
        return self.as_saved(words) | {
            f"{module.path}.{part}": torch.empty(*experts, len(module.rows), groups, dtype=dtype, device="meta")
            for module in modules
            for part in _PARTS.values()
        }

    def tensors(self, rounded: QuantizedTensor, modules: Sequence[Module]) -> Iterator[tuple[str, Tensor]]:
        """Each row is one stream of bits, the lowest first."""
        words = pack_bits(rounded.codes, rounded.spec.bits).view(torch.int32).view(self.layout.height, -1)
        yield from self.as_saved(words).items()
        for name, part in _PARTS.items():
            scales = rounded.scales[name].view(*self.rows_shape, -1)
            yield from ((f"{module.path}.{part}", scales[..., list(module.rows), :]) for module in modules)

    def in_rows(self, words: Tensor) -> Tensor:
        """From the weight's own orientation."""
        return self._with_width(words.numel() // self.layout.height).rows(words.view(torch.int32))

    def joined(self, modules: Sequence[Module], part: str, read: Callable[[str], Tensor]) -> Tensor:
        """The modules' tensors of this name, as the weight's rows."""
        order = torch.tensor([row for module in modules for row in module.rows]).argsort()
        tensors = [read(f"{each.path}.{part}") for each in modules]
        by_module = torch.cat([each if each.is_floating_point() else each.view(torch.int32) for each in tensors], -2)
        return by_module[..., order, :].flatten(0, -2)

    def decoded(
        self, spec: WeightSpec, modules: Sequence[Module], rows: Tensor, read: Callable[[str], Tensor]
    ) -> Tensor:
        """`read` gives a saved tensor."""
        packed = {name: self.joined(modules, part, read) for name, part in _PARTS.items()}
        return QuantizedTensor.unpack(
            spec, self.layout, packed | {"codes": rows.flatten().view(torch.uint8)}
        ).dequantize()

    def _with_width(self, width: int) -> Layout:
        shape = (width if axis in self.layout.summed_axes else size for axis, size in enumerate(self.layout.shape))
        return replace(self.layout, shape=tuple(shape))
