"""Finds the inputs on which a traced graph would not do what the model does.

A test in the model's own code is a limit, unless so few sizes break it that the graph is seen to be right at all of
them. What torch assumed is one unless the graph is seen to be right where it is broken.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

import sympy
from torch import Tensor

from .axes import Function, Place, agree, attempt, resized
from .conditions import LEAST_TRACED, Condition, always_holds, holds, if_not_small
from .finding import Results

_NEAR = 16  # sizes on each side of the example's, among which a condition is tried
_FARTHEST = 1100  # a size that it is still cheap to run
_LARGER = 8  # times the example's size
_HUGE = 1_000_003  # a prime, which only a bound or a test for a divisor objects to

Values = dict[sympy.Symbol, int]
Group = tuple[sympy.Symbol, ...]


class Limits:
    def __init__(
        self,
        model: Function,
        traced: Function,
        example: list[Tensor],
        shapes: Mapping[Place, sympy.Expr],
        counts: Sequence[sympy.Symbol],
        finding: Callable[[int], tuple[Results, Results]],
    ) -> None:
        """`shapes` has the free axes. After the model's outputs, the graph gives the value of each of the `counts`.

        `finding` runs the model and the graph on the example, with so many things found at most.
        """
        self._finding = finding
        self._model, self._traced, self._example, self._shapes, self._counts = model, traced, example, shapes, counts
        self._values: Values = {size: example[at].shape[axis] for (at, axis), size in shapes.items() if size.is_Symbol}
        # Axes of one position and size change together, as a mask does with its tokens.
        groups: dict[tuple[int, int], dict[sympy.Symbol, None]] = defaultdict(dict)
        for (_, axis), size in shapes.items():
            if size.is_Symbol:
                groups[axis, self._values[size]][size] = None
        self._groups = list(dict.fromkeys(map(tuple, groups.values())))
        self._batches = {tuple(group) for (axis, _), group in groups.items() if axis == 0}
        self._is_right_at = cache(self._is_right_at)  # type: ignore[method-assign]

    def find(self, own: Sequence[Condition], assumed: Sequence[Condition]) -> list[Condition]:
        """`own` are the model's tests, and `assumed` torch's."""
        on_sizes = [each for each in own if each.free_symbols.isdisjoint(self._counts) and not always_holds(each)]
        on_sizes = [each for each in on_sizes if not self._excludes_a_served_size(each)]
        limits = [*on_sizes, *self._on_counts([each for each in own if not each.free_symbols.isdisjoint(self._counts)])]
        for group in self._groups:
            limits += self._on_one(group, own, on_sizes)
        for each in dict.fromkeys(assumed):
            if each.free_symbols <= self._values.keys() and not always_holds(each):
                limits += [] if self._is_harmless(each, on_sizes) else [each]
        return list(dict.fromkeys(limits))

    def relaxed(self, limit: Condition) -> Condition:
        """For the file to test. A size of one has been tried, and has a limit of its own if it needs one."""
        return limit if always_holds(limit) else if_not_small(limit, limit.free_symbols & self._values.keys())

    def _on_one(self, group: Group, own: Sequence[Condition], limits: list[Condition]) -> Iterator[Condition]:
        """The trace stands for larger sizes only. The model's own path for one may test other sizes, unseen."""

        def fails_at(*sizes: tuple[Group, int]) -> bool:
            values = self._with(*sizes)
            return all(holds(self.relaxed(each), values) for each in limits) and not self._is_right_at(*sizes)

        is_traced, one = group[0] >= LEAST_TRACED, (group, 1)
        if fails_at(one):
            yield is_traced
        elif any(each.free_symbols <= self._values.keys() and not holds(each, self._with(one)) for each in own):
            for other in (each for each in self._groups if set(each).isdisjoint(group)):
                size = self._values[other[0]]
                if fails_at(one, (other, 1)):
                    yield is_traced | (other[0] >= LEAST_TRACED)
                larger = [min(_LARGER * size, _FARTHEST)] + [_FARTHEST] * (other not in self._batches)
                if any(fails_at(one, (other, each)) for each in larger if each > size):
                    yield is_traced | (other[0] <= size)

    def _with(self, *sizes: tuple[Group, int]) -> Values:
        return self._values | {symbol: size for group, size in sizes for symbol in group}

    def _excludes_a_served_size(self, test: Condition) -> bool:
        """As code does that keeps a grid for its latest shape."""
        if not (isinstance(test, sympy.Ne) and test.rhs.is_Integer and test.rhs < _FARTHEST):
            return False
        return any(test.lhs in group and self._is_right_at((group, int(test.rhs))) for group in self._groups)

    def _on_counts(self, tests: list[Condition]) -> Iterator[Condition]:
        @cache
        def tried(count: int) -> Values | None:
            """The counts, if the graph gives the model's results."""
            expected, found = self._finding(count)
            if not (expected and found and agree(found[: len(expected)], expected)):
                return None
            return dict(zip(self._counts, map(int, found[len(expected) :]), strict=True))

        def serves(test: Condition, count: int) -> bool:
            if holds(test, self._values | dict.fromkeys(self._counts, count)):
                return True
            return (found := tried(count)) is not None and not holds(test, self._values | found)

        return (each for each in tests if not (always_holds(each) and serves(each, 0) and serves(each, 1)))

    def _is_harmless(self, assumption: Condition, tests: list[Condition]) -> bool:
        """Whether the graph is right where it is broken, or else no size breaks it that the `tests` allow."""
        groups = [group for group in self._groups if not assumption.free_symbols.isdisjoint(group)]
        for group in groups:
            for size in _sizes_to_try(self._values[group[0]], assumption):
                values = self._with((group, size))
                if not holds(assumption, values) and all(holds(each, values) for each in tests):
                    return self._is_right_at((group, size))
        huge = (self._with((group, _HUGE)) for group in groups)
        return all(holds(assumption, values) or not all(holds(each, values) for each in tests) for values in huge)

    def _is_right_at(self, *sizes: tuple[Group, int]) -> bool:
        """A size that the model itself refuses needs no limit."""
        values, inputs = self._with(*sizes), list(self._example)
        for (at, axis), expression in self._shapes.items():
            if expression.free_symbols <= values.keys():
                inputs[at] = resized(inputs[at], axis, int(expression.xreplace(values)))
        if (expected := attempt(self._model, inputs)) is None:
            return True
        found = attempt(self._traced, inputs)
        return agree(found and found[: len(expected)], expected)


def _sizes_to_try(example: int, condition: Condition) -> list[int]:
    named = {abs(int(each)) + step for each in condition.atoms(sympy.Integer) for step in (-1, 0, 1)}
    smaller = {example * share // 2**halvings for halvings in range(2, 12) for share in (2, 3)}
    sizes = {*range(example - _NEAR, example + _NEAR + 1), *smaller, *(size for size in named if size < _FARTHEST)}
    return sorted((size for size in sizes if size >= LEAST_TRACED), key=lambda size: (abs(size - example), size))
