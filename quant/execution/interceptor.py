"""Meets torch's calls while a model runs, under the names that the graph gives them."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from analyzer.ir import ops

Function = Callable[..., Any]

_ALIASES = {
    **ops.SPELLINGS,
    **dict.fromkeys(ops.names("float half bfloat16 double type cpu cuda"), "to"),
    **dict.fromkeys(ops.names("truediv itruediv idiv"), "div"),
    "T": "numpy_T",
    "getitem": "index",
    "iadd": "add",
    "grouped_mm": "_grouped_mm",
}
_WRITING_OPERATORS = ops.names("__setitem__ __set__ __iadd__ __isub__ __imul__ __itruediv__")
_PROPERTIES_WITH_CONTENT = ops.names("numpy_T mT data")
# Python functions that a mode meets whole, while the graph shows the ops inside them.
_COMPOSITES = ops.names("multi_head_attention_forward normalize local_response_norm interpolate instance_norm")


class Op(NamedTuple):
    name: str  # as the graph spells it; empty if the function reads no tensor's content
    in_place: bool = False  # it writes to its first argument


class Call(NamedTuple):
    """A function with its arguments, about to be called."""

    func: Function
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    @property
    def tensors(self) -> list[Tensor]:
        return list(tensors_among(*self.args, *self.kwargs.values()))

    def replacing(self, new: dict[int, Tensor]) -> "Call":
        """With other tensors at these positions of `tensors`."""
        position = -1

        def replaced(arg: object) -> object:
            nonlocal position
            if not isinstance(arg, Tensor):
                return arg
            position += 1
            return new.get(position, arg)

        def each(arg: Any) -> object:
            return type(arg)(map(replaced, arg)) if type(arg) in (list, tuple) else replaced(arg)

        return Call(self.func, [each(arg) for arg in self.args], {key: each(arg) for key, arg in self.kwargs.items()})


class Interceptor(TorchFunctionMode):
    """The base of every mode that acts at a place in the graph."""

    def intercept(self, op: Op, call: Call) -> Any:
        raise NotImplementedError

    def opens(self, composite: str) -> bool:
        """Whether it wants to meet the ops inside this Python function."""
        raise NotImplementedError

    def __torch_function__(self, func: Function, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        op, call = op_of(func), Call(func, args, kwargs or {})
        if op.name in _COMPOSITES and func is getattr(functional, op.name) and self.opens(op.name):
            with self:
                return _opened(func)(*args, **call.kwargs)
        return self.intercept(op, call) if op.name else call()


class Forward:
    """Takes the place of one of a module's methods. Unlike a closure, it is copied and pickled with the module."""

    def __init__(self, module: nn.Module, inner: Function | None = None, method: str = "forward") -> None:
        self.module, self.method = module, method
        self.inner = inner  # what the module had before, if not its class's method

    @property
    def __wrapped__(self) -> Function:
        """The method that was there. `inspect.signature` follows this, which `generate()` relies on."""
        return self.inner or getattr(type(self.module), self.method).__get__(self.module)

    @property
    def __code__(self) -> Any:
        return getattr(self.__wrapped__, "__code__", None) or self.__call__.__code__  # torch.export reads it

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


def is_ours(item: object) -> bool:
    """Such as a quantizer or an observer, which a model holds but which is no part of it."""
    return type(item).__module__.partition(".")[0] == __name__.partition(".")[0]


@cache
def op_of(func: Function) -> Op:
    name = getattr(getattr(func, "overloadpacket", func), "_qualified_op_name", None) or getattr(func, "__name__", "")
    if name == "__get__":
        name = getattr(getattr(func, "__self__", None), "__name__", "")
        name = _ALIASES.get(name, name)
        return Op(name if name in _PROPERTIES_WITH_CONTENT else "")
    name = name.removeprefix("aten::")
    is_operator = name.startswith("__")
    in_place = name in _WRITING_OPERATORS if is_operator else name.endswith("_")
    name = name.strip("_") if is_operator else name.removesuffix("_")
    if ops.SHAPE_ONLY.get(name) == "self" and not in_place:
        return Op("")
    return Op(_ALIASES.get(name, name), in_place)


def tensors_among(*args: object) -> Iterator[Tensor]:
    for arg in args:
        if isinstance(arg, Tensor):
            yield arg
        elif type(arg) in (list, tuple):
            yield from (each for each in arg if isinstance(each, Tensor))  # type: ignore[attr-defined]


@cache
def _opened(func: FunctionType) -> FunctionType:
    """A private copy of the function that runs its body, instead of handing itself to the mode again."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = {**func.__globals__, **dict.fromkeys(checks, lambda *_: False)}
    twin = FunctionType(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)
    twin.__kwdefaults__ = func.__kwdefaults__
    return twin
