"""Sees the torch calls that neither front end can: tensors that leave for Python, and writes to weights."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..ir import ops
from .markers import MARKERS
from .torchscript import is_tracing

_ESCAPES = {
    **dict.fromkeys(("__bool__", "is_nonzero", "__contains__", "equal", "allclose", "__format__"), "branch"),
    **dict.fromkeys(("item", "tolist", "__int__", "__float__", "__index__"), "number"),
    **dict.fromkeys(("numpy", "__array__", "__dlpack__", "storage", "untyped_storage", "__reduce_ex__"), "memory"),
    **dict.fromkeys(("apply_", "map_", "map2_"), "memory"),  # they run a Python function on each element
}
# These return their operand itself at some sizes, and a copy at others.
_SOMETIMES_COPY = ("contiguous", "sum_to_size")
_DATA = Tensor.data
_RENORMALISING = (functional.embedding, functional.embedding_bag)

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class Watched(Protocol):
    """The run that is told of what is seen."""

    def escape(self, tensor: Tensor, how: str) -> None: ...

    def hidden(self) -> AbstractContextManager[None]: ...

    def mark(self, marker: Callable[..., Tensor], *operands: object) -> None: ...

    def protect(self, target: object) -> None: ...

    def whole(self, tag: int, func: object, args: object, kwargs: object) -> object: ...


class Watcher(TorchFunctionMode):
    """Being active at all also keeps torch's fused transformer kernels, which hide their linears, from running."""

    def __init__(self, run: Watched, opaque_functions: Mapping[Any, int]) -> None:
        super().__init__()
        self._run = run
        self._opaque = opaque_functions
        self._handlers: dict[Any, Handler | None] = {}

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func not in self._handlers:
            self._handlers[func] = self._handler_for(func)
        handler = self._handlers[func]
        if kwargs and ("out" in kwargs or kwargs.get("inplace")):
            self._run.protect(kwargs.get("out", args[:1]))
        if kwargs and "memory_format" in kwargs:
            handler = handler or self._maybe_copy
        return (handler or self._call)(func, args, kwargs or {})

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """torch reads a tensor that is passed where it wants a number. The tracer only warns of that."""
        operands = (*args[1:], *kwargs.values()) if is_tracing() else ()
        scalars = [arg for arg in operands if isinstance(arg, Tensor) and not arg.dim() and arg.is_floating_point()]
        if not scalars:
            return func(*args, **kwargs)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = func(*args, **kwargs)
        if any("Converting a tensor" in str(warning.message) for warning in caught):
            for scalar in scalars:
                self._run.escape(scalar, "number")
            if isinstance(result, Tensor):  # it was recorded before the escape, but is made from it
                self._run.escape(result, "unseen")
        return result

    def _handler_for(self, func: Any) -> Handler | None:
        name = getattr(func, "__name__", "")
        if func in self._opaque:
            return lambda func, args, kwargs: self._run.whole(self._opaque[func], func, args, kwargs)
        if getattr(func, "__self__", None) is _DATA:
            # `.data` hides a view from the tracer. `detach` is the same view, in the open.
            return (lambda _, args, kwargs: args[0].detach()) if name == "__get__" else self._rebind
        if name in ops.CELLS and is_tracing():
            return lambda _, args, kwargs: getattr(MARKERS, name)(*args, **kwargs)
        if name in _ESCAPES:
            return self._escape
        if name in _SOMETIMES_COPY:
            return self._maybe_copy
        if name == "__setitem__":
            return self._set_item
        if name.startswith("_foreach_") and name.endswith("_"):
            return self._write_each
        is_in_place_operator = name.startswith("__i") and name != "__invert__"
        writes = is_in_place_operator or (name.endswith("_") and not name.endswith("__"))
        return self._write if writes or func in _RENORMALISING else None

    def _escape(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        how = _ESCAPES[func.__name__]
        for tensor in args:
            if isinstance(tensor, Tensor):
                self._run.escape(tensor, "branch" if how == "number" and tensor.dtype is torch.bool else how)
        with self._run.hidden():
            return func(*args, **kwargs)

    def _write(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func not in _RENORMALISING:
            self._run.protect(args[:1] or kwargs)
        elif kwargs.get("max_norm") is not None:
            self._run.protect(args[1])
        return self._call(func, args, kwargs)

    def _maybe_copy(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Through a view, a later write to the result counts as one that may or may not reach the operand."""
        return self._call(func, _through_view(args), kwargs)

    def _set_item(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """torch skips a slice that takes everything, though it would leave something of a larger tensor."""
        index = args[1] if isinstance(args[1], tuple) else args[1:2]
        is_sliced = any(isinstance(part, slice) for part in index)
        return self._write(func, _through_view(args) if is_sliced else args, kwargs)

    def _write_each(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An op on lists of tensors is shown as one op for each, as the tracer shows it."""
        method = getattr(Tensor, func.__name__.removeprefix("_foreach_"), None)
        if method is None or len(args) not in (1, 2):
            return self._write(func, args, kwargs)
        for position in range(len(args[0])):
            self._write(method, tuple(arg[position] if isinstance(arg, list | tuple) else arg for arg in args), kwargs)
        return args[0]

    def _rebind(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """`tensor.data = other` is shown as the write that it amounts to."""
        tensor, other = args
        self._run.protect(tensor)
        if torch.Tensor.is_same_size(tensor, other) and tensor.dtype == other.dtype:
            tensor.copy_(other)
            self._run.mark(MARKERS.same_memory, other, tensor)
        else:
            self._run.escape(tensor, "memory")
            self._run.escape(other, "memory")
            func(tensor, other)


def _through_view(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (args[0].detach(), *args[1:]) if args and isinstance(args[0], Tensor) else args
