"""Takes a model through the data one block at a time: observes it, and rounds the block's weights."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from analyzer.errors import listed
from analyzer.passes.blocks import Block, uncut

from ..execution.batches import Batches
from ..execution.driver import Driver
from ..execution.lanes import Lane
from ..execution.ranks import rank, share
from ..execution.weight_store import WeightStore
from ..formats.tensor import QuantizedTensor
from ..progress import track
from ..runtime.nearest import Nearest
from ..runtime.quantization import Quantization, quantization_of
from .aiming import Aim
from .blockwise import Blockwise, smooth
from .feedback import Correlations
from .gathering import Gathering
from .groups import Filling, Group, Groups, exchange, groups_of
from .quantized_lane import QuantizedLane, Targets, is_own, needs_lane
from .sightings import Point, Sighting, Stage, Watch, stages_by_block
from .statistics import Moments
from .weights import Unrounded, round_weights, wants_statistics

_PASSES_IN_A_LANE = 5  # for the time that is left: those of a transformer's block


class Findings(NamedTuple):
    never_fired: list[str]
    out_of_range: list[str]
    idle_experts: list[str]

    @property
    def warnings(self) -> list[str]:
        texts = []
        if self.out_of_range:
            texts.append(
                "These inputs went outside the range that the plan gives them, and are clipped: "
                f"{listed(self.out_of_range)}. Unless that is meant, widen their `input_range` and set `signed: true`, "
                "or plan with another example."
            )
        if self.never_fired:
            texts.append(
                f"These quantizers never fired in calibration: {listed(self.never_fired)}. "
                "Give data that reaches them, or make them dynamic or skip them in the plan."
            )
        if self.idle_experts:
            texts.append(
                f"Calibration never reached these experts: {listed(self.idle_experts)}. They are rounded by the inputs "
                "of the others in their block. More data, or more varied data, may reach them."
            )
        return texts


def calibrate(
    prepared: nn.Module, batches: Iterable[Any], *, to_inputs: Callable[[Any], Any] | None = None
) -> list[str]:
    """Set every scale anew from these batches. Returns, and warns of, the planned quantizers that never fired.

    In a process group the ranks share the work, so all must call this, with the same batches.
    """
    quantization, data = quantization_of(prepared), Batches(batches, to_inputs)
    smooth(quantization, data)
    quantization.keep_samples(data)
    stored = quantization.stored_weights()
    # Without statistics to hold, one plain pass over the data needs the least memory.
    cuts = None if any(map(wants_statistics, stored)) else uncut()
    blockwise = Blockwise(quantization, WeightStore(quantization.model), cuts)

    def work(driver: Driver) -> Findings:
        rounded: dict[str, QuantizedTensor] = {}
        calibrator = Calibrator(quantization, driver)
        calibrator.add_plan(rounded)
        calibrator.run()
        findings = calibrator.finish_plan()
        for quantizer, weight in stored.items():
            quantizer.adopt(rounded[weight.name], quantization.parameter_of(weight.parameter))
        return findings

    findings = blockwise.drive(data, work)
    for text in findings.warnings:
        warnings.warn(text, stacklevel=2)
    return findings.never_fired


def round_without_data(quantization: Quantization, store: WeightStore, rounded: Filling) -> None:
    nearest, stored = Nearest(quantization, store.read), quantization.stored_weights()
    for quantizer, weight in track(stored.items(), "Rounding weights", len(stored)):
        if weight.name not in rounded:
            rounded[weight.name] = nearest.round(quantizer, store.read(weight.parameter))


class Calibrator:
    """One pass over the data serves any number of plans. Add each while the model is set to it, and finish it so.

    A weight that is already there is not rounded again, so an interrupted run goes on where it stopped.
    With `aims`, each plan also has a lane of its own, in which its layers are aimed at the float model.
    """

    def __init__(self, quantization: Quantization, driver: Driver, aims: bool = True) -> None:
        self._quantization, self._driver, self._read, self._aims = quantization, driver, driver.store.current, aims
        self._plans: list[Groups] = []
        self._stages = defaultdict(list, stages_by_block(quantization.layers.values(), driver))
        self._wanted: set[str] = set()
        self._gathering = Gathering(quantization, driver, self._wanted)
        self._observing = self._gathering.observing

    def add_plan(self, rounded: Filling) -> None:
        stages = self._stages if self._aims and needs_lane(self._quantization.plan) else {}
        self._plans.append(groups_of(self._quantization, self._driver, rounded, stages))
        self._observing.heed_plan()

    def run(self) -> None:
        """Each rank takes all the data through the float model, but gathers statistics only for its own layers."""
        plain = [group for plan in self._plans for groups in plan.values() for group in groups if not group.is_aimed]
        own = set(share(dict.fromkeys(group.source for group in plain)))
        self._wanted |= own & {group.source for group in plain if group.is_missing and group.wants_statistics}
        lanes = [(plan, Lane(), last) for plan in self._plans if (last := _last_to_aim(plan))]
        if lanes:
            self._driver.hold_batches()
        with self._driver.through("Calibrating", passes=2 + _PASSES_IN_A_LANE * len(lanes)) as blocks:
            for block in blocks:
                targets = self._in_float(block, own)
                for plan, lane, last in lanes:
                    if block.index <= last.index:
                        self._in_lane(block, plan[block], lane, targets, goes_on=block is not last)

    def finish_plan(self) -> Findings:
        """Sets the input quantizers."""
        seen = self._observing
        seen.set_quantizers(self._read)
        return Findings(seen.never_fired(), seen.out_of_range(), seen.experts.never_reached())

    def _in_float(self, block: Block, own_sources: set[str]) -> Targets:
        """Rounds what is not aimed, and returns what the rest is to be aimed at."""
        groups = [group for plan in self._plans for group in plan[block]]
        missing = [group for group in groups if group.is_missing]
        aimed = {group.source for group in missing if group.is_aimed}
        points = {source: point for stage in self._stages[block] for source, point in stage.items() if source in aimed}
        own = [group for group in missing if not group.is_aimed and group.source in own_sources]
        targets: dict[int, dict[str, Tensor]] = defaultdict(dict)

        def watch(position: int) -> Watch | None:
            def keep(seen: Sighting) -> None:
                targets[position][seen.source] = self._driver.shelf.keep(seen.compared)

            return Watch(points, keep) if points and is_own(position) else None

        def work() -> list[Group]:
            for source, inputs in self._gathering.run(block, {each.source: each.layer for each in own}, watch):
                for group in own:
                    if group.source == source:
                        group.keep(round_weights(self._weights(group), group.nearest, inputs))
                del inputs  # before the next is made
            return own + [group for group in groups if not group.is_missing and rank() == 0]

        exchange(groups, work)
        return targets

    def _in_lane(self, block: Block, groups: list[Group], earlier: Lane, targets: Targets, goes_on: bool) -> None:
        """Rounds the aimed weights stage by stage, each on what the earlier ones give."""
        unrounded = {group.source for group in groups if group.is_aimed}
        lane = QuantizedLane(self._quantization, self._driver, earlier, block, unrounded)
        lane.values |= self._values(group for group in groups if not group.is_aimed)
        for stage in self._stages[block]:
            aimed = [group for group in groups if group.source in stage and group.is_aimed]
            if due := [group for group in aimed if group.is_missing]:
                readers = {group.source: (group.layer, stage[group.source]) for group in due}
                exchange(due, partial(self._round_aimed, due, stage, lane.measure(readers, targets)))
            lane.unrounded -= stage.keys()
            if goes_on or lane.unrounded:
                lane.values |= self._values(aimed)
        if goes_on:
            lane.advance()

    def _round_aimed(self, due: list[Group], stage: Stage, found: dict[str, Moments]) -> list[Group]:
        own = list(share(due))
        for group in own:
            moments = found.pop(group.source)
            inputs = moments.correlations()
            # The aim is let go before the feedback is made, as each is nearly as large as the statistics.
            weights = self._weights(group, _aim(inputs, moments.misses(), stage[group.source]))
            group.keep(round_weights(weights, group.nearest, inputs))
        return own

    def _weights(self, group: Group, aim: Aim | None = None) -> list[Unrounded]:
        weights = []
        for task in group.tasks:
            weight = self._read(task.parameter).to(self._driver.device)
            if aim and wants_statistics(task.quantizer):
                weight = aim.corrected(weight, task.quantizer.layout)
            balance = self._observing.balance(task.balancing, self._read)
            weights.append(Unrounded(task.quantizer, weight, None if balance is None else balance.to(weight.device)))
        return weights

    def _values(self, groups: Iterable[Group]) -> dict[tuple[str, str], Tensor]:
        """A tied weight stays in float, since it is usually not rounded yet where it is first read."""
        values: dict[tuple[str, str], Tensor] = {}
        for group in groups:
            for task in (each for each in group.tasks if not each.layer.place.is_tied):
                dtype = self._quantization.parameter_of(task.parameter).dtype
                values |= dict.fromkeys(
                    task.readers, group.rounded[task.name].to(self._driver.device).dequantize(dtype)
                )
        return values


def _aim(inputs: Correlations | None, misses: Tensor | None, point: Point) -> Aim | None:
    return Aim(inputs, misses, is_at_output=point != "input") if inputs and misses is not None else None


def _last_to_aim(plan: Groups) -> Block | None:
    blocks = (block for block, groups in plan.items() if any(each.is_missing and each.is_aimed for each in groups))
    return max(blocks, key=lambda block: block.index, default=None)
