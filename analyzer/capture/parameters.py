"""A model's parameters during a run: their names, those that a module swaps in, and undoing writes to them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..ir.graph import Slot


class ParameterTable(dict[str, Any]):
    """Stands in for a module's `_parameters`. Offloading puts a new parameter there just before each call."""

    def __init__(self, table: dict[str, Any], swapped: Callable[[str, nn.Parameter], None]) -> None:
        super().__init__(table)
        self._swapped = swapped

    def __setitem__(self, name: str, tensor: Any) -> None:
        if isinstance(tensor, nn.Parameter):
            self._swapped(name, tensor)
        super().__setitem__(name, tensor)


class WriteGuard:
    """Copies a tensor only when the model is about to write to it, since weights may be large."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._backups: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._by_storage: dict[int, list[Tensor]] = {}
        for tensor in tensors:
            self.watch(tensor)

    @property
    def saved_parameters(self) -> bool:
        return any(isinstance(tensor, nn.Parameter) for tensor, _, _ in self._backups.values())

    def has_saved(self, tensor: Tensor) -> bool:
        return id(tensor) in self._backups

    def watch(self, tensor: Tensor) -> None:
        self._by_storage.setdefault(storage_of(tensor), []).append(tensor)

    def before_write(self, target: Tensor) -> None:
        for tensor in self._by_storage.get(storage_of(target), ()):
            if id(tensor) not in self._backups:
                with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                    self._backups[id(tensor)] = tensor, tensor.data, tensor.data.clone()

    def restore(self) -> None:
        for tensor, data, content in self._backups.values():
            with torch.inference_mode(data.is_inference()):
                tensor.data = data.copy_(content)


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def slot_of(name: str, path: str, key: str, module: nn.Module) -> Slot:
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        path, _, key = f".{path}".rpartition(".parametrizations.")
        path = path[1:]
        return Slot(name, path, path if key == "weight" else f"{path}.{key}".lstrip("."))
    # Pruning and the older weight norms keep `weight_orig` or `weight_v`, and compute `weight` in a hook.
    is_weight = key == "weight" or (key.startswith("weight_") and "weight" in module.__dict__)
    return Slot(name, path, path if is_weight else name)
