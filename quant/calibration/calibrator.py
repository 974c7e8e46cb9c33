"""Takes a model through the data one block at a time: observes it, and rounds the block's weights."""

import os
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from analyzer.passes.blind_spots import listed
from analyzer.passes.blocks import Block

from ..execution.driver import Driver, Lane
from ..execution.interceptor import Call
from ..execution.ranks import gathered, rank, ranks
from ..execution.running import Batches
from ..execution.weight_store import WeightStore
from ..formats.tensor import QuantizedTensor, round_to_nearest
from ..progress import track
from ..runtime.nearest import Nearest
from ..runtime.quantization import PreparedLayer, Quantization, Tap, quantization_of
from ..runtime.quantizers import WeightQuantizer
from ..runtime.runners import Reading, running
from .blockwise import Blockwise, smooth
from .gptq import Feedback, aimed, by_row, round_compensating
from .observing import Observing
from .statistics import Moments, in_passes, source_of, width_of

MODE = os.environ.get("MODE", "float")
IMP = os.environ.get("IMP", "energy")
_MAX_DRIFT = 0.5  # rows that differ by more, relative to their size, are other rows, as after a router's other choice


class Rounded(Protocol):
    """Where rounded weights go: a dict, or a folder."""

    def __contains__(self, quantizer: WeightQuantizer, /) -> bool: ...

    def __setitem__(self, quantizer: WeightQuantizer, tensor: QuantizedTensor, /) -> None: ...

    def get(self, quantizer: WeightQuantizer, /) -> QuantizedTensor | None: ...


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
    blockwise = Blockwise(quantization, WeightStore(quantization.model), cut=any(map(_wants_statistics, stored)))

    def work(driver: Driver) -> Findings:
        rounded: dict[WeightQuantizer, QuantizedTensor] = {}
        findings = Calibrator(quantization, driver, rounded).run()
        for quantizer, tensor in rounded.items():
            quantizer.adopt(tensor, quantization.parameter_of(stored[quantizer].parameter))
        return findings

    findings = blockwise.drive(data, work)
    for text in findings.warnings:
        warnings.warn(text, stacklevel=2)
    return findings.never_fired


def round_without_data(quantization: Quantization, store: WeightStore, rounded: Rounded) -> None:
    nearest, stored = Nearest(quantization, store.read), quantization.stored_weights()
    for quantizer, weight in track(stored.items(), "Rounding weights", len(stored)):
        if quantizer not in rounded:
            rounded[quantizer] = nearest.round(quantizer, store.read(weight.parameter))


