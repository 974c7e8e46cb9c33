"""Intercepts one functional call inside one module's forward. Nothing outside that module is patched."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from analyzer import Graph, Node
from analyzer.ir import ops

# Called in place of the op, as handler(func, *args, **kwargs). It must survive deepcopy with the model,
# so it is a plain function, a partial, a module or another object; never a closure over part of the model.
Handler = Callable[..., Any]

_SPELLINGS = {**ops.SPELLINGS, **dict.fromkeys(("truediv", "itruediv", "idiv"), "div"), "grouped_mm": "_grouped_mm"}
# Python functions that a mode meets whole, while the graph shows the ops inside them.
_COMPOSITES = ("multi_head_attention_forward", "normalize", "local_response_norm", "interpolate", "instance_norm")


class Site(NamedTuple):
    """The `ordinal`-th `op` that one call of `module` runs itself, not counting its children's."""

    module: str
    op: str  # as the graph spells it
    ordinal: int


def sites_of(graph: Graph, *wanted: str) -> dict[Node, Site]:
    """Where each node with one of these ops runs."""
    counts: Counter[tuple[int, str]] = Counter()
    sites = {}
    for node in graph.find(*wanted):
        if any(value.shape != () for value in node.inputs):
            sites[node] = Site(node.scope, node.op, counts[node.call, node.op])
            counts[node.call, node.op] += 1
    return sites


def intercept(model: nn.Module, site: Site, handler: Handler) -> None:
    """From now on `handler(func, *args, **kwargs)` runs at the site.

    A later handler at the same site runs first, and its `func` leads to the earlier one.
    """
    module = model.get_submodule(site.module)
    key = site.op.rpartition("::")[2], site.ordinal
    current = vars(module).get("forward")
    # A new wrapper each time, so that putting the old attribute back undoes this.
    if isinstance(current, _Intercepted):
        handlers = {**current.handlers, key: (*current.handlers.get(key, ()), handler)}
        module.forward = _Intercepted(module, current.inner, handlers)
    else:
        module.forward = _Intercepted(module, current, {key: (handler,)})


class Forward:
    """Takes the place of one module's `forward`. Unlike a closure, it is copied and pickled with the module."""

    def __init__(self, module: nn.Module, inner: Callable[..., Any] | None = None) -> None:
        self.module = module
        self.inner = inner  # what the module had before, if not its class's method

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The forward that was there. `inspect.signature` follows this, which `generate()` relies on."""
        return self.inner or type(self.module).forward.__get__(self.module)

    @property
    def __code__(self) -> Any:
        return getattr(self.__wrapped__, "__code__", None) or self.__call__.__code__  # torch.export reads it

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


class _Intercepted(Forward):
    def __init__(
        self,
        module: nn.Module,
        inner: Callable[..., Any] | None,
        handlers: Mapping[tuple[str, int], tuple[Handler, ...]],
    ) -> None:
        super().__init__(module, inner)
        self.handlers = handlers
        self.ops = {op for op, _ in handlers}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _Mode(self):
            return self.__wrapped__(*args, **kwargs)


class _Mode(TorchFunctionMode):
    def __init__(self, owner: _Intercepted) -> None:
        super().__init__()
        self._owner = owner
        self._counts: Counter[str] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op = op_name(func)
        if op in _COMPOSITES and func is getattr(functional, op) and self._is_own_call():
            with self:
                return opened(func)(*args, **kwargs)
        if op in self._owner.ops and not _only_scalars(args) and self._is_own_call():
            handlers = self._owner.handlers.get((op, self._counts[op]), ())
            self._counts[op] += 1
            for handler in handlers:
                func = _through(handler, func)
        return func(*args, **kwargs)

    def _is_own_call(self) -> bool:
        """Whether no other module's call lies between the op and the owner's forward."""
        frame: Any = sys._getframe(2)
        while frame:
            code = frame.f_code
            if code.co_name in ("forward", "_call_impl") or code is _Intercepted.__call__.__code__:
                running = frame.f_locals.get("self")
                if isinstance(running, _Intercepted):
                    return running.module is self._owner.module
                # By its children's table, since torch.export runs a proxy of each module.
                if isinstance(running, nn.Module) and running._modules is not self._owner.module._modules:
                    return False
            frame = frame.f_back
        return False


def op_name(func: Any) -> str:
    """A torch function's op, as the graph spells it, without any namespace."""
    return _spelled(getattr(func, "__name__", ""))


@cache
def _spelled(name: str) -> str:
    name = name.partition(".")[0]
    name = name.strip("_") if name.startswith("__") else name.removesuffix("_")
    return _SPELLINGS.get(name, name)


def _only_scalars(args: tuple[Any, ...]) -> bool:
    """The tracer turns arithmetic on sizes into such ops, so they do not count."""
    ranks = [arg.dim() for arg in args if isinstance(arg, Tensor)]
    return bool(ranks) and not any(ranks)


def _through(handler: Handler, func: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return handler(func, *args, **kwargs)

    call.__name__ = func.__name__
    return call


@cache
def opened(func: FunctionType) -> FunctionType:
    """A private copy of the function that runs its body, instead of handing itself to the mode again."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = {**func.__globals__, **dict.fromkeys(checks, lambda *_: False)}
    twin = FunctionType(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)
    twin.__kwdefaults__ = func.__kwdefaults__
    return twin
