"""Tells, before a long run, roughly how long it will take and how much disk it needs."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from analyzer.capture.inputs import Arguments, tensors_in

from ..execution.shelf import MAX_BYTES_IN_MEMORY
from ..plans.plan import Plan
from ..plans.specs import FLOAT32_BYTES
from ..plans.summary import in_bytes
from ..progress import Tell, duration
from ..rounding.quantized_lane import needs_lane
from ..rounding.streamed import StreamedModel
from ..tuning.goals import Goal

LONG_SECONDS = 60.0

# Each step's time in plain passes over its data, or in MACs for each weight. They were fitted to runs on a CPU.
_IN_FLOAT, _STATISTICS, _IN_A_LANE, _GRADIENTS, _CHECK = 1.2, 0.6, 3.6, 4.0, 2.5
_TO_ROUND, _TO_SCORE = 8000, 6000
_TARGETS_PER_BLOCK = 4  # what a transformer's layers are aimed at, as a multiple of the block's result
_SIDE = 1024  # of the matrices that time the device
_LEAST_MACS = 1e11  # with which a run could be long, so that the device is timed


@dataclass(frozen=True)
class Forecast:
    model: StreamedModel
    plan: Plan  # with goals, the widest
    example: Arguments  # on which that was made
    goals: Sequence[Goal]
    fit: Sequence[Arguments]
    aside: Sequence[Arguments]

    def tell(self, tell: Tell, probed: Sequence[Arguments] = (), others: Sequence[Arguments] = ()) -> None:
        """The batches are those that tuning will score the layers on."""
        macs = self._macs(probed, others)
        if macs < _LEAST_MACS or (seconds := macs / _macs_per_second(self.model.device)) < LONG_SECONDS:
            return
        sizes = [goal.value if goal.kind == "size" else self.plan.totals.bytes_after for goal in self.goals]
        disk = f"{in_bytes(round(2 * sum(sizes or [self.plan.totals.bytes_after])))} for the codes and the result"
        if (spilled := self._activation_bytes(probed) - MAX_BYTES_IN_MEMORY) > 0:
            disk += f", and {in_bytes(round(spilled))} in TMPDIR"
        hint = " For less time, add --quick." if self._lanes else ""
        tell(f"The rest should take about {duration(seconds)}. On disk it needs about {disk}.{hint}")

    @property
    def _compensates(self) -> bool:
        weights = (layer.weight for layer in self.plan.layers.values() if layer.quantized)
        return bool(self.goals) or any(weight and weight.rounding == "gptq" for weight in weights)

    @property
    def _lanes(self) -> int:
        return max(len(self.goals), 1) if self.model.aims and (self.goals or needs_lane(self.plan)) else 0

    def _macs(self, probed: Sequence[Arguments], others: Sequence[Arguments]) -> float:
        results = max(len(self.goals), 1)
        calibrating = _IN_FLOAT + (_IN_A_LANE * self._lanes or _STATISTICS * self._compensates)
        passes = (
            (self.fit, calibrating),
            (self.aside, _CHECK * results),
            (probed, _GRADIENTS),
            (others, _IN_FLOAT + _STATISTICS),
        )
        weights = sum(layer.size.params for layer in self.plan.layers.values() if layer.quantized)
        per_weight = _TO_ROUND * results * self._compensates + _TO_SCORE * bool(probed)
        return (
            self.plan.totals.macs * sum(self._examples(batches) * each for batches, each in passes)
            + weights * per_weight
        )

    def _activation_bytes(self, probed: Sequence[Arguments]) -> float:
        assert self.model.blockwise.cuts
        results = [FLOAT32_BYTES * block.result_size for block in self.model.blockwise.cuts.blocks[:-1]]
        copies = 1 + self._lanes + _TARGETS_PER_BLOCK * bool(self._lanes)
        return max(self._examples(self.fit) * max(results, default=0) * copies, self._examples(probed) * sum(results))

    def _examples(self, batches: Sequence[Arguments]) -> float:
        """How many times as large as the example they are."""
        return _size(batches) / max(_size([self.example]), 1)


def _size(batches: Sequence[Arguments]) -> int:
    return sum(max((each.numel() for each in tensors_in((batch.args, batch.kwargs))), default=0) for batch in batches)


def _macs_per_second(device: torch.device) -> float:
    matrix, seconds = torch.ones(_SIDE, _SIDE, device=device), []
    for _ in range(3):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # which waits for an accelerator
        seconds.append(time.perf_counter() - start)
    return _SIDE**3 / min(seconds)
