"""What a transform is made of."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch import nn

from analyzer import Facts, Graph, Opaque, analyze, capture
from analyzer.capture.inputs import Arguments


class Edit(NamedTuple):
    """A change that a transform proposes. The pipeline calls `apply`, with gradients off."""

    layers: Sequence[str]  # the layers and modules that it touches
    apply: Callable[[], object]


class Declined(NamedTuple):
    layers: Sequence[str]
    reason: str


class Subject:
    """The model as it is now. Its graph and facts are worked out on first use."""

    def __init__(
        self, model: nn.Module, example: Arguments, batches: Iterable[Arguments] | None, opaque: Sequence[Opaque]
    ) -> None:
        self.model, self.example, self.opaque = model, example, opaque
        self.batches = batches  # None while a plan is made or replayed, when the data comes later

    @cached_property
    def graph(self) -> Graph:
        return capture(self.model, self.example, "eager", opaque=self.opaque, for_blocks=True)

    @cached_property
    def facts(self) -> Facts:
        return analyze(self.graph)

    def changed(self) -> None:
        for name in ("graph", "facts"):
            self.__dict__.pop(name, None)


Proposer = Callable[[Subject], Iterable[Edit | Declined]]


@dataclass(frozen=True)
class Transform:
    name: str
    preserves: bool  # whether it promises the same outputs
    propose: Proposer | None = field(default=None, repr=False)
    parts: tuple["Transform", ...] = ()  # of a composition

    def steps(self) -> list[tuple["Step", Proposer]]:
        if self.propose:
            return [(Step(self.name, self.preserves), self.propose)]
        return [step for part in self.parts for step in part.steps()]


def define(*, preserves: bool) -> Callable[[Proposer], Transform]:
    """Makes a transform of a function that takes a `Subject` and yields `Edit`s and `Declined`s."""
    return lambda propose: Transform(propose.__name__, preserves, propose)


@dataclass
class Step:
    """One transform's turn. Instruments get it; `edits`, `declined` and `seconds` are filled in for `after`."""

    name: str
    preserves: bool
    edits: list[list[str]] = field(default_factory=list)
    declined: list[Declined] = field(default_factory=list)
    seconds: float = 0.0
    vetoed: bool = False

    @property
    def touched(self) -> list[str]:
        return list(dict.fromkeys(name for edit in self.edits for name in edit))
