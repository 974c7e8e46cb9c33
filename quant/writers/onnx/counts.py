"""Lets torch export code that asks how many things were found, as a detector's suppression does.

Such a count is unknown while the model is traced. The graph keeps it free, and where Python tests it, as in
`if boxes.numel() == 0`, the code takes the path for a few. `limits` finds out for which counts that is right.
Code that loops over what it found cannot be exported, and is refused.
"""

import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, pairwise
from typing import Any

import torch
from sympy import Eq, Integer
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.overrides import TorchFunctionMode

from analyzer.capture.inputs import tensors_in

from .conditions import LEAST_TRACED

_MAX_DEPTH = 16  # a two-stage detector selects about ten times in a row, and a loop without end
_LOOPS = "Python loops over what the model found"
_TABLES = ("real_tensor_prop_unbacked_vals", "unbacked_var_to_val")  # of assumed values; torch has renamed it


class SymbolicLengths:
    """Python makes a constant of what `len` returns, so code that asks it for a count needs another `len`.

    Only the modules that ask get one. Each shows itself by its first such call, and the trace must then start again.
    """

    def __init__(self) -> None:
        self.askers: list[dict[str, Any]] = []  # the globals of each

    @contextmanager
    def lent(self) -> Iterator[None]:
        askers = list(self.askers)
        for namespace in askers:
            namespace["len"] = _symbolic_len
        try:
            yield
        finally:
            for namespace in askers:
                del namespace["len"]

    def stop_new_asker(self) -> None:
        """Within `Tensor.__len__`. Each mode on the way calls that again, so the outermost call is the model's."""
        frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
        callers = [caller for called, caller in pairwise(frames) if called.f_code is Tensor.__len__.__code__]
        if callers and "len" not in callers[-1].f_globals:
            self.askers.append(callers[-1].f_globals)
            raise RuntimeError("Python takes the length of what the model found")


class FewAreFound(TorchFunctionMode):
    def __init__(self, lengths: SymbolicLengths) -> None:
        super().__init__()
        self._lengths = lengths
        self._depths: dict[object, int] = {}  # for each count's symbol, how many selections lie behind it
        self.sizes: list[Any] = []  # the counts

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__len__ and _has_count_of_rows(args[0]):
            self._lengths.stop_new_asker()
        result = func(*args, **(kwargs or {}))
        for size in _counts_in(result):
            for symbol in free_unbacked_symbols(size) - self._depths.keys():
                earlier = (
                    self._depths.get(each, 0) for given in _counts_in(args) for each in free_unbacked_symbols(given)
                )
                self._assume_few(size, symbol, 1 + max(earlier, default=0))
        return result

    def _assume_few(self, size: Any, symbol: object, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise RuntimeError(_LOOPS)
        self._depths[symbol] = depth
        self.sizes.append(size)
        for table in _TABLES:
            getattr(size.node.shape_env, table, {})[symbol] = Integer(LEAST_TRACED)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if error[0] is None and self.sizes and self._fixed_a_count():
            raise RuntimeError(_LOOPS)

    def _fixed_a_count(self) -> bool:
        """Whether Python made a plain number of one, as `range` does. The graph would hold only for that number."""
        assumed = chain.from_iterable(self.sizes[0].node.shape_env.deferred_runtime_asserts.values())
        equations = [each.expr for each in assumed if isinstance(each.expr, Eq)]
        return any(each.rhs.is_Integer and each.free_symbols & self._depths.keys() for each in equations)


@contextmanager
def may_stop_early() -> Iterator[None]:
    """Lets an exception leave the traced modules. The tracer would think that it is still inside them."""
    stack = getattr(getattr(get_proxy_mode(), "tracer", None), "module_stack", {})
    depth = len(stack)
    yield
    while len(stack) > depth:
        stack.popitem()


def _counts_in(item: object) -> list[torch.SymInt]:
    tensors = tensors_in(item) if isinstance(item, Tensor | tuple | list) else []
    return [size for tensor in tensors for size in tensor.shape if _is_count(size)]  # type: ignore[misc]


def _is_count(size: object) -> bool:
    return isinstance(size, torch.SymInt) and bool(free_unbacked_symbols(size))


def _has_count_of_rows(item: object) -> bool:
    return isinstance(item, Tensor) and item.dim() > 0 and _is_count(item.shape[0])


def _symbolic_len(item: Any) -> int:
    return item.shape[0] if _has_count_of_rows(item) else len(item)
