"""The eager front end: records the ops of one real run as they are dispatched."""

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from ..ir import ops
from ..ir.graph import Graph, ModuleCall, Value
from .graph_builder import Place
from .inputs import Arguments, tensors_in
from .parameters import storage_of
from .run import Run, meta_of
from .schemas import Signature, signature
from .sources import source_line
from .torchscript import unoptimized

_TO_NUMBER = ops.names("item _local_scalar_dense")
_PLAIN = (int, float, bool, str, type(None))


def record(run: Run, for_blocks: bool = False) -> Graph:
    recorder = _Recorder(run, for_blocks)
    # Under inference mode, linear, convolution and attention arrive whole.
    with torch.inference_mode(), recorder:
        results = run.execute(recorder)
    end = Place("", 0, "")
    outputs, kept = ([recorder.value(tensor, end) for tensor in tensors] for tensors in (results, run.kept))
    return run.finish("eager", outputs, kept, [call for _, call in sorted(recorder.finished.items())])


class _Stored(NamedTuple):
    storage: StorageWeakRef  # keeps its address from being used again, but not its data from being freed
    value: Value
    layout: object


class _Recorder(TorchDispatchMode):
    def __init__(self, run: Run, for_blocks: bool) -> None:
        super().__init__()
        self._run, self._for_blocks = run, for_blocks
        self._calls = [0]
        self.finished = {0: ModuleCall("", 0, ())}
        self._signatures: dict[Any, Signature] = {}
        # Weak, so that activations are freed as usual. The reference tells a reused id from the old one.
        self._values = {id(tensor): (weakref.ref(tensor), value) for tensor, value in run.sources}
        self._latest_in_storage: dict[int, _Stored] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch wraps every dispatch, and imports its compiler to do so

    def enter(self, call: int) -> None:
        self._calls.append(call)

    def leave(self, result: object, arguments: object) -> None:
        call = self._calls.pop()
        returned = tuple(self._latest(result))
        left = tuple(filter(None, self._latest(arguments))) if self._for_blocks else ()
        self.finished[call] = ModuleCall(self._run.scopes[call], self._calls[-1], returned, left)

    def _latest(self, item: object) -> list[Value | None]:
        return [value and self._run.builder.latest(value) for value in map(self._known, tensors_in(item))]

    def call_scripted(self, name: str, forward: Callable[..., Any], arguments: Arguments) -> Any:
        with unoptimized():
            return arguments(forward)

    def _known(self, tensor: Tensor) -> Value | None:
        known = self._values.get(id(tensor))
        return known[1] if known and known[0]() is tensor else None

    def value(self, tensor: Tensor, place: Place) -> Value:
        if known := self._run.swapped_in(tensor) or self._known(tensor):
            return known
        value = self._alias(tensor, place) or self._run.constant(tensor, place)
        self._values[id(tensor)] = weakref.ref(tensor), value
        return value

    def _alias(self, tensor: Tensor, place: Place) -> Value | None:
        """`nn.Parameter(x)` and `x.as_subclass(...)` make a new tensor on x's memory, and no op shows it."""
        base = self._latest_in_storage.get(storage_of(tensor))
        if base is None:
            return None
        builder = self._run.builder
        op, args = (
            ("detach", {"self": base.value})
            if base.layout == _layout(tensor)
            else (ops.UNKNOWN, {"inputs": [base.value]})
        )
        (alias,) = builder.emit(op, args, [meta_of(tensor)], place)
        builder.share([alias], [base.value])
        return alias

    def _remember(self, tensor: Tensor, value: Value) -> None:
        self._values[id(tensor)] = weakref.ref(tensor), value
        if tensor.layout is torch.strided and not tensor.is_nested:
            storage = StorageWeakRef(tensor.untyped_storage())
            self._latest_in_storage[storage.cdata] = _Stored(storage, value, _layout(tensor))

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        run, call = self._run, self._calls[-1]
        if op not in self._signatures:
            self._signatures[op] = signature(str(op._schema))
        known = self._signatures[op]
        place = Place(run.scopes[call], call, source_line(_frames()))
        with torch._C.DisableTorchFunction():
            tensors: list[Tensor] = []
            operands = known.defaults.copy()
            for name, arg in (*zip(known.names, args, strict=False), *kwargs.items()):
                operands[name] = arg if type(arg) in _PLAIN else self._operand(arg, place, tensors)
            result = run.stand_ins.run(op, args, kwargs, tensors) if run.stand_ins.active else op(*args, **kwargs)
            if known.op in _TO_NUMBER and not run.hiding:
                # torch itself reads a tensor that is passed where it wants a number.
                run.builder.emit(ops.ESCAPE, {"self": operands["self"], "how": "number"}, [((), "float32")], place)
            results = tensors_in(result)
            if results or known.written:
                outputs = run.builder.add(known, operands, [meta_of(tensor) for tensor in results], place)
                for tensor, value in zip(results, outputs, strict=True):
                    self._remember(tensor, value)
        return result

    def _operand(self, arg: Any, place: Place, tensors: list[Tensor]) -> Any:
        if isinstance(arg, Tensor):
            tensors.append(arg)
            return self.value(arg, place)
        if isinstance(arg, list | tuple):
            return [item if type(item) in _PLAIN else self._operand(item, place, tensors) for item in arg]
        return str(arg)


def _layout(tensor: Tensor) -> object:
    return tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _frames() -> Iterator[tuple[str, int, str]]:
    frame: Any = sys._getframe(3)
    while frame:
        code = frame.f_code
        yield code.co_filename, frame.f_lineno, code.co_name
        frame = frame.f_back
