"""Notes on tensors, which do not keep them alive."""

import weakref
from typing import Generic, TypeVar

from torch import Tensor

Label = TypeVar("Label")


class Labels(Generic[Label]):
    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Tensor], Label]] = {}

    def get(self, tensor: object) -> Label | None:
        known = self._known.get(id(tensor))
        return known[1] if known and known[0]() is tensor else None

    def set(self, tensor: Tensor, label: Label) -> None:
        known, key = self._known, id(tensor)
        known[key] = weakref.ref(tensor, lambda _: known.pop(key, None)), label

    def drop(self, tensor: object) -> None:
        self._known.pop(id(tensor), None)

    def carry(self, old: Tensor, new: Tensor) -> None:
        if (label := self.get(old)) is not None:
            self.set(new, label)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of a model has other tensors, so its labels start empty."""
        return Labels, ()
