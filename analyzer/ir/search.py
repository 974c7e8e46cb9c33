"""Depth-first search. Iterative, so a model's depth is no limit."""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from ..errors import QuantplanError
from .graph import Node, Value

Predicate = Callable[[Node], bool]
Direction = Literal["forward", "backward"]


def search(
    start: Node | Value | Iterable[Node | Value],
    direction: Direction = "forward",
    *,
    target: Predicate | None = None,
    stop: Predicate | None = None,
    ignore: Predicate | None = None,
    first_match: bool = False,
    visit: Callable[[Node], object] | None = None,
) -> list[Node]:
    """The nodes after (or before) `start` that `target` accepts, in depth-first order.

    A node that `stop` accepts is examined, but not passed. One that `ignore` accepts is passed
    through unexamined: it neither matches nor stops. With `first_match`, each branch ends at its
    first match. `visit` is called once with every node that is examined.
    """
    if direction not in ("forward", "backward"):
        raise QuantplanError(f"The direction is 'forward' or 'backward', not {direction!r}.")
    starts = [start] if isinstance(start, Node | Value) else list(start)
    stack = [node for item in starts for node in _neighbours(item, direction)][::-1]
    seen: set[Node] = set()
    matches = []
    while stack:
        node = stack.pop()
        if node in seen:
            continue
        seen.add(node)
        if not (ignore and ignore(node)):
            if visit:
                visit(node)
            matched = target is None or target(node)
            if matched:
                matches.append(node)
            if (matched and first_match) or (stop and stop(node)):
                continue
        stack.extend(reversed(_neighbours(node, direction)))
    return matches


def reaches(source: Node, sink: Node) -> bool:
    """Whether data flows from `source` to `sink`."""
    return sink in search(source, stop=lambda node: node.index >= sink.index)


def upstream(value: Value, through: Callable[[Node], Value | None]) -> Iterator[Value]:
    """`value`, then the operand that `through` picks from its producer, and so on until it picks none."""
    current: Value | None = value
    while current:
        yield current
        current = through(current.producer) if current.producer else None


def _neighbours(item: Node | Value, direction: Direction) -> list[Node]:
    if isinstance(item, Node):
        return item.successors if direction == "forward" else item.predecessors
    if direction == "forward":
        return item.users
    return [item.producer] if item.producer else []
