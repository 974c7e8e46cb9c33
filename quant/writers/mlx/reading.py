"""Reads a folder by its own config, in our layout or in that of `mlx_lm.convert`."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from pydantic import ValidationError
from torch import Tensor

from ...plans.specs import WeightSpec
from ...sources.models.repository import read_json
from ...sources.models.shards import Shards, Some
from ..hub_folder import weight_files
from .tensors import Module, Weight


class CannotDecode(Exception):
    """The message says why, and follows "as"."""


class MlxFolder:
    def __init__(self, folder: Path) -> None:
        self._files = Shards(weight_files(folder))
        self._settings = read_json(folder / "config.json").get("quantization") or {}
        self.floats = Some(self._files, {name: x for name, x in self._files.outline.items() if x.dtype != torch.uint32})

    def decoder(self, weight: Weight, modules: Sequence[Module]) -> Callable[[], Tensor] | None:
        """None if the folder does not hold this weight as affine codes of these modules."""
        outline = self._files.outline
        if not (modules and all(f"{each.path}.{part}" in outline for each in modules for part in ("scales", "biases"))):
            return None
        own = self._settings.get(modules[0].path)
        settings = own if isinstance(own, dict) else self._settings
        try:
            spec = WeightSpec(format="affine", **{key: settings.get(key) for key in ("bits", "group_size")})  # type: ignore[arg-type]
        except ValidationError:
            return None
        expected = weight.outline(spec, modules)
        if any(outline[name].shape != each.shape for name, each in expected.items() if name in outline):
            return None
        if expected.keys() <= outline.keys():
            read = weight.saved.reader(self._files, weight.saved.outline(weight.saved.conversions[weight.name]))
            return lambda: weight.decoded(spec, modules, weight.in_rows(read(weight.name)), self._files.read)
        if not all(f"{each.path}.weight" in outline for each in modules):
            return None
        return lambda: weight.decoded(
            spec, modules, weight.joined(modules, "weight", self._files.read), self._files.read
        )
