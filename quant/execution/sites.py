"""Intercepts one functional call inside one module's forward. Nothing outside that module is patched."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from analyzer import Graph, Node

from .interceptor import Call, Forward, Interceptor, Op

# Called in place of the op, as handler(func, *args, **kwargs). It must survive deepcopy with the model,
# so it is a plain function, a partial, a module or another object; never a closure over part of the model.
Handler = Callable[..., Any]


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
    key = site.op, site.ordinal
    current = vars(module).get("forward")
    # A new wrapper each time, so that putting the old attribute back undoes this.
    if isinstance(current, _Intercepted):
        handlers = {**current.handlers, key: (*current.handlers.get(key, ()), handler)}
        module.forward = _Intercepted(module, current.inner, handlers)
    else:
        module.forward = _Intercepted(module, current, {key: (handler,)})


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


class _Mode(Interceptor):
    def __init__(self, owner: _Intercepted) -> None:
        super().__init__()
        self._owner = owner
        self._counts: Counter[str] = Counter()

    def opens(self, composite: str) -> bool:
        return self._is_own_call()

    def intercept(self, op: Op, call: Call) -> Any:
        if op.name in self._owner.ops and not _only_scalars(call.args) and self._is_own_call():
            handlers = self._owner.handlers.get((op.name, self._counts[op.name]), ())
            self._counts[op.name] += 1
            for handler in handlers:
                call = call._replace(func=_through(handler, call.func))
        return call()

    def _is_own_call(self) -> bool:
        """Whether no other module's call lies between the op and the owner's forward."""
        frame: FrameType | None = sys._getframe(2)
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


def _only_scalars(args: Sequence[object]) -> bool:
    """The tracer turns arithmetic on sizes into such ops, so they do not count."""
    ranks = [arg.dim() for arg in args if isinstance(arg, Tensor)]
    return bool(ranks) and not any(ranks)


def _through(handler: Handler, func: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return handler(func, *args, **kwargs)

    call.__name__ = func.__name__
    return call
