"""Carries out a plan: calibrates block by block, writes the result, and checks it."""

import glob
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from analyzer import Opaque
from analyzer.capture.inputs import Arguments, read_example

from ..evaluation import Distance
from ..execution.division import Samples, count, divide
from ..execution.ranks import rank
from ..plans.plan import Plan
from ..rounding.spool import Spool, tuned_folder
from ..rounding.streamed import StreamedModel
from ..sources.models.source import Source
from ..transforms import Instrument
from ..writers.writer import QuantizedModel, Writer
from .outcome import Outcome

_MIN_SAMPLES_TO_SET_SOME_ASIDE = 12


@dataclass(frozen=True)
class Job:
    source: Source
    writer: Writer
    format: str
    samples: int
    device: torch.device | None
    metric: str | Distance
    check: bool
    cache: Path | None
    opaque: Sequence[Opaque]
    instruments: Sequence[Instrument]
    tell: Callable[[str], None]

    def apply(self, plan: Plan, batches: Sequence[Arguments]) -> Outcome:
        example = read_example(self.source.example)
        data, origin = self._divided(batches, example)
        exported = self.writer.example_for(example, batches)
        model = StreamedModel(
            self.source.model,
            plan,
            example,
            data.fit,
            read=self.source.read,
            device=self.device,
            opaque=self.opaque,
            instruments=self.instruments,
        )
        outcome = Outcome(self.writer.path, self.format, plan, model.block_count, float_size=plan.totals.bytes_before)
        if model.block_count == 1 and self.source.read:
            self.tell("The model cannot be cut into blocks, so all of its weights are in memory at once.")
        with model.spool(self._folder(model.key(data.fit))) as spool:
            outcome.warnings += model.quantize(data.fit, spool).warnings
            if rank() == 0:
                outcome.warnings += self.writer.write(
                    QuantizedModel(model.quantization, model.store, spool.get, exported)
                )
                outcome.size = self.writer.written_size()
                self.tell(f"Wrote {self.writer.path}." + (f" Checking it on {origin}." if self.check else ""))
                if self.check:
                    self._check(model, spool, data.aside, outcome)
                    outcome.checked_on = origin
                spool.remove()
                self._remove_abandoned()
        return outcome

    def _divided(self, batches: Sequence[Arguments], example: Arguments) -> tuple[Samples, str]:
        """With what the check then runs on, in words."""
        if not batches:
            return Samples([], [example]), "the example alone; add --data for figures that mean more"
        if len(batches) < 2 or count(batches) <= min(self.samples, _MIN_SAMPLES_TO_SET_SOME_ASIDE):
            return Samples([*batches], [*batches]), "the calibration data, as there is too little to set some aside"
        return divide(batches), "data that calibration did not see"

    def _folder(self, key: str) -> Path:
        """Where the rounded weights wait: where tuning left them, or else beside the output."""
        if self.cache and (tuned := tuned_folder(self.cache, key)).is_dir():
            self.tell("Using the weights that tuning has already rounded.")
            return tuned
        folder = self.writer.path.resolve().with_name(f"{self._prefix}{key}")
        if folder.is_dir():
            self.tell("Going on from an interrupted run.")
        return folder

    @property
    def _prefix(self) -> str:
        return f".{self.writer.path.resolve().name}.quantplan-"

    def _remove_abandoned(self) -> None:
        """What interrupted runs with another plan or other data have left for the same output."""
        for folder in self.writer.path.resolve().parent.glob(f"{glob.escape(self._prefix)}*"):
            shutil.rmtree(folder, ignore_errors=True)

    def _check(self, model: StreamedModel, spool: Spool, batches: list[Arguments], outcome: Outcome) -> None:
        if measured := self.writer.measure(batches, self.metric):
            outcome.evaluation, outcome.float_size = measured.evaluation, measured.float_size
            outcome.figures, outcome.runtime_rows = measured.figures, measured.rows
            outcome.warnings += measured.warnings
        else:
            outcome.evaluation = model.compare(batches, spool, self.metric)
        outcome.warnings += outcome.evaluation.warnings
