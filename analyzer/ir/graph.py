"""Value, Node and Graph: one run of a model, in execution order. Read-only after capture."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Origin = Literal["input", "parameter", "buffer", "constant", "computed"]
Shape = tuple[int, ...]

_ELEMENT_BYTES = {"64": 8, "32": 4, "16": 2}


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """A tensor. Shape and dtype are None in scripted code, where the example does not show them."""

    name: str
    shape: Shape | None
    dtype: str | None
    origin: Origin = "computed"
    producer: Node | None = None
    users: list[Node] = field(default_factory=list)

    @property
    def numel(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * _ELEMENT_BYTES.get((self.dtype or "")[-2:], 1)

    @property
    def is_integer(self) -> bool:
        return self.dtype is not None and ("int" in self.dtype or self.dtype == "bool")

    def __repr__(self) -> str:
        shape = "?" if self.shape is None else "x".join(map(str, self.shape))
        return f"%{self.name}: {self.dtype or '?'}[{shape}]"


class Declaration(NamedTuple):
    """What the user said of an opaque op."""

    kind: str | None
    low: float
    high: float


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One op. `args` has its operands by ATen schema name: Values, plain data, or lists of them."""

    op: str  # "relu" for aten::relu and aten::relu_; other namespaces stay, as in "torchvision::nms"
    args: dict[str, Any]
    outputs: tuple[Value, ...]
    scope: str  # the module whose forward ran it, as in named_modules()
    call: int  # tells one call of that module from another
    source: str  # "file.py:line"
    inputs: tuple[Value, ...] = ()  # every Value in args
    index: int = 0
    declared: Declaration | None = None
    sliced: bool = False  # an operand came through a slice that is left out, as it took all of the example

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def predecessors(self) -> list[Node]:
        return list(dict.fromkeys(value.producer for value in self.inputs if value.producer))

    @property
    def successors(self) -> list[Node]:
        return list(dict.fromkeys(user for value in self.outputs for user in value.users))

    def __repr__(self) -> str:
        args = ", ".join(f"{key}={_show(arg)}" for key, arg in self.args.items() if arg is not None)
        place = " ".join(filter(None, (self.scope, self.source)))
        return f"{', '.join(map(repr, self.outputs))} = {self.op}({args})  # {place}"


class Slot(NamedTuple):
    """One place where a module holds a parameter. A tied parameter has several."""

    name: str  # as in named_parameters()
    module: str
    layer: str  # the module's name if the parameter makes up its `weight`, or else `name`


class ModuleCall(NamedTuple):
    """One call of a module's forward. Calls are numbered as they start, and `Node.call` holds that number."""

    module: str
    parent: int  # the call that made it
    returned: tuple[Value | None, ...]  # one for each tensor in its result; None where the graph has no such value
    left: tuple[Value, ...] = ()  # what its arguments hold when it returns, if it was captured `for_blocks`


class Fork(NamedTuple):
    """A branch or loop in the model's Python code that another call may take another way."""

    scope: str
    by_input: bool  # tensors' values or sizes decide it; otherwise another argument does, such as an optional one
    values: frozenset[Value]  # that its body can read or write
    modules: frozenset[str]  # that its body can call


class KeptState(NamedTuple):
    """What is known of a model whose call changes its state."""

    later_call: Graph | None  # the same example again; None if the model then fails
    modules: frozenset[str]  # that hold the state
    unsettled: frozenset[str]  # those whose state may steer calls after that one, as a counter can


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    nodes: tuple[Node, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    parameters: Mapping[Value, tuple[Slot, ...]]  # all of the model's, used or not
    modules: Mapping[str, str]  # name -> qualified class name
    bases: Mapping[str, tuple[str, ...]]  # qualified class name -> its own and its base classes' short names
    frontend: str
    notes: tuple[str, ...] = ()  # what the user should know about this capture
    writes_parameters: bool = False  # the run did, and capture undid it
    calls: tuple[ModuleCall, ...] = ()  # by number, from the eager front end alone. Call 0 is the caller's own.
    to_html: Callable[[Graph], str] | None = None  # how it shows itself in Jupyter
    forks: tuple[Fork, ...] = ()
    state: KeptState | None = None
    overwritten: frozenset[Value] = frozenset()  # their memory is written to later, whether or not anything reads that

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    def find(self, *ops: str) -> list[Node]:
        """The nodes that run any of these ops, with or without the `aten::` prefix."""
        wanted = {op.removeprefix("aten::") for op in ops}
        return [node for node in self.nodes if node.op in wanted]

    def module_of(self, node: Node, model: Any) -> Any:
        """The submodule of `model` whose forward ran this node."""
        return dict(model.named_modules())[node.scope]

    def is_scripted(self, module: str) -> bool:
        """A scripted module has lost its Python class, and a run does not show which part of it did what."""
        return "Module" not in self.bases[self.modules[module]]

    def lint(self) -> None:
        """Raise ValueError, naming the node, unless order and edges agree."""
        for index, node in enumerate(self.nodes):
            if node.index != index or any(value.producer is not node for value in node.outputs):
                raise ValueError(f"misplaced node: {node}")
            for value in node.inputs:
                if node not in value.users:
                    raise ValueError(f"{value} does not list its user: {node}")
                if value.producer and value.producer.index >= index:
                    raise ValueError(f"{value} is read before it is made: {node}")

    def __str__(self) -> str:
        body = [*map(repr, self.nodes), f"return {_show(list(self.outputs))}"]
        return "\n  ".join([f"graph({', '.join(map(repr, self.inputs))}):", *body])

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes, captured by {self.frontend}>"

    def _repr_html_(self) -> str | None:
        return self.to_html(self) if self.to_html else None


def _show(arg: Any) -> str:
    if isinstance(arg, list):
        return f"[{', '.join(map(_show, arg))}]"
    return f"%{arg.name}" if isinstance(arg, Value) else repr(arg)
