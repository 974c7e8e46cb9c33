"""The tests of sizes and counts that a trace has taken for granted. The graph is right only where they hold."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import Tensor

# Their paths are all one operator, so a test there only picks the fastest.
_OPERATORS = ("torch.", "torchvision.ops.")

LEAST_TRACED = 2  # torch assumes this much of a size, and we of a count

Condition = Any  # of sympy


class Tests:
    """Those that the model's own code made in the latest trace. torch forgets any that follow from what it assumes."""

    def __init__(self) -> None:
        self.made: dict[Condition, None] = {}
        self.shapes: list[Any] = []  # of the inputs, with a symbol for each free axis
        self.counts: list[Any] = []  # the counts that they read. The trace gives these after its outputs.

    @contextmanager
    def recording(self, inputs: Iterable[Tensor]) -> Iterator[None]:
        decide, self.made, self.shapes = torch.SymBool.__bool__, {}, [each.shape for each in inputs]

        def noting(test: torch.SymBool) -> bool:
            caller = sys._getframe(1)
            if caller.f_code is torch.SymInt.__bool__.__code__ and caller.f_back:
                caller = caller.f_back
            expression, result = test.node._expr, decide(test)
            if not f"{caller.f_globals.get('__name__')}.".startswith(_OPERATORS):
                self.made[_inclusive(expression if result else sympy.Not(expression))] = None
            return result

        torch.SymBool.__bool__ = noting  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            torch.SymBool.__bool__ = decide  # type: ignore[method-assign]

    def among(self, counts: Iterable[Any]) -> list[Any]:
        """Keeps those that were tested."""
        tested = {symbol for test in self.made for symbol in test.free_symbols}
        self.counts = [size for size in counts if size.node._expr in tested]
        return self.counts


def _inclusive(test: Condition) -> Condition:
    """A limit reads best with the last size that it allows."""
    if isinstance(test, sympy.Gt | sympy.Lt) and test.lhs.is_integer and test.rhs.is_Integer:
        return test.lhs >= test.rhs + 1 if isinstance(test, sympy.Gt) else test.lhs <= test.rhs - 1
    return test


def torchs_own(shape_env: Any) -> list[Condition]:
    """What its operators have assumed. Most of it is about strides, and does not matter to ONNX."""
    deferred = [each for asserts in shape_env.deferred_runtime_asserts.values() for each in asserts]
    return [each.expr for each in (*shape_env.guards, *deferred)]


def holds(condition: Condition, values: dict[sympy.Symbol, int]) -> bool:
    try:
        return bool(condition.xreplace({symbol: sympy.Integer(value) for symbol, value in values.items()}))
    except ZeroDivisionError:
        return False


def always_holds(condition: Condition) -> bool:
    """For all that the trace stands for."""
    shifted = {each: sympy.Dummy(integer=True, nonnegative=True) + LEAST_TRACED for each in condition.free_symbols}
    return condition.xreplace(shifted) is sympy.true


def if_not_small(condition: Condition, symbols: Iterable[sympy.Symbol]) -> Condition:
    """It also holds where only the smallest values of these symbols break it."""
    return condition | condition.xreplace({each: sympy.Max(each, LEAST_TRACED) for each in symbols})
