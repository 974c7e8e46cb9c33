"""Takes the data through the model as it has been rounded so far, and finds how far that is from the float model."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from analyzer.passes.blocks import Block

from ..execution.driver import Driver
from ..execution.interceptor import Call
from ..execution.lanes import Lane
from ..execution.ranks import gathered, rank, ranks
from ..plans.plan import Plan
from ..runtime.quantization import PreparedLayer, Quantization
from ..runtime.runners import Float, running
from .halves import sides_of
from .recall import Recall
from .sightings import Point, Sighting, Stage, Watch
from .statistics import CallRows, Moments, source_of

SHARDS = 4  # of the data. Each is summed by one rank, so that their number does not change the result.

Targets = Mapping[int, Mapping[str, Tensor]]  # what the float model has, by batch and source


def needs_lane(plan: Plan) -> bool:
    """Integers of 8 bits leave too little to mend for what that costs. FP8 is as coarse as five or six bits."""
    weights = [layer.weight for layer in plan.layers.values() if layer.quantized and layer.weight]
    is_coarse = any(each.bits < 8 or each.format == "fp8" for each in weights)
    return is_coarse and any(each.rounding == "gptq" for each in weights)


def is_own(position: int) -> bool:
    """Whether this rank takes that batch through the lane."""
    return position % SHARDS % ranks() == rank()


class QuantizedLane:
    """One plan's way through one block. Only the weights are quantized, as the inputs' scales are known at the end."""

    def __init__(
        self, quantization: Quantization, driver: Driver, lane: Lane, block: Block, unrounded: set[str]
    ) -> None:
        """`unrounded` has the sources whose weights are yet to come."""
        self.quantization, self.driver, self._lane, self._block = quantization, driver, lane, block
        self.unrounded, self.recall = unrounded, Recall()
        self.values: dict[tuple[str, str], Tensor] = {}  # of the rounded weights, by layer and parameter

    def measure(self, readers: Mapping[str, tuple[PreparedLayer, Point]], targets: Targets) -> dict[str, Moments]:
        """`readers` has a layer for each source of one stage. All ranks must call it."""
        totals = {source: Moments(layer) for source, (layer, _) in readers.items()}
        for first in range(0, SHARDS, ranks()):
            for found in gathered(partial(self._of_shard, first + rank(), readers, targets)):
                for source, moments in found.items():
                    totals[source].absorb(moments.to(self.driver.device))
        return totals

    def advance(self) -> None:
        """Past the block, once its weights are all rounded."""
        for position, batch in self.driver.each_batch(self._block):
            if is_own(position):
                with running(_Run(self, position, None)):
                    self.driver.run(self._block, self._lane, position, batch)

    def _of_shard(
        self, shard: int, readers: Mapping[str, tuple[PreparedLayer, Point]], targets: Targets
    ) -> dict[str, Moments]:
        if shard >= SHARDS:  # a rank to spare
            return {}
        found = {source: Moments(layer) for source, (layer, _) in readers.items()}
        for position, batch in self.driver.each_batch(self._block, shard, SHARDS):
            own = targets.get(position, {})
            if due := {source: point for source, (_, point) in readers.items() if source in own}:
                watch = Watch(due, partial(_add, found, due, own, position, sides_of(batch)))
                with running(_Run(self, position, watch)):
                    self.driver.run(self._block, self._lane, position, batch, keep=False)
        return {source: each.to("cpu" if ranks() > 1 else self.driver.device) for source, each in found.items()}


def _add(
    found: dict[str, Moments], stage: Stage, targets: Mapping[str, Tensor], seed: int, sides: Tensor, seen: Sighting
) -> None:
    moments, target = found[seen.source], targets[seen.source]
    rows = CallRows(seen.call, seen.channel_axis, moments.width, seed)
    moments.add(inputs := rows.of_input(seen.data))
    if target.shape == seen.compared.shape:  # or else the model has chosen otherwise, out of the graph's sight
        miss = target.to(seen.compared.device).float() - seen.compared.float()
        moments.add_misses(
            inputs, rows.of_input(miss) if stage[seen.source] == "input" else rows.of_output(miss), sides
        )


class _Run(Float):
    """Of one batch. With a watch, it ends as soon as that has seen all."""

    def __init__(self, lane: QuantizedLane, position: int, watch: Watch | None) -> None:
        super().__init__(lane.quantization)
        self._lane, self._position, self._watch = lane, position, watch
        self._settled: int | None = 0  # products so far. None once an unrounded weight has had a part in them.

    def weight(self, layer: PreparedLayer, name: str, weight: Tensor) -> Tensor:
        if source_of(layer) in self._lane.unrounded:
            self._settled = None
        return self._lane.values.get((layer.name, name), weight)

    def call(self, layer: PreparedLayer, data: Tensor, channel_axis: int, call: Call) -> Any:
        if self._watch is None:
            return self.product(call)
        result = self._watch.call(layer, data, channel_axis, call, partial(self.product, call))
        self._stop_if_done()
        return result

    def product(self, call: Call) -> Any:
        self._stop_if_done()
        if self._settled is None:
            return call()
        self._settled += 1
        return self._lane.recall.result_of(call, (self._position, self._settled), keep=self._watch is not None)

    def before_add(self, call: Call) -> None:
        if self._watch:
            self._watch.before_add(call)
            self._stop_if_done()

    def _stop_if_done(self) -> None:
        if self._watch and self._watch.is_done:
            self._lane.driver.stop()