class Calibrator:
    """A weight that `rounded` already has is not rounded again, so an interrupted run goes on where it stopped."""

    def __init__(self, quantization: Quantization, driver: Driver, rounded: Rounded) -> None:
        self._quantization, self._driver, self._rounded = quantization, driver, rounded
        self._read, self._stored = driver.store.read, quantization.stored_weights()
        self._nearest = Nearest(quantization, self._read)
        self._observing = Observing(quantization, lambda: driver.is_due)
        self._float_lane = Lane()
        self._quantized_lane = Lane() if _follows(quantization) else None

        # A tied weight goes by its product, and waits for the last block that reads it.
        self._layers = {each: max(weight.layers, key=width_of) for each, weight in self._stored.items()}
        self._jobs: dict[Block, list[WeightQuantizer]] = defaultdict(list)
        for quantizer, weight in self._stored.items():
            names = [name for layer in weight.layers for name, each in layer.weights.items() if each is quantizer]
            self._jobs[driver.last_reader(names)].append(quantizer)
        missing = gathered(lambda: [quantizer not in rounded for quantizer in self._stored])[0]
        self._missing = {quantizer for quantizer, is_missing in zip(self._stored, missing, strict=True) if is_missing}

        # Each rank sees all the data, but gathers statistics only for its own layers.
        sources = dict.fromkeys(map(source_of, self._layers.values()))
        self._own = {source for index, source in enumerate(sources) if index % ranks() == rank()}
        self._moments: dict[str, Moments] = {}
        self._postponed: set[str] = set()
        self._wanted = {source_of(self._layers[each]) for each in self._missing if _wants_statistics(each)} & self._own
        self._latest: tuple[str, str, Tensor | None] = "", "", None
        self._float_rows: dict[str, deque[Tensor]] = defaultdict(deque)

    def run(self) -> Findings:
        with self._driver.through("Calibrating", passes=3 if self._quantized_lane else 2) as blocks:
            for block in blocks:
                for results in gathered(partial(self._calibrate, block)):
                    for index, tensor in results.items():
                        if self._jobs[block][index] not in self._rounded:
                            self._rounded[self._jobs[block][index]] = tensor
                if self._quantized_lane and block is not self._driver.blocks[-1]:
                    self._advance(block, self._quantized_lane)
        self._observing.set_quantizers(self._read)
        seen = self._observing
        return Findings(seen.never_fired(), seen.out_of_range(), seen.experts.never_reached())

    def _calibrate(self, block: Block) -> dict[int, QuantizedTensor | None]:
        """Rounds this rank's share of the block. Returns what the other ranks need, by the job's number."""
        jobs = self._jobs[block]
        own = [each for each in jobs if each in self._missing and source_of(self._layers[each]) in self._own]
        by_source = defaultdict(list)
        for quantizer in own:
            by_source[source_of(self._layers[quantizer])].append(quantizer)
        widths = {name: width_of(self._layers[each[0]]) * (name in self._wanted) for name, each in by_source.items()}
        groups = list(in_passes(widths))
        for group in groups:
            self._postponed = widths.keys() - set(group)
            self._gather(block, is_first=group is groups[0], is_last=group is groups[-1])
            for source in group:
                inputs = self._moments.pop(source).feedback() if source in self._moments else None
                for quantizer in by_source[source]:
                    self._rounded[quantizer] = self._round(quantizer, inputs)
        if ranks() == 1:
            return {}
        shared = [index for index, each in enumerate(jobs) if each in own or (not rank() and each not in self._missing)]
        return {index: self._rounded.get(jobs[index]) for index in shared}

    def _gather(self, block: Block, is_first: bool, is_last: bool) -> None:
        driver, observing, lane = self._driver, self._observing, self._quantized_lane
        observing.is_on = is_first
        following = _Following(self._quantization, self._rounded.get, self._add)
        for position, batch in driver.each_batch(block):
            observing.on_input = self._note if lane else self._add
            with running(observing):
                driver.run(block, self._float_lane, position, batch, keep=is_last)
            if lane and self._float_rows:
                with running(following):
                    driver.run(block, lane, position, batch, keep=False)
                self._float_rows.clear()

    def _advance(self, block: Block, lane: Lane) -> None:
        with running(_Following(self._quantization, self._rounded.get)):
            for position, batch in self._driver.each_batch(block):
                self._driver.run(block, lane, position, batch)

    def _rows(self, layer: PreparedLayer, data: Tensor, channel_axis: int, call: Call) -> Tensor | None:
        source = source_of(layer)
        if not (self._driver.is_due and data.numel() and width_of(layer)):
            return None
        if source not in self._wanted or source in self._postponed:
            return None
        name, latest_source, latest = self._latest
        if latest is data and latest_source == source and name != layer.name:
            return None  # layers that share an input come in a row
        self._latest = layer.name, source, data
        if source not in self._moments:
            self._moments[source] = Moments(layer.name, width_of(layer))
        return self._moments[source].rows_of(data, channel_axis, call)

    def _note(self, layer: PreparedLayer, data: Tensor, channel_axis: int, call: Call) -> None:
        if (rows := self._rows(layer, data, channel_axis, call)) is not None:
            self._float_rows[source_of(layer)].append(rows.clone())

    def _add(self, layer: PreparedLayer, data: Tensor, channel_axis: int, call: Call) -> None:
        if (rows := self._rows(layer, data, channel_axis, call)) is None:
            return
        noted = self._float_rows.get(source_of(layer))
        twin = noted.popleft() if noted else None
        is_twin = twin is not None and twin.shape == rows.shape and (twin - rows).norm() < _MAX_DRIFT * rows.norm()
        self._moments[source_of(layer)].add(rows, twin if is_twin and MODE == "aim" else None)

    def _round(self, quantizer: WeightQuantizer, inputs: Feedback | None) -> QuantizedTensor:
        spec, layout = quantizer.spec, quantizer.layout
        weight = self._read(self._stored[quantizer].parameter).to(self._driver.device)
        balance = self._observing.balance(self._layers[quantizer].balancer, self._read)
        balance = None if balance is None else balance.to(weight.device)
        if not _wants_statistics(quantizer):
            return self._nearest.round(quantizer, weight, balance).to("cpu")
        if inputs is None:
            scales = self._nearest.fit(quantizer, weight, balance, torch.ones(1, 1, device=weight.device))
            return round_to_nearest(weight, spec, layout, scales, balance).to("cpu")
        if len(self._stored[quantizer].layers) == 1:
            weight = aimed(weight, layout, inputs)
        scales = self._nearest.fit(quantizer, weight, balance, by_row(getattr(inputs, IMP), layout.height))
        return round_compensating(weight, spec, layout, scales, balance, inputs).to("cpu")


class _Following(Reading):
    """Runs the weights that are rounded so far, with inputs in float."""

    def __init__(self, quantization, find, on_input=None) -> None:
        super().__init__(quantization, find)
        self.sees_outputs, self._on_input = False, on_input

    def activation(self, tap: Tap, tensor: Tensor, channel_axis: int) -> Tensor:
        return tensor

    def call(self, layer: PreparedLayer, data: Tensor, channel_axis: int, call: Call) -> Any:
        if self._on_input:
            self._on_input(layer, data, channel_axis, call)
        return call()


def _wants_statistics(quantizer: WeightQuantizer) -> bool:
    return quantizer.spec.rounding == "gptq"


def _follows(quantization: Quantization) -> bool:
    return MODE != "float"
