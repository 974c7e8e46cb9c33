"""Where both front ends put their ops. Turns writes to shared memory into edges."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..ir import ops
from ..ir.graph import Node, Shape, Value
from .schemas import Signature

Meta = tuple[Shape | None, str | None]


class Place(NamedTuple):
    scope: str
    call: int
    source: str


@dataclass(eq=False)
class _Memory:
    """Values that may share memory, and the writes to it in order."""

    values: list[Value]
    is_public: bool  # something that we do not see, such as NumPy, can write to it at any time
    writes: list[Value] = field(default_factory=list)


class GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.numbers: dict[Value, float] = {}  # constants of one element
        self.uncertain = 0  # above zero inside a scripted branch or loop, where a write may not happen
        self._in_forks: dict[int, set[Value]] = defaultdict(set)  # by the fork's number
        self._memories: dict[Value, _Memory] = {}
        self._writes_seen: dict[Value, int] = {}
        self._successor: dict[Value, Value] = {}
        self._last_export: Node | None = None

    def constant(self, meta: Meta, number: float | None, place: Place) -> Value:
        """A tensor that no op was seen to make."""
        export = self._last_export
        if export and export.call == place.call and meta[0]:
            (value,) = self.emit(ops.FROM_PYTHON, {"self": export.output}, [meta], place)
            self._memory(value).is_public = True
            return value
        value = Value("constant", *meta, "constant")
        if number is not None:
            self.numbers[value] = number
        return value

    def add(self, signature: Signature, args: dict[str, Any], metas: Sequence[Meta], place: Place) -> tuple[Value, ...]:
        """One op. `args` has every operand of the signature, and is used up."""
        if signature.op in (ops.IN_FORK, ops.SAME_MEMORY):
            self._note(signature.op, args)
            return (Value("", *metas[0]),)
        targets = [value for name in signature.written for value in values_in(args[name])]
        viewed = values_in(args[signature.viewed]) if signature.viewed else ()
        for name in signature.unread:
            del args[name]
        args.update(signature.extra)
        outputs = self.emit(signature.op, args, metas, place)
        if viewed:
            self.share(outputs, viewed)
        if signature.op == ops.ESCAPE and args["how"] in ("memory", "unseen"):
            if is_exported := args["how"] == "memory":
                self._last_export = self.nodes[-1]
            self.forget(args["self"], place)
            self._memory(args["self"]).is_public |= is_exported
        for position, target in enumerate(targets):
            if len(outputs) == len(targets):
                self._write(target, outputs[position], whole=not self.uncertain)
                if self._memory(target).is_public and signature.op not in ops.MOVES:
                    self.forget(outputs[position], place)
            else:
                self.forget(target, place, list(values_in(list(args.values()))))
        if signature.op == "set" and (sources := values_in(args.get("source"))):  # its schema shows no view
            self.share((), [*outputs, *sources])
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
        memory = self._memories.get(value)
        if not memory or len(memory.writes) == self._writes_seen.get(value, 0):
            return value
        changed = Value("", value.shape, value.dtype)
        args = {"self": value, "written": memory.writes[self._writes_seen.get(value, 0) :]}
        self.nodes.append(Node(ops.OVERWRITTEN, args, (changed,), *place))
        self._join(changed, memory)
        self._successor[value] = changed
        return changed

    def share(self, views: Iterable[Value], bases: Iterable[Value]) -> None:
        """Notes that `views` may be the memory of any of `bases`."""
        first, *others = (self.latest(base) for base in bases)
        memory = self._memory(first)
        for other in others:
            self._merge(self._memory(other), memory)
        for view in views:
            self._join(view, memory)

    def forget(self, target: Value, place: Place, inputs: Sequence[Value] = ()) -> None:
        """Notes a write of unknown content."""
        unknown = self.emit(ops.UNKNOWN, {"inputs": [target, *inputs]}, [(target.shape, target.dtype)], place)
        self._write(target, unknown[0], whole=False)

    def _write(self, target: Value, result: Value, whole: bool) -> None:
        target = self.latest(target)
        memory = self._memory(target)
        memory.writes.append(result)
        self._join(result, memory)
        if whole:
            self._successor[target] = result

    def latest(self, value: Value) -> Value:
        while value in self._successor:
            value = self._successor[value]
        return value

    def overwritten(self) -> list[Value]:
        """The values whose memory is written to after they are made."""
        memories = self._memories.items()
        return [value for value, memory in memories if len(memory.writes) > self._writes_seen.get(value, 0)]

    def in_fork(self, number: int) -> list[Value]:
        """All that is ever in the memory that a fork touches, since its other side may leave other aliases behind."""
        memories = {self._memory(value) for value in self._in_forks[number]}
        return [value for memory in memories for value in memory.values]

    def _note(self, marker: str, args: dict[str, Any]) -> None:
        tensors = values_in([args["self"], args.get("other")])
        if tensors and marker == ops.SAME_MEMORY:
            self.share((), tensors)
        elif tensors:
            self._in_forks[args["fork"]].add(tensors[0])

    def _memory(self, value: Value) -> _Memory:
        if value not in self._memories:
            self._memories[value] = _Memory([value], is_public=value.origin in ("constant", "buffer"))
        return self._memories[value]

    def _join(self, value: Value, memory: _Memory) -> None:
        """A new value in this memory, which shows all the writes so far."""
        self._memories[value] = memory
        memory.values.append(value)
        if memory.writes:
            self._writes_seen[value] = len(memory.writes)

    def _merge(self, old: _Memory, new: _Memory) -> None:
        if old is not new:
            new.values += old.values
            new.writes += old.writes
            new.is_public |= old.is_public
            for value in old.values:
                self._memories[value] = new
                self._writes_seen.pop(value, None)


def values_in(arg: Any) -> list[Value]:
    if type(arg) is Value:
        return [arg]
    return [value for item in arg for value in values_in(item)] if type(arg) is list else []
