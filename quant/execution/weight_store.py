"""Keeps a model's weights outside it, and puts them in while a block runs."""

import ctypes
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from math import nan

import torch
from torch import Tensor, nn

from analyzer import QuantplanError
from analyzer.errors import brief

from .offloading import offloaded_tensor

Read = Callable[[str], Tensor]  # a parameter or buffer by name, as it is stored


def reader_of(model: nn.Module, read: Read | None = None) -> Read:
    """Reads the tensors that a model has now: from memory, from accelerate, or else by `read`."""
    named = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    held = {name: tensor.detach() for name, tensor in named}

    def reader(name: str) -> Tensor:
        if not held[name].is_meta:
            return held[name]
        tensor = read(name) if read else offloaded_tensor(model, name)
        if tensor is None:
            raise QuantplanError(f"The model has no weights for {name}. Load them first.")
        return tensor

    return reader


def fill(model: nn.Module, read: Read) -> None:
    """Gives a model those of its tensors that are on the meta device."""
    _replace(model, lambda name, tensor: read(name).clone() if tensor.is_meta else tensor)


def holder_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, key = name.rpartition(".")
    return model.get_submodule(path), key


def set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    setattr(*holder_of(model, name), tensor)


def usable_device(device: str | torch.device) -> torch.device:
    try:
        return torch.zeros(1, device=device).add(1).cpu().to(device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise QuantplanError(f"Cannot use the device {str(device)!r} ({brief(error)}). Choose another.") from error


class WeightStore:
    """For a model whose weights stay where they are."""

    def __init__(self, model: nn.Module) -> None:
        self.read = reader_of(model)

    def current(self, name: str) -> Tensor:
        """A weight's values in whatever type and place cost no further read."""
        return self.read(name)

    @contextmanager
    def loaded(self, names: Iterable[str]) -> Iterator[None]:
        yield


class HollowStore(WeightStore):
    """Empties a model that is ours to change. Its parameters keep their shapes, take no memory, and read as NaN.

    A CPU is slow in half precision, so there the model computes in float32.
    """

    def __init__(self, model: nn.Module, read: Read, device: torch.device) -> None:
        self.read, self._device, self._widen = read, device, device.type == "cpu"
        _replace(model, self._emptied)
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._present: set[Tensor] = set()
        for module in model.modules():  # tensors that are plain attributes
            vars(module).update({k: self._placed(v) for k, v in vars(module).items() if _is_real(v)})

    @contextmanager
    def loaded(self, names: Iterable[str]) -> Iterator[None]:
        own = (name for name in names if name in self._parameters)  # not those of quantizers, which came later
        absent = {self._parameters[name]: name for name in own if self._parameters[name] not in self._present}
        try:
            for parameter, name in absent.items():
                parameter.data = self.placed(name)
                self._present.add(parameter)
            yield
        finally:
            for parameter in absent:
                parameter.data = stand_in(parameter.shape, parameter.dtype, parameter.device)
                self._present.discard(parameter)
            release_free_memory()

    def current(self, name: str) -> Tensor:
        parameter = self._parameters[name]
        return parameter.detach() if parameter in self._present else self.read(name)

    def placed(self, name: str) -> Tensor:
        """Read anew, in the type and the place in which the model computes."""
        return self._placed(self.read(name))

    def _emptied(self, name: str, tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter):
            return stand_in(tensor.shape, self._working_type(tensor), self._device)
        return self.placed(name).clone()

    def _placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, self._working_type(tensor))

    def _working_type(self, tensor: Tensor) -> torch.dtype:
        return torch.float32 if self._widen and tensor.dtype in (torch.float16, torch.bfloat16) else tensor.dtype


def stand_in(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """NaN, so that it shows if it is ever used."""
    return torch.full((), nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(shape)


def release_free_memory() -> None:
    """glibc keeps what was freed between long-lived objects, and that would add up over the blocks."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _is_real(item: object) -> bool:
    return isinstance(item, Tensor) and not item.is_meta


def _replace(model: nn.Module, change: Callable[[str, Tensor], Tensor]) -> None:
    """Ties stay. So does a parameter's identity, unless it leaves the meta device, which torch cannot do in place."""
    done: dict[Tensor, Tensor] = {}
    for path, module in model.named_modules():
        for table in (module._parameters, module._buffers):
            for key, old in table.items():
                if old is None:
                    continue
                if old not in done:
                    done[old] = _like(old, change(f"{path}.{key}".lstrip("."), old))
                table[key] = done[old]  # type: ignore[assignment]


def _like(old: Tensor, new: Tensor) -> Tensor:
    if new is old or not isinstance(old, nn.Parameter):
        return new
    if old.is_meta:
        return nn.Parameter(new, old.requires_grad)
    old.data = new
    return old
