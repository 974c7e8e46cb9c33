"""TorchScript's lists, tuples and dicts, held as Python's own for as long as their content is certain."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..ir import ops
from ..ir.graph import Value
from .graph_builder import GraphBuilder, Place, values_in

UNINITIALIZED = object()  # the result of a branch that raises


class Containers:
    def __init__(self, builder: GraphBuilder, place: Callable[[], Place]) -> None:
        self._builder, self._place = builder, place
        self.blurred: list[Any] = []  # they changed in a branch or loop, so any item may be at any position

    def is_blurred(self, container: Any) -> bool:
        return any(container is other for other in self.blurred)

    def operand(self, item: Any) -> Any:
        return self.any_item(item) if self.is_blurred(item) else settled(item)

    def either(self, options: list[Any]) -> Any:
        """One object that stands for any of several."""
        first, *others = [option for option in options if option is not UNINITIALIZED] or options
        if all(other is first for other in others):
            return first
        if all(type(each) is list and len(each) == len(first) and not self.is_blurred(each) for each in options):
            return [self.either(list(parts)) for parts in zip(*options, strict=True)]
        return self.any_item([first, *others])

    def any_item(self, container: Any) -> Value:
        options = settled(container if isinstance(container, list | dict) else [container])
        if self._builder.uncertain and self.is_blurred(container):
            options.append(None)  # it may hold what a later round of a loop adds
        return self._standing_for(options, ops.EITHER, "options")

    def unknown(self, start: Any) -> Value:
        """Anything that rounds of a loop may make of `start`."""
        return self._standing_for(values_in(settled([start])), ops.UNKNOWN, "inputs")

    def unpack(self, container: Any, count: int) -> list[Any]:
        if isinstance(container, list) and len(container) == count and not self.is_blurred(container):
            return container
        return [self.any_item(container) for _ in range(count)]

    def item(self, container: Any, key: Any) -> Any:
        in_list = isinstance(container, list) and isinstance(key, int) and -len(container) <= key < len(container)
        in_dict = isinstance(container, dict) and key in container
        return container[key] if (in_list or in_dict) and not self.is_blurred(container) else self.any_item(container)

    def change(self, op: str, container: list[Any] | dict[Any, Any], operands: list[Any]) -> None:
        """Any op that writes to a container."""
        is_certain = not self._builder.uncertain
        if is_certain and op == "aten::append" and isinstance(container, list):
            container.append(operands[0])
        elif is_certain and op == "aten::_set_item" and isinstance(operands[0], str | int):
            container[operands[0]] = operands[1]  # type: ignore[index]
        else:
            self.blurred.append(container)
            contents = container if isinstance(container, list) else container.setdefault(object(), [])
            contents += operands[-1:]

    def _standing_for(self, options: list[Any], op: str, name: str) -> Value:
        value = self._builder.emit(op, {name: options}, [(None, None)], self._place())
        if tensors := values_in(options):
            self._builder.share(value, tensors)
        return value[0]


def settled(operand: Any) -> Any:
    """As a node holds it: a snapshot of plain data and Values, with sizes as numbers."""
    if isinstance(operand, list | dict):
        return [settled(item) for item in (operand.values() if isinstance(operand, dict) else operand)]
    if isinstance(operand, Tensor):
        return operand.item()
    return operand if isinstance(operand, Value | int | float | str) else None
