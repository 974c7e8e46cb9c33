"""Sets up the block driver for a model that has quantizers."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from math import inf
from typing import TypeVar

from analyzer import QuantplanError, capture
from analyzer.capture.inputs import Arguments
from analyzer.passes.blocks import Cuts, find_blocks, uncut
from analyzer.passes.flow import trace_flow

from ..execution.batches import evaluating, run_batch, without_cache
from ..execution.driver import Driver, UnexpectedPath
from ..execution.padding import without_padding
from ..execution.weight_store import WeightStore
from ..runtime.quantization import Quantization
from ..runtime.runners import Float, running
from ..runtime.scopes import uninstalled
from ..transforms.smooth import update_smoothing

Result = TypeVar("Result")


class Blockwise:
    """`cut` is where the model can be cut, or whether to find that out from the first batch."""

    def __init__(self, quantization: Quantization, store: WeightStore, cut: Cuts | bool) -> None:
        self.quantization, self.store, self._cut = quantization, store, cut

    def drive(self, batches: Iterable[Arguments], work: Callable[[Driver], Result]) -> Result:
        """Does the work on the batches without their padding, in blocks if every batch takes the same path."""
        parts = _Unpadded(self, batches)
        if (first := next(iter(parts), None)) is None:
            raise QuantplanError("There are no batches to calibrate on. Give at least one.")
        try:
            return work(self._driver(self._cuts(first), parts))
        except UnexpectedPath as fault:
            warnings.warn(f"{fault} So it is run as one block, with all of its weights in memory.", stacklevel=2)
            self._cut = False
        return work(self._driver(uncut(), parts))

    def takes(self, batch: Arguments) -> bool:
        """Whether the float model takes the batch. It may be written for one length or one batch size."""
        model = self.quantization.model
        with evaluating(model), running(Float(self.quantization)):
            try:
                run_batch(model, batch.for_model(model))
            except QuantplanError:
                return False
        return True

    def _cuts(self, first: Arguments) -> Cuts:
        if self._cut is True:
            with uninstalled(self.quantization.model):
                graph = capture(self.quantization.model, first, "eager", opaque=self.quantization.opaque)
            self._cut = find_blocks(graph, trace_flow(graph))
        return self._cut or uncut()

    def _driver(self, cuts: Cuts, parts: Iterable[Arguments]) -> Driver:
        return Driver(self.quantization.model, cuts, parts, self.store, self.quantization.carry)


class _Unpadded:
    """The batches with their padding taken out, unless the model needs it."""

    def __init__(self, blockwise: Blockwise, batches: Iterable[Arguments]) -> None:
        self._blockwise, self._batches = blockwise, batches
        self._may_trim: bool | None = None

    def __iter__(self) -> Iterator[Arguments]:
        model = self._blockwise.quantization.model
        for given in self._batches:
            batch = without_cache(model, given)
            parts = without_padding(batch, model)
            if parts and parts[0] is not batch and self._may_trim is None:
                self._may_trim = self._tolerates(batch, parts)
            yield from [batch] if self._may_trim is False else parts

    def _tolerates(self, batch: Arguments, parts: list[Arguments]) -> bool:
        def length(part: Arguments) -> float:
            tensors = part.named_tensors(self._blockwise.quantization.model)
            return min(tensor.shape[1] if tensor.dim() > 1 else inf for _, tensor in tensors)

        if self._blockwise.takes(min(parts, key=length)) or not self._blockwise.takes(batch):
            return True
        warnings.warn("The model needs its inputs at full length, so padding counts in the ranges.", stacklevel=2)
        return False


def smooth(quantization: Quantization, batches: Iterable[Arguments]) -> None:
    """Sets the scales of the plan's `smooth` transform, if it has one. The model must have its weights."""
    if any(record.name == "smooth" for record in quantization.plan.transforms):
        parts = _Unpadded(Blockwise(quantization, WeightStore(quantization.model), cut=False), batches)
        with running(Float(quantization)), evaluating(quantization.model):
            update_smoothing(quantization.model, parts)
