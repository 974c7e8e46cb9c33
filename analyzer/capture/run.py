"""One watched run of a model. The front ends differ only in how they record its ops."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from traceback import walk_tb
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..draw.notebook import graph_html
from ..errors import QuantplanError, brief, raise_if_out_of_memory
from ..ir.graph import Fork, Graph, ModuleCall, Slot, Value
from .forks import ForkFinder
from .graph_builder import GraphBuilder, Meta, Place
from .inputs import Arguments, map_tensors, tensors_in
from .isolation import base_names, class_name, on_loan, quiet_and_seeded
from .markers import MARKERS
from .normalise import Normalised, normalise
from .opaque import Opaque
from .parameters import ParameterTable, WriteGuard, slot_of
from .state import Changes, State
from .torchscript import is_scripted, paused
from .watcher import Watcher
from .weightless import StandIns


class ModelError(Exception):
    """The model's own code raised. The message is that exception in one line."""


class FrontEnd(Protocol):
    def enter(self, call: int) -> None: ...

    def leave(self, result: object, arguments: object) -> None: ...

    def call_scripted(self, name: str, forward: Callable[..., Any], arguments: Arguments) -> Any: ...


def meta_of(tensor: Tensor) -> Meta:
    return tuple(tensor.shape), str(tensor.dtype)[len("torch.") :]


@contextmanager
def isolated_run(model: nn.Module, example: Arguments, opaque: Sequence[Opaque]) -> Iterator["Run"]:
    """A run that is ready to execute. After the block, the model is as it was."""
    with quiet_and_seeded(model), torch.no_grad(), on_loan(model) as lent:
        guard = WriteGuard(parameter for parameter in lent.parameters() if not parameter.is_meta)
        run = Run(lent, example, opaque, StandIns(), guard)
        try:
            yield run
        finally:
            guard.restore()
            run.state.restore()


