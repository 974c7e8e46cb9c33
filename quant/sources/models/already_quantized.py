"""Checkpoints whose weights are already quantized. Read as they are, their codes would pass for weights."""

from collections.abc import Iterable, Mapping
from math import ceil
from typing import Any, NoReturn

import torch
from torch import Tensor

from analyzer import QuantplanError
from analyzer.errors import listed

from .shards import SavedTensors, Some

_PLAIN = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64, torch.bool)
_CODES = (torch.int8, torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
_SCALES = ("_scale", "_scale_inv")  # after the weight's name. Codes are multiplied by either.
_OF_ACTIVATIONS = ("input_scale", "input_zero_point", "output_scale", "k_scale", "v_scale")
_BESIDE_A_WEIGHT = ("bias", *_OF_ACTIVATIONS)


def is_coded(tensor: Tensor) -> bool:
    return tensor.dtype not in _PLAIN


def coded_weights(saved: SavedTensors) -> list[str]:
    """Other tensors of integers, such as masks, are no sign of quantization."""
    return [
        name
        for name, tensor in saved.outline.items()
        if is_coded(tensor) and (tensor.is_floating_point() or "weight" in name.rpartition(".")[2])
    ]


def refuse(origin: object, names: Iterable[str]) -> NoReturn:
    raise QuantplanError(
        f"{origin} is already quantized, in a form that quantplan cannot decode ({listed(names, 2)}). "
        "Give the float model that it was made from."
    )


class Decoded:
    """A checkpoint in which each weight of 8-bit codes is multiplied by its scales. Any other coding is refused."""

    def __init__(self, saved: SavedTensors, origin: object, settings: Mapping[str, Any] | None = None) -> None:
        self._saved, self._origin = saved, origin
        self._block = _block_size(settings or {})
        self._by_module: dict[str, list[str]] = {}
        for name in saved.outline:
            self._by_module.setdefault(name.rpartition(".")[0], []).append(name)
        self.scales = {name: self._scale_of(name) for name in coded_weights(saved)}
        used = set(self.scales.values())
        self.outline = {
            name: tensor.float() if name in self.scales else tensor
            for name, tensor in saved.outline.items()
            if name not in used
        }

    def read(self, name: str) -> Tensor:
        tensor = self._saved.read(name)
        if name not in self.scales:
            return tensor
        return tensor.float() * self._spread(self._saved.read(self.scales[name]).float(), name)

    def in_float(self, names: Iterable[str], dtype: torch.dtype) -> SavedTensors:
        """These tensors as a float model of that type has them, so without the scales of activations."""
        kept = [name for name in names if not (self.scales and name.endswith(_OF_ACTIVATIONS))]
        return Some(self, {name: self.outline[name].to(dtype if name in self.scales else None) for name in kept})

    def _scale_of(self, name: str) -> str:
        """Anything else in the weight's module, such as a zero point, may change what the codes mean."""
        outline = self._saved.outline
        beside = self._by_module[name.rpartition(".")[0]]
        others = [each for each in beside if each != name and each.rpartition(".")[2] not in _BESIDE_A_WEIGHT]
        only_a_scale = len(others) == 1 and others[0].removeprefix(name) in _SCALES
        if not (only_a_scale and outline[name].dtype in _CODES and outline[others[0]].is_floating_point()):
            refuse(self._origin, [name, *others])
        if is_coded(outline[others[0]]):
            refuse(self._origin, others)
        self._spread(outline[others[0]], name)  # refuses a shape that does not fit, before anything is read
        return others[0]

    def _spread(self, scale: Tensor, name: str) -> Tensor:
        """Scales for the whole tensor, for each row, for groups in a row or for blocks, as one per weight."""
        shape = self._saved.outline[name].shape
        if scale.numel() == 1:
            return scale.reshape(())
        if len(shape) == 2 and scale.shape in (shape[:1], (shape[0], 1)):
            return scale.reshape(-1, 1)
        if len(shape) == 2 == scale.ndim:
            rows, columns = self._block or (shape[0] // len(scale) or 1, shape[1] // scale.shape[1] or 1)
            if scale.shape == (ceil(shape[0] / rows), ceil(shape[1] / columns)):
                return scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: shape[0], : shape[1]]
        refuse(self._origin, [name])


def _block_size(settings: Mapping[str, Any]) -> list[int] | None:
    """The last block of a row may be a partial one, so the shapes alone do not always tell."""
    groups = (settings.get("config_groups") or {}).values()
    sizes = [
        settings.get("weight_block_size"),
        *((each.get("weights") or {}).get("block_structure") for each in groups),
    ]
    return next(filter(None, sizes), None)
