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
from ..runtime.quantization import PreparedLayer, Quantization
from ..runtime.runners import Float, running
from .sightings import Point, Sighting, Stage, Watch
from .statistics import CallRows, Moments

SHARDS = 4  # of the data. Each is summed by one rank, so that their number does not change the result.

Targets = Mapping[int, Mapping[str, Tensor]]  # what the float model has, by batch and source
Values = Mapping[tuple[str, str], Tensor]  # of the block's rounded weights, by layer and parameter


def is_own(position: int) -> bool:
    """Whether this rank takes that batch through the lane."""
    return position % SHARDS % ranks() == rank()


class QuantizedLane:
    """Of one plan. Only the weights are quantized, since the inputs' scales are not known until the end."""

    def __init__(self, quantization: Quantization, driver: Driver) -> None:
        self._quantization, self._driver, self._lane = quantization, driver, Lane()

    def measure(
        self, block: Block, values: Values, readers: Mapping[str, tuple[PreparedLayer, Point]], targets: Targets
    ) -> dict[str, Moments]:
        """`readers` has a layer for each source of one stage. All ranks must call it."""
        totals = {source: Moments(layer) for source, (layer, _) in readers.items()}
        stage, device = {source: point for source, (_, point) in readers.items()}, self._driver.device

        def of_shard(shard: int) -> dict[str, Moments]:
            if shard >= SHARDS:  # a rank to spare
                return {}
            found = {source: Moments(layer) for source, (layer, _) in readers.items()}
            for position, batch in self._driver.each_batch(block, shard, SHARDS):
                if due := {source: point for source, point in stage.items() if source in targets.get(position, ())}:
                    watch = Watch(due, partial(_add, found, stage, targets[position], position))
                    with running(_Rounded(self._quantization, self._driver, values, watch)):
                        self._driver.run(block, self._lane, position, batch, keep=False)
            return {source: each.to("cpu" if ranks() > 1 else device) for source, each in found.items()}

        for first in range(0, SHARDS, ranks()):
            for found in gathered(partial(of_shard, first + rank())):
                for source, moments in found.items():
                    totals[source].absorb(moments.to(device))
        return totals

    def advance(self, block: Block, values: Values) -> None:
        """Past a block whose weights are all rounded."""
        with running(_Rounded(self._quantization, self._driver, values, None)):
            for position, batch in self._driver.each_batch(block):
                if is_own(position):
                    self._driver.run(block, self._lane, position, batch)


def _add(found: dict[str, Moments], stage: Stage, targets: Mapping[str, Tensor], seed: int, seen: Sighting) -> None:
    moments, target = found[seen.source], targets[seen.source]
    rows, misses = CallRows(seen.call, seen.channel_axis, moments.width, seed), None
    if target.shape == seen.compared.shape:  # or else the model has chosen otherwise, out of the graph's sight
        miss = target.to(seen.compared.device).float() - seen.compared.float()
        misses = rows.of_input(miss) if stage[seen.source] == "input" else rows.of_output(miss)
    moments.add(rows.of_input(seen.data), misses)


class _Rounded(Float):
    """With a watch, it ends the run as soon as that has seen all."""

    def __init__(self, quantization: Quantization, driver: Driver, values: Values, watch: Watch | None) -> None:
        super().__init__(quantization)
        self._driver, self._values, self._watch = driver, values, watch

    def weight(self, layer: PreparedLayer, name: str, weight: Tensor) -> Tensor:
        return self._values.get((layer.name, name), weight)

    def call(self, layer: PreparedLayer, data: Tensor, channel_axis: int, call: Call) -> Any:
        def run() -> Any:
            self._stop_if_done()
            return call()

        if self._watch is None:
            return call()
        result = self._watch.call(layer, data, channel_axis, call, run)
        self._stop_if_done()
        return result

    def before_add(self, call: Call) -> None:
        if self._watch:
            self._watch.before_add(call)
            self._stop_if_done()

    def _stop_if_done(self) -> None:
        if self._watch and self._watch.is_done:
            self._driver.stop()
