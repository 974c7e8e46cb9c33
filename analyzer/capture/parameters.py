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


class ParameterGuard:
    """Copies a parameter only when the model is about to write to it, since weights may be large."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.backups: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._by_storage: dict[int, list[Tensor]] = {}
        for parameter in parameters:
            self._by_storage.setdefault(storage_of(parameter), []).append(parameter)

    def before_write(self, tensor: Tensor) -> None:
        for parameter in self._by_storage.get(storage_of(tensor), ()):
            if id(parameter) not in self.backups:
                with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                    self.backups[id(parameter)] = parameter, parameter.data, parameter.data.clone()

    def restore(self) -> None:
        for parameter, data, content in self.backups.values():
            parameter.data = data.copy_(content)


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
