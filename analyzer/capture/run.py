"""One watched run of a model. The front ends differ only in how they record its ops."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from traceback import walk_tb
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..draw.notebook import graph_html
from ..errors import QuantplanError, brief
from ..ir import ops
from ..ir.graph import Graph, ModuleCall, Slot, Value
from .builder import Builder, Meta, Place
from .inputs import Arguments, map_tensors, tensors_in
from .isolation import base_names, class_name, quiet_and_seeded, scratch, stored_tensors
from .normalise import normalise
from .opaque import Opaque
from .torchscript import is_scripted
from .watcher import Watcher
from .weightless import StandIns

# Marker ops. Both front ends record them like any other, which puts what we see into their records.
_MARKERS = torch.library.Library("quantplan", "FRAGMENT")
_MARKERS.define("escape(Tensor self, str how) -> Tensor")
_MARKERS.define("opaque(Tensor[] inputs, Tensor[] results, int tag) -> Tensor[]")
_MARKERS.impl("escape", lambda tensor, how: torch.empty(()), "CompositeExplicitAutograd")
_MARKERS.impl("opaque", lambda inputs, results, tag: [t.clone() for t in results], "CompositeExplicitAutograd")
for _name in ops.CELLS:  # the tracer takes torch's own apart, but not these twins
    _cell = getattr(torch.ops.aten, _name).default
    _MARKERS.define(str(_cell._schema).removeprefix("aten::"))
    _MARKERS.impl(_name, _cell, "CompositeExplicitAutograd")


class ModelError(Exception):
    """The model's own code raised. The message is that exception in one line."""


class FrontEnd(Protocol):
    def enter(self, call: int) -> None: ...

    def leave(self, result: object) -> None: ...

    def call_scripted(self, name: str, forward: Callable[..., Any], arguments: Arguments) -> Any: ...


def meta_of(tensor: Tensor) -> Meta:
    return tuple(tensor.shape), str(tensor.dtype)[len("torch.") :]


class Run:
    def __init__(self, model: nn.Module, arguments: Arguments, opaque: Sequence[Opaque]) -> None:
        self.model, self.arguments, self.opaque = model, arguments, opaque
        self.builder = Builder()
        self.scopes = [""]  # the module of each call, by the call's number
        self.kept: list[Tensor] = []  # results that must stay in the graph, though the model may drop them
        self.written: list[Tensor] = []
        self.hiding = 0  # above zero inside something opaque
        self.stand_ins = StandIns()
        self.sources: list[tuple[Tensor, Value]] = []  # inputs, then parameters and buffers
        self._slots: dict[Value, tuple[Slot, ...]] = {}
        self.modules: dict[str, nn.Module] = {}
        self._backups: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._by_storage: dict[int, list[Tensor]] = {}

    @contextmanager
    def isolated(self) -> Iterator["Run"]:
        with quiet_and_seeded(self.model), torch.no_grad(), scratch(self.model) as self.model:
            self.arguments = self.arguments.for_model(self.model)
            self.modules = dict(self.model.named_modules())
            with torch.inference_mode():  # as the results that stand in for their views will be
                self.stand_ins.install(self.modules.values())
            self._name_sources()
            try:
                yield self
            finally:
                for parameter, data, content in self._backups.values():
                    parameter.data = data.copy_(content)

    def execute(self, front_end: FrontEnd) -> list[Tensor]:
        """Runs the model, and returns the tensors in its result."""
        for name, module in self.modules.items():
            if hasattr(module, "forward"):  # a scripted container has none
                module.__dict__["forward"] = self._announcing(name, module, front_end)
        functions = {
            o.target: tag for tag, o in enumerate(self.opaque) if not o.is_op and not isinstance(o.target, type)
        }
        held = stored_tensors(self.modules.values())
        try:
            with Watcher(self, functions):
                results = tensors_in(self.arguments(self.model))
        except QuantplanError:
            raise
        except Exception as error:
            if any("_higher_order_ops" in frame.f_code.co_filename for frame, _ in walk_tb(error.__traceback__)):
                raise QuantplanError(
                    "The model uses torch.cond or another higher-order operator, whose inside cannot be captured. "
                    "Write that part with Python's own control flow."
                ) from error
            raise ModelError(brief(error)) from error
        for attribute, tensor in stored_tensors(self.modules.values()).items():
            if attribute not in held:
                self.escape(tensor, "state")
        return results

    def finish(self, frontend: str, outputs: list[Value], kept: list[Value], calls: Sequence[ModuleCall] = ()) -> Graph:
        outputs = self.builder.read(outputs, Place("", 0, ""))
        nodes, results, calls = normalise(self.builder, outputs, kept, self.opaque, calls)
        classes = {name: class_name(module) for name, module in self.modules.items()}
        examples = {cls: self.modules[name] for name, cls in classes.items()}
        met = {node.op for node in nodes if node.declared}
        return Graph(
            nodes=nodes,
            inputs=tuple(value for _, value in self.sources if value.origin == "input"),
            outputs=results,
            parameters=self._slots,
            modules=classes,
            bases={cls: base_names(module) for cls, module in examples.items()},
            frontend=frontend,
            calls=calls,
            to_html=graph_html,
            writes_parameters=bool(self._backups),
            notes=tuple(f"{o.name} was declared opaque, but never ran." for o in self.opaque if o.name not in met),
        )

    def escape(self, tensor: Tensor, how: str) -> None:
        if how == "memory":
            self.protect(tensor)
        if not self.hiding:
            self.kept.append(torch.ops.quantplan.escape(tensor, how))

    def protect(self, target: Any) -> None:
        """Notes a write to these tensors, and backs up any parameter that it would reach."""
        for tensor in tensors_in(target):
            self.written.append(tensor)
            for parameter in self._by_storage.get(_storage(tensor), ()):
                if id(parameter) not in self._backups:
                    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                        self._backups[id(parameter)] = parameter, parameter.data, parameter.data.clone()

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
        marked = iter(torch.ops.quantplan.opaque([*tensors_in((args, kwargs)), *weights], results, tag))
        return map_tensors(result, lambda _: next(marked))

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
            result = None
            try:
                result = inner(*args, **kwargs)
            finally:
                front_end.leave(result)
            if has_matrix and not self.hiding and isinstance(result, Tensor):
                self.kept.append(result)
            return result

        announce.__wrapped__ = forward  # type: ignore[attr-defined]  # some models read their own signature
        return announce

    def _name_sources(self) -> None:
        named = self.arguments.named_tensors(self.model)
        self.sources += [(tensor, Value(name, *meta_of(tensor), "input")) for name, tensor in named]
        values: dict[int, Value] = {}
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
                        value = values[id(tensor)]
                        self._slots[value] = (*self._slots.get(value, ()), _slot(name, path, key, module))
                        if tensor not in self.stand_ins:
                            self._by_storage.setdefault(_storage(tensor), []).append(tensor)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def _slot(name: str, path: str, key: str, module: nn.Module) -> Slot:
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        path, _, key = f".{path}".rpartition(".parametrizations.")
        path = path[1:]
        return Slot(name, path, path if key == "weight" else f"{path}.{key}".lstrip("."))
    # Pruning and the older weight norms keep `weight_orig` or `weight_v`, and compute `weight` in a hook.
    is_weight = key == "weight" or (key.startswith("weight_") and "weight" in module.__dict__)
    return Slot(name, path, path if is_weight else name)
