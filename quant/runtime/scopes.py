"""Turns interception on for the length of each call into a prepared model, whichever way the call comes in."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import torch
from torch import nn

from analyzer import QuantplanError

from ..execution.interceptor import Forward
from .interception import PRODUCTS, Frame, Interception
from .quantization import Quantization

_HOOKED_CALL = "_call_impl"  # runs a module's hooks and its forward
_REPLICATE = "_replicate_for_data_parallel"

_RUN: ContextVar[Interception | None] = ContextVar("run", default=None)


def install(quantization: Quantization) -> None:
    model = quantization.model
    for name, module in model.named_modules():
        _wrap(module, name, quantization)
    # A model may loop over its children, so a new one is safe only under a module that has none.
    leaves = (each for each in model.modules() if not each._modules and not hasattr(each, "__len__"))
    next(leaves, model).add_module("quantization", quantization)


@contextmanager
def uninstalled(prepared: nn.Module) -> Iterator[None]:
    """The model runs its own code alone, as capture needs."""
    wrappers = [each for module in prepared.modules() for each in vars(module).values() if isinstance(each, Scoped)]
    try:
        for each in wrappers:
            vars(each.module)[each.method] = each.__wrapped__
        yield
    finally:
        for each in wrappers:
            vars(each.module)[each.method] = each


def _wrap(module: nn.Module, name: str, quantization: Quantization, is_replica: bool = False) -> None:
    methods = ["forward", *_own_methods(type(module))]
    if module._forward_pre_hooks or module._forward_hooks:  # pruning computes the weight in one
        methods.append(_HOOKED_CALL)
    for method in methods:
        vars(module)[method] = Scoped(module, method, name, quantization, is_replica)
    vars(module)[_REPLICATE] = _Replicate(module, name, quantization)


def _own_methods(cls: type) -> list[str]:
    """Those that the model's authors wrote. What torch and transformers give every model computes no layer."""

    def is_library(owner: type) -> bool:
        path = owner.__module__.split(".")
        return path[0] in ("builtins", "torch") or (path[0] == "transformers" and path[1:2] != ["models"])

    inherited = {name for owner in cls.__mro__ if is_library(owner) for name in vars(owner)}
    members = {name: item for owner in reversed(cls.__mro__) for name, item in vars(owner).items()}
    return [
        name
        for name, item in members.items()
        if isinstance(item, FunctionType) and name not in inherited and not name.startswith("__")
    ]


class Scoped(Forward):
    """One method of one module. The outermost one starts a run, so nothing outlives a call."""

    def __init__(self, module: nn.Module, method: str, name: str, quantization: Quantization, is_replica: bool) -> None:
        super().__init__(module, vars(module).get(method), method)
        self.name, self.quantization, self.is_replica = name, quantization, is_replica
        self._starts: list[tuple[str, Counter[str]]] = []  # where a forward has called it: the module, and its counts

    @property
    def __name__(self) -> str:
        return self.method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it cannot follow the interception, so the model runs uncompiled
            return torch.compiler.disable(_call)(self, args, kwargs)
        return _call(self, args, kwargs)

    def enter(self, run: Interception, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.method == "forward":
            frame = Frame(self.name)
        elif self.method == _HOOKED_CALL or run.frames[-1].has_sites:
            self._note_start(run.frames[-1])
            return self.__wrapped__(*args, **kwargs)  # its ops count as its caller's, as they do in the graph
        else:
            frame = self._resumed()
        with run.inside(frame):
            return self.__wrapped__(*args, **kwargs)

    def _note_start(self, frame: Frame) -> None:
        if frame.has_sites and self.quantization.sites:
            start = frame.module, Counter({op: count for op, count in frame.counts.items() if op in PRODUCTS})
            if start not in self._starts[:2]:
                self._starts = [start, *self._starts[:1]]

    def _resumed(self) -> Frame:
        """A product is known by its number within a forward, so a method that runs alone goes on from there."""
        if not self._starts:
            return Frame(self.name, is_forward=False, has_sites=False)
        module, counts = self._starts[0]
        products = (name for site, names in self.quantization.sites.items() if site[0] == module for name in names)
        if len(self._starts) > 1 and any(
            tap.quantizer for name in products for tap in self.quantization.products[name]
        ):
            warnings.warn(
                f"{self.method} runs at several places in {module or 'the model'}. On its own, as under gradient "
                "checkpointing, its activation products get the quantizers of the latest. Make it a module.",
                stacklevel=4,
            )
        return Frame(module, is_forward=False, counts=counts.copy())


def _call(scoped: Scoped, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    run = _RUN.get()
    if run is not None and run.quantization is scoped.quantization:
        return scoped.enter(run, args, kwargs)
    run = Interception(scoped.quantization)
    if scoped.is_replica:
        run.notice(scoped.module, scoped.name)
    token = _RUN.set(run)
    try:
        with run:
            return scoped.enter(run, args, kwargs)
    finally:
        _RUN.reset(token)


class _Replicate(Forward):
    """`nn.DataParallel` copies a module's attributes, and the copied wrappers would run the original."""

    def __init__(self, module: nn.Module, name: str, quantization: Quantization) -> None:
        super().__init__(module, method=_REPLICATE)
        self.name, self.quantization = name, quantization

    def __call__(self) -> nn.Module:  # type: ignore[override]
        replica: nn.Module = self.__wrapped__()
        for method, wrapper in list(vars(replica).items()):
            if isinstance(wrapper, Scoped):
                if wrapper.inner is not None:
                    raise QuantplanError(
                        f"{self.name or 'The model'} has a {method} of its own, as after a transform, which "
                        "nn.DataParallel cannot copy. Use DistributedDataParallel."
                    )
                del vars(replica)[method]
        _wrap(replica, self.name, self.quantization, is_replica=True)
        return replica
