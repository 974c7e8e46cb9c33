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

from ..execution.batches import Batches
from ..execution.driver import Driver
from ..execution.ranks import gathered, rank, ranks, share
from ..execution.weight_store import WeightStore
from ..formats.tensor import QuantizedTensor, round_to_nearest
from ..progress import track
from ..runtime.nearest import Nearest
from ..runtime.quantization import Quantization, quantization_of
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
        findings = Calibrator(quantization, driver, rounded).run()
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
    """A weight that `rounded` already has is not rounded again, so an interrupted run goes on where it stopped.

    Every block sees what the float blocks before it give. Feeding it the quantized ones measured no better.
    """

    def __init__(self, quantization: Quantization, driver: Driver, rounded: Filling) -> None:
        self._driver, self._rounded = driver, rounded
        self._read, self._stored = driver.store.current, quantization.stored_weights()
        self._names = quantization.stored_names
        self._nearest = Nearest(quantization, self._read)

        # A tied weight goes by its product, and waits for the last block that reads it.
        self._layers = {each: max(weight.layers, key=width_of) for each, weight in self._stored.items()}
        self._jobs: dict[Block, list[WeightQuantizer]] = defaultdict(list)
        for quantizer, weight in self._stored.items():
            names = [name for layer in weight.layers for name, each in layer.weights.items() if each is quantizer]
            self._jobs[driver.last_reader(names)].append(quantizer)
        missing = gathered(lambda: [each.name not in rounded for each in self._stored.values()])[0]
        self._missing = {quantizer for quantizer, is_missing in zip(self._stored, missing, strict=True) if is_missing}

        # Each rank sees all the data, but gathers statistics only for its own layers.
        self._own = set(share(dict.fromkeys(map(source_of, self._layers.values()))))
        wanted = {source_of(self._layers[each]) for each in self._missing if _wants_statistics(each)} & self._own
        self._gathering = Gathering(quantization, driver, wanted)
        self._observing = self._gathering.observing

    def run(self) -> Findings:
        with self._driver.through("Calibrating", passes=2) as blocks:
            for block in blocks:
                for tensors in gathered(partial(self._calibrate, block)):
                    for name, tensor in tensors.items():
                        if name not in self._rounded:
                            self._rounded[name] = tensor
        self._observing.set_quantizers(self._read)
        seen = self._observing
        return Findings(seen.never_fired(), seen.out_of_range(), seen.experts.never_reached())

    def _calibrate(self, block: Block) -> dict[str, QuantizedTensor]:
        """Rounds this rank's share of the block. Returns what the other ranks lack."""
        jobs = self._jobs[block]
        own = [each for each in jobs if each in self._missing and source_of(self._layers[each]) in self._own]
        by_source = defaultdict(list)
        for quantizer in own:
            by_source[source_of(self._layers[quantizer])].append(quantizer)
        due = {source: self._layers[quantizers[0]] for source, quantizers in by_source.items()}
        for source, inputs in self._gathering.run(block, due):
            for quantizer in by_source[source]:
                self._rounded[self._names[quantizer]] = self._round(quantizer, inputs).to("cpu")
            del inputs  # before the next is made
        if ranks() == 1:
            return {}
        from_before = [each for each in jobs if each not in self._missing and rank() == 0]
        return {self._names[each]: self._rounded[self._names[each]] for each in (*own, *from_before)}

    def _round(self, quantizer: WeightQuantizer, inputs: Feedback | None) -> QuantizedTensor:
        spec, layout = quantizer.spec, quantizer.layout
        weight = self._read(self._stored[quantizer].parameter).to(self._driver.device)
        balance = self._observing.balance(self._layers[quantizer].balancer, self._read)
        balance = None if balance is None else balance.to(weight.device)
        if not _wants_statistics(quantizer):
            return self._nearest.round(quantizer, weight, balance)
        if inputs is None:
            scales = self._nearest.fit(quantizer, weight, balance, torch.ones(1, 1, device=weight.device))
            return round_to_nearest(weight, spec, layout, scales, balance)
        scales = self._nearest.fit(quantizer, weight, balance, by_row(inputs.energy, layout.height))
        return round_compensating(weight, spec, layout, scales, balance, inputs)


def _wants_statistics(quantizer: WeightQuantizer) -> bool:
    return quantizer.spec.rounding == "gptq"
