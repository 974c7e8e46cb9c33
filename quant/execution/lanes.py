"""What the driver keeps of the blocks that have run."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from analyzer.passes.blocks import Block

from .proof import Sketch, has_nan
from .shared_state import Effects


class Returned(NamedTuple):
    result: Any
    effects: Effects
    has_run: bool = True


PASSED_BY = Returned(None, Effects([], []), has_run=False)  # as text alone passes by a vision tower


@dataclass
class Lane:
    """What the blocks have returned so far, for each batch. Each version of a model runs in a lane of its own."""

    keeps_all: bool = False  # also what no later block needs, so that the way can be gone again
    results: dict[int, dict[int, Returned]] = field(default_factory=dict)  # by batch, then by block

    def fork(self, block: Block) -> "Lane":
        """A lane that goes on from just before the block."""
        earlier = range(block.index)
        return Lane(results={batch: {i: known[i] for i in earlier} for batch, known in self.results.items()})


@dataclass
class Visit:
    """One run of one block on one batch."""

    block: Block
    known: dict[int, Returned]
    takes_gradients: bool = False
    reached: int = 0  # the index after that of the latest block to be called
    is_inside: bool = False
    given: dict[Tensor, Tensor] = field(default_factory=dict)  # each kept tensor's copy in this run
    leaves: dict[Tensor, Tensor] = field(default_factory=dict)  # where each kept tensor's gradient arrives
    result: Any = None  # the block's `Returned`; the model's output, if the block is the last
    expected: Sketch | None = None  # of that result, from the plain model
    arguments: object = None  # the block's
    has_stand_ins: bool = False
    gave_nan: bool = False  # the block did

    def has_met_a_stand_in(self) -> bool:
        """Whether an error or a NaN may come from one, and not from the block itself or from an earlier block."""
        if not self.has_stand_ins or has_nan(list(self.given)):
            return False
        return has_nan(self.arguments) or not (self.is_inside or self.gave_nan)
