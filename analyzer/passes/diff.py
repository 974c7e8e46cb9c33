"""What changed between two graphs of one model."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from ..ir.graph import Graph, Node, Value

_MAX_LINES = 12  # of each kind


@dataclass(frozen=True, repr=False)
class GraphDiff:
    removed: tuple[Node, ...]
    added: tuple[Node, ...]
    changed: tuple[tuple[Node, Node], ...]  # one op in one module, with other settings, shapes or operands
    unchanged: int

    def __bool__(self) -> bool:
        return bool(self.removed or self.added or self.changed)

    @property
    def counts(self) -> dict[str, int]:
        """How many more nodes each op has now."""
        counts = Counter(node.op for node in self.added)
        counts.subtract(node.op for node in self.removed)
        return {op: count for op, count in counts.items() if count}

    def __str__(self) -> str:
        if not self:
            return f"no change in {self.unchanged} nodes"
        lines = [
            f"{len(self.removed)} removed, {len(self.added)} added, {len(self.changed)} changed, "
            f"{self.unchanged} unchanged"
        ]
        for sign, nodes in (("-", self.removed), ("+", self.added), ("~", [new for _, new in self.changed])):
            places = defaultdict(list)
            for node in nodes:
                places[node.op].append(node.scope or "the model")
            for op, scopes in list(places.items())[:_MAX_LINES]:
                first, *others = dict.fromkeys(scopes)
                lines.append(f"{sign} {len(scopes)} {op} in {first}" + f" and {len(others)} more" * bool(others))
            if len(places) > _MAX_LINES:
                lines.append(f"{sign} {len(places) - _MAX_LINES} other ops")
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from ..draw.notebook import table_html

        kinds = {"removed": self.removed, "added": self.added, "changed": [new for _, new in self.changed]}
        rows = [(kind, node.op, node.scope) for kind, nodes in kinds.items() for node in nodes]
        return table_html([str(self).partition("\n")[0]], ("change", "op", "module"), rows)


def diff_graphs(before: Graph, after: Graph) -> GraphDiff:
    """Pairs nodes by module and op, in order. Those that are alike in all else are paired first."""
    alike = _paired(before, after, _signature)
    taken = set(alike.values())
    differing = _paired(
        (node for node in before if node not in alike),
        (node for node in after if node not in taken),
        lambda node: (node.scope, node.op),
    )
    pairs = alike | differing
    taken.update(differing.values())

    def is_rewired(old: Node) -> bool:
        # Beside a removed or added node an edge has to move, which is no news.
        sources = ((a.producer, b.producer) for a, b in zip(old.inputs, pairs[old].inputs, strict=False))
        return any(a in pairs and b in taken and pairs[a] is not b for a, b in sources)

    changed = tuple((old, pairs[old]) for old in before if old in differing or (old in alike and is_rewired(old)))
    return GraphDiff(
        removed=tuple(node for node in before if node not in pairs),
        added=tuple(node for node in after if node not in taken),
        changed=changed,
        unchanged=len(pairs) - len(changed),
    )


def _paired(old: Iterable[Node], new: Iterable[Node], key: Callable[[Node], Hashable]) -> dict[Node, Node]:
    waiting: dict[Hashable, deque[Node]] = defaultdict(deque)
    for node in new:
        waiting[key(node)].append(node)
    return {node: twins.popleft() for node in old if (twins := waiting[key(node)])}


def _signature(node: Node) -> Hashable:
    return node.scope, node.op, _described(list(node.args.values())), _described(list(node.outputs))


def _described(arg: Any) -> Hashable:
    if isinstance(arg, list):
        return tuple(map(_described, arg))
    if isinstance(arg, Value):
        return arg.shape, arg.dtype, arg.name if arg.origin in ("parameter", "buffer") else None
    return repr(arg)