class Run:
    def __init__(
        self, model: nn.Module, example: Arguments, opaque: Sequence[Opaque], stand_ins: StandIns, guard: WriteGuard
    ) -> None:
        self.model, self.opaque, self.stand_ins = model, opaque, stand_ins
        self._example, self._guard = example, guard
        self.arguments = example.for_model(model)
        self.modules = dict(model.named_modules())
        with torch.inference_mode():  # as the results that stand in for their views will be
            stand_ins.install(self.modules.values())
        self.state = State(model, guard)
        self.changes = Changes()  # what the run did to that state
        self.is_later_call = False
        self.builder = GraphBuilder()
        self.scopes = [""]  # the module of each call, by the call's number
        self.kept: list[Tensor] = []  # results that must stay in the graph, though the model may drop them
        self.written: list[Tensor] = []
        self.hiding = 0  # above zero inside something opaque
        self.sources: list[tuple[Tensor, Value]] = []  # inputs, then parameters and buffers
        self._slots: dict[Value, tuple[Slot, ...]] = {}
        self._stored: dict[tuple[str, str], Value] = {}  # parameters, by module and attribute
        self._named: dict[int, Value] = {}  # parameters and buffers, by id
        self._swapped_in = WeakIdKeyDictionary()
        self._running = [""]
        self._forks = ForkFinder(lambda: self._running[-1], partial(self.mark, MARKERS.in_fork))
        self._name_sources()

    def again(self) -> "Run":
        """The model's next call, in the state that it has now."""
        later = Run(self.model, self._example, self.opaque, self.stand_ins, self._guard)
        later.is_later_call = True
        return later

    def execute(self, front_end: FrontEnd) -> list[Tensor]:
        """Runs the model, and returns the tensors in its result."""
        functions = {
            o.target: tag for tag, o in enumerate(self.opaque) if not o.is_op and not isinstance(o.target, type)
        }
        try:
            with self._announced(front_end), Watcher(self, functions), self._forks.watching():
                results = tensors_in(self.arguments(self.model))
        except QuantplanError:
            raise
        except Exception as error:
            raise_if_out_of_memory(error)
            if any("_higher_order_ops" in frame.f_code.co_filename for frame, _ in walk_tb(error.__traceback__)):
                raise QuantplanError(
                    "The model uses torch.cond or another higher-order operator, whose inside cannot be captured. "
                    "Write that part with Python's own control flow."
                ) from error
            raise ModelError(brief(error)) from error
        self.changes = self.state.changes()
        for tensor in self.changes.tensors:
            self.escape(tensor, "state")
        return results

    def finish(self, frontend: str, outputs: list[Value], kept: list[Value], calls: Sequence[ModuleCall] = ()) -> Graph:
        outputs = self.builder.read(outputs, Place("", 0, ""))
        final = normalise(self.builder, outputs, kept, self.opaque)
        classes = {name: class_name(module) for name, module in self.modules.items()}
        examples = {cls: self.modules[name] for name, cls in classes.items()}
        met = {node.op for node in final.nodes if node.declared}
        return Graph(
            nodes=final.nodes,
            inputs=tuple(value for _, value in self.sources if value.origin == "input"),
            outputs=tuple(final.values(outputs)),
            parameters=self._slots,
            modules=classes,
            bases={cls: base_names(module) for cls, module in examples.items()},
            frontend=frontend,
            to_html=graph_html,
            calls=tuple(
                call._replace(returned=tuple(map(final.value, call.returned)), left=tuple(final.values(call.left)))
                for call in calls
            ),
            writes_parameters=self._guard.saved_parameters or self.stand_ins.were_written,
            notes=tuple(f"{o.name} was declared opaque, but never ran." for o in self.opaque if o.name not in met),
            forks=tuple(self._passed_forks(final)),
            overwritten=frozenset(final.values(self.builder.overwritten())),
        )

    def swapped_in(self, tensor: Tensor) -> Value | None:
        """The parameter whose place this tensor has taken."""
        return self._swapped_in.get(tensor) if self._swapped_in else None

    def constant(self, tensor: Tensor, place: Place) -> Value:
        """For a tensor that no op was seen to make."""
        if self.is_later_call and self.state.holds(tensor):
            return Value("state", *meta_of(tensor), "buffer")  # the call after may find other numbers in it
        is_number = tensor.dim() == 0 and not tensor.is_meta and not tensor.is_complex()
        return self.builder.constant(meta_of(tensor), tensor.item() if is_number else None, place)

    def mark(self, marker: Callable[..., Tensor], *operands: object) -> None:
        if not self.hiding:
            self.kept.append(marker(*operands))

    def escape(self, tensor: Tensor, how: str) -> None:
        if how == "memory":
            self.protect(tensor)
        self.mark(MARKERS.escape, tensor, how)

    def protect(self, target: Any) -> None:
        """Notes a write to these tensors, and backs up any parameter that it would reach."""
        for tensor in tensors_in(target):
            self.written.append(tensor)
            self._guard.before_write(tensor)
            self.stand_ins.before_write(tensor)

    @contextmanager
    def hidden(self) -> Iterator[None]:
        self.hiding += 1
        try:
            yield
        finally:
            self.hiding -= 1

    def whole(self, tag: int, func: Any, args: Any, kwargs: Any, weights: Sequence[Tensor] = ()) -> Any:
        """Calls something opaque. A marker takes over its results, and leaves the ops inside unread."""
        with self.hidden():
            result = func(*args, **kwargs)
        if self.hiding or not (results := tensors_in(result)):
            return result
        marked = iter(MARKERS.opaque([*tensors_in((args, kwargs)), *weights], results, tag))
        return map_tensors(result, lambda _: next(marked))

    @contextmanager
    def _announced(self, front_end: FrontEnd) -> Iterator[None]:
        """Each module tells us of its calls, and of the parameters that it swaps in."""
        modules = [(name, module) for name, module in self.modules.items() if hasattr(module, "forward")]
        earlier = [(module, vars(module).get("forward")) for _, module in modules]  # a scripted container has none
        for name, module in modules:
            vars(module)["forward"] = self._announcing(name, module, front_end)
            if module._parameters and not is_scripted(module):
                vars(module)["_parameters"] = ParameterTable(module._parameters, partial(self._swap_in, name))
        try:
            yield
        finally:
            for module, forward in earlier:
                del vars(module)["forward"]
                vars(module).update({"forward": forward} if forward else {})

    def _swap_in(self, module: str, name: str, parameter: nn.Parameter) -> None:
        value = self._stored.get((module, name))
        with paused():  # or the tracer would record the sizes
            if value and value.shape == tuple(parameter.shape) and id(parameter) not in self._named:
                self._swapped_in[parameter] = value

    def _passed_forks(self, final: Normalised) -> Iterator[Fork]:
        names = {module: name for name, module in self.modules.items()}
        for number, fork in enumerate(self._forks.passed):
            values = frozenset(final.values(self.builder.in_fork(number)))
            yield Fork(fork.scope, fork.by_input, values, frozenset(names[m] for m in fork.modules if m in names))

    def _announcing(self, name: str, module: nn.Module, front_end: FrontEnd) -> Callable[..., Any]:
        forward = inner = module.forward
        tags = [tag for tag, o in enumerate(self.opaque) if isinstance(o.target, type) and isinstance(module, o.target)]
        if is_scripted(module):
            inner = lambda *args, **kwargs: front_end.call_scripted(name, forward, Arguments(args, kwargs))  # noqa: E731
        elif tags:
            inner = lambda *args, **kwargs: self.whole(tags[-1], forward, args, kwargs, list(module.parameters()))  # noqa: E731
        has_matrix = any(p is not None and p.dim() > 1 for p in module._parameters.values())

        def announce(*args: Any, **kwargs: Any) -> Any:
            front_end.enter(len(self.scopes))
            self.scopes.append(name)
            self._running.append(name)
            result = None
            try:
                result = inner(*args, **kwargs)
            finally:
                self._running.pop()
                front_end.leave(result, (args, kwargs))
            if has_matrix and not self.hiding and isinstance(result, Tensor):
                self.kept.append(result)
            return result

        announce.__wrapped__ = forward  # type: ignore[attr-defined]  # some models read their own signature
        return announce

    def _name_sources(self) -> None:
        named = self.arguments.named_tensors(self.model)
        self.sources += [(tensor, Value(name, *meta_of(tensor), "input")) for name, tensor in named]
        values = self._named
        for path, module in self.modules.items():
            for origin, tensors in (("parameter", module._parameters), ("buffer", module._buffers)):
                for key, tensor in tensors.items():
                    if tensor is None:
                        continue
                    name = f"{path}.{key}" if path else key
                    if id(tensor) not in values:
                        values[id(tensor)] = Value(name, *meta_of(tensor), origin)  # type: ignore[arg-type]
                        self.sources.append((tensor, values[id(tensor)]))
                    if origin == "parameter":
                        value = self._stored[path, key] = values[id(tensor)]
                        self._slots[value] = (*self._slots.get(value, ()), slot_of(name, path, key, module))
