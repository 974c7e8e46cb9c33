"""Takes a model through the data one block at a time: observes it, and rounds the block's weights."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from analyzer.errors import listed
from analyzer.passes.blocks import Block, uncut

from ..calibration.observing import Balancing, balancing_of
from ..execution.batches import Batches
from ..execution.driver import Driver
from ..execution.ranks import by_first_rank, gathered, rank, ranks, share
from ..execution.weight_store import WeightStore
from ..formats.tensor import QuantizedTensor, round_to_nearest
from ..progress import track
from ..runtime.nearest import Nearest
from ..runtime.quantization import PreparedLayer, Quantization, quantization_of
from ..runtime.quantizers import WeightQuantizer
from .blockwise import Blockwise, smooth
from .gathering import Gathering
from .gptq import Feedback, by_row, round_compensating
from .spool import Spool
from .statistics import source_of, width_of

Filling = Spool | dict[str, QuantizedTensor]  # gets the rounded weights, by the names that they have in a checkpoint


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
    stored = quantization.stored_weights()
    # Without statistics to hold, one plain pass over the data needs the least memory.
    cuts = None if any(map(_wants_statistics, stored)) else uncut()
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


class _Task(NamedTuple):
    """One weight of one plan."""

    name: str  # in a checkpoint
    parameter: str
    quantizer: WeightQuantizer
    layer: PreparedLayer  # whose input tells how to round it
    balancing: Balancing | None
    nearest: Nearest
    rounded: Filling
    is_missing: bool  # there, for the first rank


class Calibrator:
    """One pass over the data serves any number of plans. Add each while the model is set to it, and finish it so.

    A weight that is already there is not rounded again, so an interrupted run goes on where it stopped.
    Every block sees what the float blocks before it give. Feeding it the quantized ones measured no better.
    """

    def __init__(self, quantization: Quantization, driver: Driver) -> None:
        self._quantization, self._driver, self._read = quantization, driver, driver.store.current
        self._tasks: dict[Block, list[_Task]] = defaultdict(list)
        self._wanted: set[str] = set()
        self._gathering = Gathering(quantization, driver, self._wanted)
        self._observing = self._gathering.observing

    def add_plan(self, rounded: Filling) -> None:
        quantization, stored = self._quantization, self._quantization.stored_weights()
        nearest = Nearest(quantization, self._read)
        missing = by_first_rank(lambda: [each.name not in rounded for each in stored.values()])
        for (quantizer, weight), is_missing in zip(stored.items(), missing, strict=True):
            # A tied weight goes by its product, and waits for the last block that reads it.
            layer = max(weight.layers, key=width_of)
            names = [name for each in weight.layers for name, own in each.weights.items() if own is quantizer]
            balancing = balancing_of(quantization, layer.balancer)
            task = _Task(weight.name, weight.parameter, quantizer, layer, balancing, nearest, rounded, is_missing)
            self._tasks[self._driver.last_reader(names)].append(task)
        self._observing.heed_plan()

    def run(self) -> None:
        """Each rank sees all the data, but gathers statistics only for its own layers."""
        tasks = [task for each in self._tasks.values() for task in each]
        own = set(share(dict.fromkeys(source_of(task.layer) for task in tasks)))
        due = (task for task in tasks if task.is_missing and _wants_statistics(task.quantizer))
        self._wanted.update(own.intersection(source_of(task.layer) for task in due))
        with self._driver.through("Calibrating", passes=2) as blocks:
            for block in blocks:
                for tensors in gathered(partial(self._calibrate, block, own)):
                    for index, tensor in tensors.items():
                        if (task := self._tasks[block][index]).name not in task.rounded:
                            task.rounded[task.name] = tensor

    def finish_plan(self) -> Findings:
        """Sets the input quantizers."""
        seen = self._observing
        seen.set_quantizers(self._read)
        return Findings(seen.never_fired(), seen.out_of_range(), seen.experts.never_reached())

    def _calibrate(self, block: Block, own_sources: set[str]) -> dict[int, QuantizedTensor]:
        """Rounds this rank's share of the block. Returns what the other ranks lack, by its place among the tasks."""
        by_source = defaultdict(list)
        for task in self._tasks[block]:
            if task.is_missing and source_of(task.layer) in own_sources:
                by_source[source_of(task.layer)].append(task)
        for source, inputs in self._gathering.run(block, {source: each[0].layer for source, each in by_source.items()}):
            alike = defaultdict(list)
            for task in by_source[source]:
                alike[task.parameter, task.quantizer.spec, task.quantizer.layout, task.balancing].append(task)
            for tasks in alike.values():
                tensor = self._round(tasks[0], inputs).to("cpu")
                for task in tasks:
                    task.rounded[task.name] = tensor
                del tensor
            del inputs  # before the next is made
        if ranks() == 1:
            return {}
        return {
            index: task.rounded[task.name]
            for index, task in enumerate(self._tasks[block])
            if (source_of(task.layer) in own_sources if task.is_missing else rank() == 0)
        }

    def _round(self, task: _Task, inputs: Feedback | None) -> QuantizedTensor:
        quantizer, spec, layout = task.quantizer, task.quantizer.spec, task.quantizer.layout
        weight = self._read(task.parameter).to(self._driver.device)
        balance = self._observing.balance(task.balancing, self._read)
        balance = None if balance is None else balance.to(weight.device)
        if not _wants_statistics(quantizer):
            return task.nearest.round(quantizer, weight, balance)
        if inputs is None:
            scales = task.nearest.fit(quantizer, weight, balance, torch.ones(1, 1, device=weight.device))
            return round_to_nearest(weight, spec, layout, scales, balance)
        inputs = inputs.for_layout(layout)
        scales = task.nearest.fit(quantizer, weight, balance, by_row(inputs.energy, layout.height))
        return round_compensating(weight, spec, layout, scales, balance, inputs)


def _wants_statistics(quantizer: WeightQuantizer) -> bool:
    return quantizer.spec.rounding == "gptq"
