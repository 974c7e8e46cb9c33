"""Finds the forks that a run passes: branches and loops that another input may take another way.

One run shows only one side of each. The other side is code that we never see run, but its source says which
tensors and modules it can touch. Those are marked, so that no proof and no transform counts on knowing their uses.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import FrameType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .fork_syntax import ANY_ITEM, SIZE, ForkSyntax, FunctionSyntax, Guard, Path, read_function
from .inputs import tensors_in

# Their branches pick among ways to compute the same thing.
_TRUSTED = sys.stdlib_module_names | {"torch", "numpy", "transformers", "accelerate", "analyzer", "quant"}

Variables = Mapping[str, object]


@dataclass
class PassedFork:
    scope: str
    by_input: bool  # tensors' values or sizes decide it; otherwise another argument of the function does
    modules: set[nn.Module] = field(default_factory=set)


class ForkFinder:
    """`scope()` names the running module. `mark(tensor, number)` ties a tensor to the fork with that number."""

    def __init__(self, scope: Callable[[], str], mark: Callable[[Tensor, int], None]) -> None:
        self.passed: list[PassedFork] = []
        self._scope, self._mark = scope, mark
        self._importing = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        earlier = sys.gettrace()
        sys.settrace(self._called)
        try:
            yield
        finally:
            sys.settrace(earlier)

    def _called(self, frame: FrameType, event: str, arg: object) -> Any:
        code = frame.f_code
        if self._importing:
            return None
        if code.co_name == "<module>":  # a late import runs much code, and none of it is the model's
            self._importing = True
            return self._imported
        if not _is_model_code(frame.f_globals.get("__name__", "")):
            return None
        syntax = read_function(code, code.co_filename)
        return _FrameWatcher(self, syntax) if syntax.forks else None

    def _imported(self, frame: FrameType, event: str, arg: object) -> Any:
        self._importing = event != "return"
        return self._imported

    def add(self, by_input: bool) -> int:
        self.passed.append(PassedFork(self._scope(), by_input))
        return len(self.passed) - 1

    def expose(self, things: Iterable[object], number: int) -> None:
        for thing in things:
            self.passed[number].modules.update(_modules_in(thing))
            if isinstance(thing, Tensor | list | tuple | dict):
                for tensor in tensors_in(thing):
                    self._mark(tensor, number)


class _FrameWatcher:
    """Marks what a fork touches twice: on the way in, and again on the way out, when it has made its results."""

    def __init__(self, finder: ForkFinder, syntax: FunctionSyntax) -> None:
        self._finder, self._syntax = finder, syntax
        self._inside: dict[ForkSyntax, int | None] = {}  # with each one's number, or None if no input can turn it
        self._returning: list[int] = []  # the forks that could have returned another result

    def __call__(self, frame: FrameType, event: str, result: object) -> "_FrameWatcher":
        here = self._syntax.forks.get(frame.f_lineno, []) if event != "return" else []
        for fork in [fork for fork in self._inside if fork not in here]:
            if (number := self._inside.pop(fork)) is not None:
                skipped = fork.skips or frozenset() if event == "return" else frozenset()
                self._finder.expose(_named(fork.touches | skipped, frame.f_locals), number)
        for fork in here:
            if fork not in self._inside:
                self._inside[fork] = self._enter(fork, frame)
        if event == "return":
            for number in self._returning:
                self._finder.expose([result], number)
        return self

    def _enter(self, fork: ForkSyntax, frame: FrameType) -> int | None:
        variables = frame.f_locals
        by_input = not any(_decides(guard, variables) for guard in fork.guards) and self._varies(fork.asks, variables)
        arguments = frame.f_code.co_varnames[: frame.f_code.co_argcount + frame.f_code.co_kwonlyargcount]
        by_argument = any(not isinstance(variables.get(name), nn.Module) for name in fork.tests.intersection(arguments))
        if not (by_input or by_argument):
            return None
        touched = list(_named(fork.touches, variables))
        if not (by_input or any(map(_modules_in, touched))):
            return None
        number = self._finder.add(by_input)
        self._finder.expose(touched, number)
        if fork.skips is not None:
            self._returning.append(number)
        return number

    def _varies(self, asks: Iterable[Path], variables: Variables) -> bool:
        """Whether the condition reads a tensor, or a number that was worked out from one."""
        pending, seen = list(asks), set(asks)
        while pending:
            path = pending.pop()
            found = list(_named([path], variables))
            is_pieces = path[0] in self._syntax.pieces and bool(tensors_in(found))
            if path == SIZE or is_pieces or any(map(_is_data, found)):
                return True
            if all(map(_is_numbers, found)):
                sources = self._syntax.made_from.get(path[0], set()) - seen
                pending += sources
                seen |= sources
        return False


@cache
def _is_model_code(module: str) -> bool:
    return module.partition(".")[0] not in _TRUSTED or module.startswith("transformers.models.")


def _is_data(thing: object) -> bool:
    return isinstance(thing, Tensor | torch.Size) and not isinstance(thing, nn.Parameter)


def _is_numbers(thing: object) -> bool:
    if isinstance(thing, list | tuple):
        return all(map(_is_numbers, thing))
    return isinstance(thing, int | float | range)


def _decides(guard: Guard, variables: Variables) -> bool:
    for thing in _named([guard.path], variables):
        if guard.tests_none:
            return (thing is None) == guard.decides_if
        is_setting = len(guard.path) > 1 and isinstance(thing, int | float | None)
        return is_setting and bool(thing) == guard.decides_if
    return False


def _named(paths: Iterable[Path], variables: Variables) -> Iterator[object]:
    """The objects that these paths name now. No property or other code of the model is run to find them."""
    for first, *rest in paths:
        things = [variables[first]] if first in variables else []
        for name in rest:
            things = [part for thing in things for part in _parts(thing, name)]
        yield from things


def _parts(thing: object, name: str) -> list[object]:
    if isinstance(thing, Tensor | torch.Size):
        return [thing]
    if name == ANY_ITEM and isinstance(thing, nn.Module):
        return list(thing.children())
    if isinstance(thing, list | tuple | dict):  # an item, or a method such as `append`
        items = thing.values() if isinstance(thing, dict) else thing
        return list(items) if name == ANY_ITEM else [thing]
    own = getattr(thing, "__dict__", {})
    for holder in (own, *(own.get(table, {}) for table in ("_modules", "_parameters", "_buffers"))):
        if name in holder:
            return [holder[name]]
    method = getattr(type(thing), name, None)
    return [MethodType(method, thing)] if isinstance(thing, nn.Module) and callable(method) else []


def _modules_in(thing: object) -> list[nn.Module]:
    """The modules with weights or buffers that code can call, given this thing."""
    if isinstance(thing, MethodType) and isinstance(thing.__self__, nn.Module):
        used = thing.__func__.__code__.co_names if hasattr(thing.__func__, "__code__") else ()
        return [each for name, child in thing.__self__.named_children() if name in used for each in _modules_in(child)]
    if isinstance(thing, nn.ModuleList | nn.ModuleDict):
        return [each for child in thing.children() for each in _modules_in(child)]
    if isinstance(thing, nn.Module) and any(each._parameters or each._buffers for each in thing.modules()):
        return [thing]
    return []
