"""Where both front ends put their ops. Turns writes to shared memory into edges."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..ir import ops
from ..ir.graph import Node, Shape, Value
from .schemas import Signature

Meta = tuple[Shape | None, str | None]


class Place(NamedTuple):
    scope: str
    call: int
    source: str


class Builder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.numbers: dict[Value, float] = {}  # constants of one element
        self.uncertain = 0  # above zero inside a scripted branch or loop, where a write may not happen
        # Values that may share memory share one list of the writes to it.
        self._writes: dict[Value, list[Value]] = {}
        self._writes_seen: dict[Value, int] = {}
        self._successor: dict[Value, Value] = {}
        self._last_export: Node | None = None

    def constant(self, meta: Meta, number: float | None, place: Place) -> Value:
        """A tensor that no op was seen to make."""
        export = self._last_export
        if export and export.call == place.call and meta[0]:
            return self.emit(ops.FROM_PYTHON, {"self": export.output}, [meta], place)[0]
        value = Value("constant", *meta, "constant")
        if number is not None:
            self.numbers[value] = number
        return value

    def add(self, signature: Signature, args: dict[str, Any], metas: Sequence[Meta], place: Place) -> tuple[Value, ...]:
        """One op. `args` has every operand of the signature, and is used up."""
        targets = [value for name in signature.written for value in values_in(args[name])]
        viewed = values_in(args[signature.viewed]) if signature.viewed else ()
        for name in signature.unread:
            del args[name]
        args.update(signature.extra)
        outputs = self.emit(signature.op, args, metas, place)
        if viewed:
            self.share(outputs, viewed)
        if signature.op == ops.ESCAPE and args["how"] in ("memory", "unseen"):
            self._last_export = self.nodes[-1] if args["how"] == "memory" else self._last_export
            self.forget(args["self"], place)
        for position, target in enumerate(targets):
            if len(outputs) == len(targets):
                self._write(target, outputs[position], whole=not self.uncertain)
            else:
                self.forget(target, place, list(values_in(list(args.values()))))
        if signature.op == "set" and (sources := values_in(args.get("source"))):  # its schema shows no view
            self.share(outputs, sources)
        return outputs

    def emit(self, op: str, args: dict[str, Any], metas: Sequence[Meta], place: Place) -> tuple[Value, ...]:
        if self._writes_seen:
            for name, arg in args.items():
                if type(arg) is Value or type(arg) is list:
                    args[name] = self.read(arg, place)
        outputs = tuple([Value("", shape, dtype) for shape, dtype in metas])
        self.nodes.append(Node(op, args, outputs, *place))
        return outputs

    def read(self, arg: Any, place: Place) -> Any:
        """An operand as it is now, after any writes to it."""
        if type(arg) is list:
            return [self.read(item, place) for item in arg]
        if type(arg) is not Value:
            return arg
        value = self.latest(arg)
        writes = self._writes.get(value)
        if not writes or len(writes) == self._writes_seen.get(value, 0):
            return value
        changed = Value("", value.shape, value.dtype)
        args = {"self": value, "written": writes[self._writes_seen.get(value, 0) :]}
        self.nodes.append(Node(ops.OVERWRITTEN, args, (changed,), *place))
        self._writes[changed], self._writes_seen[changed] = writes, len(writes)
        self._successor[value] = changed
        return changed

    def share(self, views: Iterable[Value], bases: Iterable[Value]) -> None:
        """Notes that `views` may be the memory of any of `bases`."""
        first, *others = (self.latest(base) for base in bases)
        writes = self._writes.setdefault(first, [])
        for other in others:
            self._merge(self._writes.setdefault(other, []), writes)
        for view in views:
            self._writes[view] = writes
            if writes:
                self._writes_seen[view] = len(writes)

    def forget(self, target: Value, place: Place, inputs: Sequence[Value] = ()) -> None:
        """Notes a write of unknown content."""
        unknown = self.emit(ops.UNKNOWN, {"inputs": [target, *inputs]}, [(target.shape, target.dtype)], place)
        self._write(target, unknown[0], whole=False)

    def _write(self, target: Value, result: Value, whole: bool) -> None:
        target = self.latest(target)
        writes = self._writes[result] = self._writes.setdefault(target, [])
        writes.append(result)
        self._writes_seen[result] = len(writes)
        if whole:
            self._successor[target] = result

    def latest(self, value: Value) -> Value:
        while value in self._successor:
            value = self._successor[value]
        return value

    def _merge(self, old: list[Value], new: list[Value]) -> None:
        if old is not new:
            new += old
            for value in [value for value, writes in self._writes.items() if writes is old]:
                self._writes[value] = new
                self._writes_seen.pop(value, None)


def values_in(arg: Any) -> list[Value]:
    if type(arg) is Value:
        return [arg]
    return [value for item in arg for value in values_in(item)] if type(arg) is list else []
