"""Everything that a model keeps between calls, apart from its parameters: what a call changed, and the way back."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .holders import Contents, contents, is_identical, reachable, refill, version_of
from .inputs import tensors_in
from .parameters import WriteGuard
from .torchscript import is_scripted, paused

_ATOMS = frozenset([bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size])
_LARGE = 2**16  # elements


class _Change(IntEnum):
    NONE = 0
    TENSOR = 1  # other numbers in a tensor of the same shape
    PYTHON = 2  # anything else, such as a flag, a counter or a longer list


@dataclass
class Changes:
    modules: set[str] = field(default_factory=set)  # whose state changed in any way
    in_python: set[str] = field(default_factory=set)  # those where more changed than the numbers in tensors
    tensors: list[Tensor] = field(default_factory=list)  # that were stored, or written to


class _SavedHolder(NamedTuple):
    holder: object
    contents: Contents

    def change(self, stored: list[Tensor]) -> _Change:
        now = contents(self.holder)
        if is_identical(now, self.contents):
            return _Change.NONE
        stored += tensors_in([item for key, item in now.items() if item is not self.contents.get(key)])
        return _difference_within(self.contents, now, set())

    def restore(self) -> None:
        if not is_identical(contents(self.holder), self.contents):
            refill(self.holder, self.contents)


class _SavedTensor:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._memory, self._numbers = tensor, tensor.data, tensor.data.clone()
        self._version = version_of(tensor)

    def change(self, stored: list[Tensor]) -> _Change:
        # A write that happens to change nothing still shows in the version.
        if version_of(self._tensor) == self._version and self._is_intact():
            return _Change.NONE
        stored.append(self._tensor)
        return _Change.TENSOR if self._tensor.shape == self._numbers.shape else _Change.PYTHON

    def restore(self) -> None:
        if not self._is_intact():
            with torch.inference_mode(self._memory.is_inference()):
                self._tensor.data = self._memory.copy_(self._numbers)

    def _is_intact(self) -> bool:
        return self._tensor.dtype == self._numbers.dtype and torch.equal(self._tensor, self._numbers)


class _GuardedTensor:
    """A large tensor, such as an offloaded weight. The guard copies it if need be, and puts it back."""

    def __init__(self, tensor: Tensor, guard: WriteGuard) -> None:
        self._tensor, self._guard = tensor, guard
        guard.watch(tensor)

    def change(self, stored: list[Tensor]) -> _Change:
        if not self._guard.has_saved(self._tensor):
            return _Change.NONE
        stored.append(self._tensor)
        return _Change.TENSOR

    def restore(self) -> None:
        pass


class _SavedArray(NamedTuple):
    array: np.ndarray
    numbers: np.ndarray

    def change(self, stored: list[Tensor]) -> _Change:
        return _Change.NONE if self.array.tobytes() == self.numbers.tobytes() else _Change.PYTHON

    def restore(self) -> None:
        if self.change([]):
            self.array[...] = self.numbers


class _SavedGenerator(NamedTuple):
    generator: torch.Generator
    state: Tensor

    def change(self, stored: list[Tensor]) -> _Change:
        return _Change.NONE  # no proof relies on random numbers

    def restore(self) -> None:
        self.generator.set_state(self.state)


_Saved = _SavedHolder | _SavedTensor | _GuardedTensor | _SavedArray | _SavedGenerator


class State:
    """A model's state at one moment, however deep in containers, objects, classes or closures it lies."""

    def __init__(self, model: nn.Module, guard: WriteGuard | None = None) -> None:
        self._names = {id(module): name for name, module in model.named_modules()}
        self._saved: dict[int, _Saved] = {}
        self._links: list[tuple[int, int]] = []  # the ids of an object and of one that holds it
        buffers = set(map(id, model.buffers()))  # kernels update these in ways that no guard sees
        pending: list[object] = list(model.modules())
        while pending:
            item = pending.pop()
            if id(item) in self._saved or not (saved := _save(item, None if id(item) in buffers else guard)):
                continue
            self._saved[id(item)] = saved
            if not isinstance(saved, _SavedHolder):
                continue
            for part in reachable(item, saved.contents):
                if not _is_constant(part) and id(part) not in self._names:
                    self._links.append((id(part), id(item)))
                    pending.append(part)

    def holds(self, tensor: Tensor) -> bool:
        return id(tensor) in self._saved

    def changes(self) -> Changes:
        found = Changes()
        with _unrecorded():
            for key, saved in self._saved.items():
                if change := saved.change(found.tensors):
                    owners = self._owners(key)
                    found.modules |= owners
                    found.in_python |= owners if change is _Change.PYTHON else set()
        return found

    def restore(self) -> None:
        for saved in self._saved.values():
            saved.restore()

    @cached_property
    def _held_by(self) -> dict[int, list[int]]:
        """Built late, since most calls change nothing."""
        holders = defaultdict(list)
        for part, holder in self._links:
            holders[part].append(holder)
        return holders

    def _owners(self, key: int) -> set[str]:
        """The modules that can reach this object."""
        seen, pending = {key}, [key]
        while pending:
            holders = set(self._held_by.get(pending.pop(), ())) - seen
            seen |= holders
            pending += holders
        return {self._names[each] for each in seen if each in self._names}


def _is_constant(item: object) -> bool:
    return type(item) in _ATOMS or (type(item) is tuple and _ATOMS.issuperset(map(type, item)))


def _save(item: object, guard: WriteGuard | None) -> _Saved | None:
    if isinstance(item, Tensor):
        if not _is_writable(item):
            return None
        return _GuardedTensor(item, guard) if guard and item.numel() > _LARGE else _SavedTensor(item)
    if isinstance(item, np.ndarray):
        return _SavedArray(item, item.copy()) if item.flags.writeable and not isinstance(item, np.memmap) else None
    if isinstance(item, torch.Generator):
        return _SavedGenerator(item, item.get_state())
    return None if is_scripted(item) else _SavedHolder(item, contents(item))


@contextmanager
def _unrecorded() -> Iterator[None]:
    with paused(), torch._C._DisableTorchDispatch():
        yield


def _is_writable(tensor: Tensor) -> bool:
    """An expanded tensor is not, and a copy of it could be huge."""
    if type(tensor) is not Tensor or tensor.is_meta or tensor.layout is not torch.strided:
        return False
    return all(stride or size < 2 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def _difference_within(old: Contents, new: Contents, seen: set[int]) -> _Change:
    if old.keys() != new.keys():
        return _Change.PYTHON
    return max((_difference(item, new[key], seen) for key, item in old.items()), default=_Change.NONE)


def _difference(old: object, new: object, seen: set[int]) -> _Change:
    if old is new or id(new) in seen:
        return _Change.NONE
    if type(old) is not type(new) or isinstance(new, np.ndarray | np.generic):
        return _Change.PYTHON
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return _Change.TENSOR if old.shape == new.shape else _Change.PYTHON
    before, after = contents(old), contents(new)
    if before or after:
        return _difference_within(before, after, seen | {id(new)})
    return _Change.NONE if old == new else _Change.PYTHON
