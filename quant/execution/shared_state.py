"""What a block does besides returning. What it does to its arguments can be done again, and the rest noticed."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import NamedTuple

from torch import Tensor, nn

from analyzer.capture.holders import Contents, contents, is_identical, reachable, refill, version_of

from .interceptor import Forward, is_ours

_PLAIN = (bool, int, float, str, type(None))
_NOT_STATE = (*_PLAIN, type, FunctionType, nn.Module)


@dataclass(frozen=True)
class Spot:
    """The way to something within a call's arguments. Every run makes its own, so only the way stays the same."""

    keys: tuple[object, ...]

    def find(self, arguments: object) -> object:
        for key in self.keys:
            arguments = contents(arguments)[key]
        return arguments


class Effects(NamedTuple):
    refilled: list[tuple[Spot, list[tuple[object, object]]]]  # containers and objects, with all that they then hold
    written: list[tuple[Spot, Tensor]]  # tensors, with the numbers that they then hold

    def repeat(self, arguments: object) -> list[Tensor]:
        """Does the same to another run's arguments. Returns the tensors that it wrote to."""

        def found(item: object) -> object:
            return item.find(arguments) if isinstance(item, Spot) else item

        # All are found first, since refilling a container moves what is in it.
        holders = [(found(spot), {key: found(item) for key, item in held}) for spot, held in self.refilled]
        tensors = [(found(spot), numbers) for spot, numbers in self.written]
        for holder, held in holders:
            refill(holder, held)
        return [tensor.copy_(numbers) for tensor, numbers in tensors if isinstance(tensor, Tensor)]


class ArgumentWatch:
    """Made just before a call."""

    def __init__(self, arguments: object) -> None:
        self._spots: dict[int, Spot] = {}
        self._holders: list[tuple[object, Contents]] = []
        self._tensors: list[tuple[Tensor, int]] = []
        self._note(arguments, ())

    def effects(self) -> Effects:
        written = [(self._spots[id(each)], each) for each, version in self._tensors if version_of(each) != version]
        return Effects(list(self._refilled()), written)

    def _note(self, item: object, keys: tuple[object, ...]) -> None:
        if isinstance(item, _NOT_STATE) or id(item) in self._spots:
            return
        self._spots[id(item)] = Spot(keys)
        if isinstance(item, Tensor):
            self._tensors.append((item, version_of(item)))
            return
        self._holders.append((item, held := contents(item)))
        for key, part in held.items():
            self._note(part, (*keys, key))

    def _refilled(self) -> Iterator[tuple[Spot, list[tuple[object, object]]]]:
        for holder, before in self._holders:
            if not is_identical(now := contents(holder), before):
                yield self._spots[id(holder)], [(key, self._spots.get(id(item), item)) for key, item in now.items()]


class HiddenState:
    """All else that a module can write to: its attributes, and the closures and globals of its code."""

    def __init__(self, module: nn.Module) -> None:
        self._holders: list[tuple[object, Contents]] = []
        self._tensors: list[tuple[Tensor, int]] = []
        seen: dict[int, object] = {}  # it keeps each alive, so that no id is used again
        pending: list[object] = [module]
        while pending:
            item = pending.pop()
            if isinstance(item, _PLAIN) or id(item) in seen:
                continue
            seen[id(item)] = item
            if isinstance(item, Forward):
                pending.append(item.inner)
            elif isinstance(item, Tensor):
                self._tensors.append((item, version_of(item)))
            elif not is_ours(item):
                self._holders.append((item, held := contents(item)))
                pending += reachable(item, held)

    def has_changed(self) -> bool:
        is_written = any(version_of(tensor) != version for tensor, version in self._tensors)
        return is_written or not all(is_identical(contents(holder), before) for holder, before in self._holders)
