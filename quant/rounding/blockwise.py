"""Sets up the block driver for a model that has quantizers, and falls back where the driver's proof fails."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from analyzer import QuantplanError, capture
from analyzer.capture.inputs import Arguments
from analyzer.passes.blocks import Cuts, find_blocks, uncut
from analyzer.passes.flow import trace_flow

from ..execution.batches import evaluating, run_batch, succeeds, without_cache
from ..execution.driver import Diverged, Driver, KeepsState, UnexpectedPath
from ..execution.padding import Unpadded
from ..execution.shelf import Shelf
from ..execution.weight_store import WeightStore
from ..plans.summary import in_bytes
from ..runtime.quantization import Quantization
from ..runtime.runners import Float, running
from ..runtime.scopes import uninstalled
from ..transforms.smooth import update_smoothing

Result = TypeVar("Result")


class Blockwise:
    """Without `cuts`, they are found from the first batch."""

    def __init__(self, quantization: Quantization, store: WeightStore, cuts: Cuts | None) -> None:
        self.quantization, self.store, self.cuts = quantization, store, cuts
        self.warnings: list[str] = []
        self._is_proved = self._keeps_all = self._keeps_state = False

    def drive(self, batches: Iterable[Arguments], work: Callable[[Driver], Result]) -> Result:
        """Does the work on the batches without their padding. It must begin with a pass in float."""
        parts = self.unpadded(batches)
        if (first := next(iter(parts), None)) is None:
            raise QuantplanError("There are no batches to calibrate on. Give at least one.")
        self.cuts = self.cuts or self._find_cuts(first)
        while True:
            try:
                return self._attempt(self.cuts, parts, work)
            except UnexpectedPath as fault:
                self.cuts, self._is_proved = self._safer(self.cuts, fault), False

    def unpadded(self, batches: Iterable[Arguments]) -> Iterable[Arguments]:
        return Unpadded(self.quantization.model, _WithoutCache(self.quantization.model, batches), self._takes)

    def warn_of_one_block(self, cause: str, weight_bytes: int) -> None:
        self.warnings.append(
            f"{cause} So it is run as one block, whose weights take {in_bytes(weight_bytes)} of memory."
        )
        warnings.warn(self.warnings[-1], stacklevel=2)

    def _attempt(self, cuts: Cuts, parts: Iterable[Arguments], work: Callable[[Driver], Result]) -> Result:
        with Shelf() as shelf:
            driver = Driver(self.quantization.model, cuts, parts, self.store, self.quantization.carry, shelf)
            if self._keeps_state or not self._is_proved:
                with running(Float(self.quantization)):
                    driver.hold_to_plain_model(every_batch=self._keeps_state)
            self._is_proved = True  # for work that drives other batches meanwhile
            result = work(driver)
            self._is_proved = driver.is_proved
            return result

    def _safer(self, cuts: Cuts, fault: UnexpectedPath) -> Cuts:
        if len(cuts.blocks) == 1:
            raise fault
        if isinstance(fault, KeepsState):
            self._keeps_state = True
            return cuts
        if isinstance(fault, Diverged) and not self._keeps_all:
            self._keeps_all = True
            return cuts.keeping_all()
        self.warn_of_one_block(str(fault), sum(each.nbytes for each in self.quantization.model.parameters()))
        return uncut()

    def _takes(self, batch: Arguments) -> bool:
        model = self.quantization.model
        with evaluating(model), running(Float(self.quantization)):
            return succeeds(lambda: run_batch(model, batch.for_model(model)))

    def _find_cuts(self, first: Arguments) -> Cuts:
        with uninstalled(self.quantization.model):
            graph = capture(self.quantization.model, first, "eager", opaque=self.quantization.opaque, for_blocks=True)
        return find_blocks(graph, trace_flow(graph))


@dataclass
class _WithoutCache:
    """Unlike a generator, it can be read again."""

    model: nn.Module
    batches: Iterable[Arguments]

    def __iter__(self) -> Iterator[Arguments]:
        return (without_cache(self.model, batch) for batch in self.batches)


def smooth(quantization: Quantization, batches: Iterable[Arguments]) -> None:
    """Sets the scales of the plan's `smooth` transform, if it has one. The model must have its weights."""
    if any(record.name == "smooth" for record in quantization.plan.transforms):
        parts = Blockwise(quantization, WeightStore(quantization.model), uncut()).unpadded(batches)
        with running(Float(quantization)), evaluating(quantization.model):
            update_smoothing(quantization.model, parts)
