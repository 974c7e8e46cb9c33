"""Reads and refills whatever Python can keep state in: containers, objects, classes, closures and globals."""

import dis
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from operator import is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from .inputs import slot_names

Contents = dict[Any, object]

# The classes, closures and globals of these packages hold registries and settings, and never a model's state.
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "transformers", __name__.partition(".")[0]}
# Hooks are the user's own watchers, and parameters are guarded as they are written.
_NOT_STATE = frozenset(vars(nn.Module())) - {"_buffers", "_modules"}


@dataclass(frozen=True)
class _Globals:
    """The global variables that one function uses."""

    function: FunctionType


def contents(holder: object) -> Contents:
    """What an object holds directly. It is empty for anything that we do not look into."""
    if isinstance(holder, nn.Module):
        return {name: item for name, item in vars(holder).items() if name not in _NOT_STATE}
    if isinstance(holder, dict):
        return dict(holder.items())
    if isinstance(holder, list | tuple | deque):
        return dict(enumerate(holder))
    if isinstance(holder, set):
        return dict.fromkeys(holder)
    if isinstance(holder, CellType):
        with suppress(ValueError):  # its variable has no value yet
            return {"cell_contents": holder.cell_contents}
    if isinstance(holder, _Globals):
        variables = holder.function.__globals__
        return {name: variables[name] for name in _global_names(holder.function.__code__) if name in variables}
    if isinstance(holder, type | FunctionType):
        names = [name for name in vars(holder) if name == "__call__" or not name.startswith("__")]
        return {name: vars(holder)[name] for name in names} if _is_users(holder) else {}
    if _is_plain_object(holder):
        cls: type = type(holder)
        slots = {name: getattr(holder, name) for name in slot_names(cls) if hasattr(holder, name)}
        return getattr(holder, "__dict__", {}) | slots
    return {}


def reachable(holder: object, held: Contents) -> Iterator[object]:
    """What the holder's code can get at: its contents, and the state of its class or of the functions in it."""
    if isinstance(holder, _Globals):  # the code in other files would lead through the whole program
        home = holder.function.__module__
        yield from (item for item in held.values() if not _is_code(item) or getattr(item, "__module__", "") == home)
        return
    yield from held.values()
    if isinstance(holder, MethodType):
        yield from (holder.__self__, holder.__func__)
    elif isinstance(holder, partial):
        yield from (holder.func, holder.args, holder.keywords)
    elif isinstance(holder, staticmethod | classmethod):
        yield holder.__func__
    elif isinstance(holder, FunctionType):
        if _is_users(holder):
            yield from (*(holder.__closure__ or ()), holder.__defaults__, _Globals(holder))
    elif isinstance(holder, type):
        yield from holder.__bases__
    else:
        yield type(holder)


def refill(holder: object, held: Contents) -> None:
    """Makes the holder hold exactly this again. It stays the same object, since others may share it."""
    if isinstance(holder, list | deque):
        holder.clear()
        holder.extend(held.values())
    elif isinstance(holder, dict | set):
        holder.clear()
        holder.update(held)
    elif isinstance(holder, _Globals):
        _assign(holder.function.__globals__, contents(holder), held)
    elif isinstance(holder, nn.Module):
        _assign(vars(holder), contents(holder), held)
    else:
        kind = type if isinstance(holder, type) else object  # their own methods may refuse, or do more
        for name in contents(holder).keys() - held.keys():
            kind.__delattr__(holder, name)  # type: ignore[arg-type, call-arg]
        for name, item in held.items():
            kind.__setattr__(holder, name, item)  # type: ignore[arg-type, call-arg]


def is_identical(one: Contents, other: Contents) -> bool:
    return list(one) == list(other) and all(map(is_, one.values(), other.values()))


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _assign(variables: dict[str, object], now: Contents, wanted: Contents) -> None:
    for name in now.keys() - wanted.keys():
        del variables[name]
    variables.update(wanted)


def _is_users(code: type | FunctionType) -> bool:
    module = code.__globals__.get("__name__") if isinstance(code, FunctionType) else code.__module__
    return str(module).partition(".")[0] not in _LIBRARIES


def _is_code(item: object) -> bool:
    return isinstance(item, type | FunctionType | ModuleType)


def _is_plain_object(item: object) -> bool:
    """Python's own objects, such as loggers, locks and queues, belong to the program around the model."""
    package = type(item).__module__.partition(".")[0]
    is_plain = package not in sys.stdlib_module_names and not isinstance(item, ModuleType)
    return is_plain or isinstance(item, SimpleNamespace)


@cache
def _global_names(code: CodeType) -> frozenset[str]:
    own = {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    return frozenset(own.union(*(_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType))))
