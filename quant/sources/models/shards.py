"""The tensors of a checkpoint, read one at a time."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import _TYPES as _DTYPES
from torch import Tensor

from analyzer import QuantplanError
from analyzer.errors import brief


class SavedTensors(Protocol):
    outline: dict[str, Tensor]  # each tensor's shape and dtype, on the meta device

    def read(self, name: str) -> Tensor: ...


class InMemory:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.outline = {name: tensor.to("meta") for name, tensor in tensors.items()}
        self._tensors = tensors

    def read(self, name: str) -> Tensor:
        return self._tensors[name]


class Some:
    """Those of other tensors that `outline` has, in its types."""

    def __init__(self, saved: SavedTensors, outline: dict[str, Tensor]) -> None:
        self._saved, self.outline = saved, outline

    def read(self, name: str) -> Tensor:
        return self._saved.read(name).to(self.outline[name].dtype)


class Shards:
    """Safetensors files. None is mapped, as a shard may be larger than memory."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.outline: dict[str, Tensor] = {}
        self.files = tuple(paths)
        self._paths: dict[str, Path] = {}
        self._latest = lru_cache(maxsize=1)(_opened)  # opening one parses its whole header
        for path in self.files:
            with _opened(path) as shard:
                for name in shard.offset_keys():
                    stored = shard.get_slice(name)
                    dtype = _DTYPES.get(stored.get_dtype(), torch.uint8)  # what torch has no type for is packed
                    self.outline[name] = torch.empty(stored.get_shape(), dtype=dtype, device="meta")
                    self._paths[name] = path

    def read(self, name: str) -> Tensor:
        return self._latest(self._paths[name]).get_tensor(name)


def _opened(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt", backend="pread")
    except (OSError, SafetensorError) as error:
        raise QuantplanError(f"Cannot read {path} ({brief(error)}). Copy or download it again.") from error
