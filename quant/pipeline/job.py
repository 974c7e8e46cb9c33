"""What one run has exactly one of: the model, its working copy, its hash, its data, and a folder to work in."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from analyzer import Opaque, QuantplanError
from analyzer.capture.inputs import Arguments, read_example, sample_count
from analyzer.capture.isolation import unwrap
from analyzer.errors import OutOfMemory, brief, listed

from ..evaluation import Distance, MetricChoice
from ..evaluation.tasks import check_metric
from ..execution.batches import Batches, calls_in
from ..execution.digests import HashingReader
from ..execution.division import Samples, count, divide, with_those_aside
from ..execution.weight_store import reader_of, usable_device
from ..files import PathLike
from ..outputs.cache import cache_folder, trim
from ..outputs.scratch import sweep
from ..plans.plan import Plan
from ..plans.summary import in_bytes
from ..progress import Tell, silent
from ..rounding.streamed import StreamedModel
from ..rounding.working_copy import WorkingCopy
from ..sources.data.mixing import USUAL_SHARE, can_mix, check_share, mixed
from ..sources.data.own_text import batch_like_own_text, can_write_text, write_batches
from ..sources.data.reading import check_data, is_ready, read_batches
from ..sources.data.samples import check_count, example_tensors, is_causal, spread
from ..sources.data.tokens import check_tokens
from ..sources.models.examples import taken_by
from ..sources.models.loading import NamedModel, load_model, source_of
from ..sources.models.source import Source
from ..tuning.goals import Goal
from ..writers.writer import FloatModel, Workshop, Writer

Model = nn.Module | str | NamedModel | Source
Foresee = Callable[[Source], None] | None
Data = PathLike | Iterable[Any] | None

USUAL_SAMPLES, QUICK_SAMPLES = 64, 24
MIN_SAMPLES_TO_SET_SOME_ASIDE = 12

_QUICK_BATCHES_ASIDE = 4


@dataclass(frozen=True)
class Settings:
    """How a job reads its data and runs. Mistakes in them are refused before any model is loaded."""

    data: Data
    samples: int = USUAL_SAMPLES
    length: int | None = None
    columns: Sequence[str] = ()
    to_inputs: Callable[[Any], Any] | None = None
    metric: str | Distance = "auto"
    device: str | torch.device | None = None
    cache: PathLike | bool = True
    opaque: Sequence[Opaque] = ()
    tell: Tell = silent
    normalize: str | None = None
    quick: bool = False
    own_text: float | None = None  # the share of the calibration data that a language model writes itself

    def __post_init__(self) -> None:
        check_metric(self.metric)
        check_count(self.samples)
        check_share(self.own_text, has_data=self.data is not None)
        if self.data_path:
            check_data(self.data_path, self.length, self.columns, self.normalize)
        if self.device is not None:
            usable_device(self.device)

    @staticmethod
    def samples_for(asked: int | None, quick: bool) -> int:
        return (QUICK_SAMPLES if quick else USUAL_SAMPLES) if asked is None else asked

    def workshop(self, folder: Path, goals: Sequence[Goal]) -> Workshop:
        sizes = [goal.value for goal in goals if goal.kind == "size"]
        return Workshop(folder, cache_folder(self.cache), self.tell, sizes)

    @property
    def data_path(self) -> str | None:
        return os.fspath(self.data) if isinstance(self.data, str | os.PathLike) else None


class Job:
    """Its steps come in this order: `read_data`, `suit_data`, `copy_model`, `divide_data` and `stream`."""

    def __init__(
        self, model: Model, example: object, settings: Settings, workspace: Path, lazy: bool, foresee: Foresee = None
    ) -> None:
        """With `lazy`, a named model's weights stay on disk where they can. `foresee` may refuse the model early."""
        self.settings, self.tell, self._workspace = settings, settings.tell, workspace
        self.cache = cache_folder(settings.cache)
        self._device = None if settings.device is None else usable_device(settings.device)
        self.batches = None if settings.data is None or settings.data_path else _given_batches(settings)
        given = None if example is None else read_example(example, settings.to_inputs)
        self.source = _source(model, given, self.batches, lazy, foresee)
        self._device = self._device or self.source.device
        for text in self.source.notes:
            self.tell(text)
        self.warnings = list(self.source.warnings_about_weights())
        for text in self.warnings:
            warnings.warn(text, stacklevel=2)  # now, and not only after a long run
        module = unwrap(self.source.model)
        self._reader = HashingReader(module, reader_of(module, self.source.read))
        self.original = FloatModel(module, self._reader, self.source)

    @cached_property
    def digest(self) -> str:
        return self._reader.model_digest()

    def read_data(self, samples: int | None = None) -> None:
        """By default, enough to set some aside."""
        if self.settings.data_path:
            self.batches = self._read(self.tell, samples)
        elif self.batches:
            check_tokens(self.source, self.batches)

    def suit_data(self, writer: Writer | None) -> None:
        """Makes the data, the example and the file's inputs fit each other."""
        if writer and self.batches and (path := self.settings.data_path) and not is_ready(path):
            are_alike = len({len(batch.kwargs) for batch in self.batches}) == 1
            if are_alike and not writer.takes_all(self.batches):
                self.tell(
                    f"The file takes one size, so all images get the first one's ({self.batches[0].describe()}). "
                    "Choose another with --input."
                )
                self.source = replace(self.source, example=self.batches[0], example_given=True, example_is_ours=False)
                self.batches = self._read(silent)
        if self.batches and self.source.example_is_ours:
            inputs = taken_by(self.source.model, _fullest(self.batches).kwargs)
            if inputs.keys() - self.source.example.keys():
                self.source.example = inputs
        if writer:
            writer.fit_inputs(read_example(self.source.example), self.batches or [])

    def copy_model(self, tunes: bool) -> WorkingCopy:
        """Tuning counts MACs on the first batch, so for that the model is captured on one."""
        example = self.source.example
        if tunes and self.batches is None:
            self._check_can_write(["tuning"])
            example = batch_like_own_text(self.source, self.settings.length)
        elif tunes and self.batches:
            example = _fullest(self.batches)
        return WorkingCopy(self.original.module, self._reader, read_example(example), self.settings.opaque)

    def unfed_inputs(self, needs_data: bool) -> list[str]:
        """The images or sounds of a language model that its data lacks, as its own text does."""
        if not is_causal(self.source) or (self.batches is None and not (needs_data and can_write_text(self.source))):
            return []
        fed = {name for batch in self.batches or () for name, _ in batch.named_tensors(self.source.model)}
        return [
            name for name, each in example_tensors(self.source).items() if each.is_floating_point() and name not in fed
        ]

    def divide_data(self, copy: WorkingCopy, needed_for: list[str], least_batches: int = 2) -> Samples:
        """Without data, a language model writes its own if any is needed."""
        if self.batches is None and needed_for:
            self._check_can_write(needed_for)
            self.tell("There is no --data, so the model's own text takes its place.")
            self.batches = list(Batches(self._write(with_those_aside(self.settings.samples), self.settings.length)))
        if not self.batches and needed_for:
            raise QuantplanError(f"There are no batches, and {listed(needed_for, 3)} needs some. Give at least two.")
        samples = divide(self.batches or [], copy.model, copy.takes, least_batches)
        if self.settings.quick:
            samples = samples._replace(aside=spread(samples.aside, _QUICK_BATCHES_ASIDE))
        return self._with_own_text(samples) if needed_for and self.settings.data is not None else samples

    def stream(self, copy: WorkingCopy, plan: Plan, batches: Sequence[Arguments]) -> tuple[StreamedModel, MetricChoice]:
        model = StreamedModel(
            copy, plan, batches, self._workspace, self.digest, self._device, self.tell, aims=not self.settings.quick
        )
        if self.source.read:
            pieces = f"in {model.block_count} blocks" if model.block_count > 1 else "whole, as it cannot be cut"
            self.tell(f"The model runs {pieces}. Its weights take up to {in_bytes(model.bytes_at_once)} of memory.")
        return model, MetricChoice.of(copy.original, self.settings.metric, copy.facts)

    def __enter__(self) -> "Job":
        sweep()  # a killed run may have left activations there
        return self

    def __exit__(self, *_: object) -> None:
        if self.cache:
            trim(self.cache)

    def _read(self, tell: Tell, samples: int | None = None) -> list[Arguments]:
        settings, wanted = self.settings, samples or with_those_aside(self.settings.samples)
        assert settings.data_path
        read = partial(read_batches, length=settings.length, columns=settings.columns, normalize=settings.normalize)
        return list(Batches(read(settings.data_path, self.source, wanted, tell=tell)))

    def _with_own_text(self, samples: Samples) -> Samples:
        """Unless it is asked for, only beside a file of text, and not at the cost of the run."""
        settings, is_asked = self.settings, bool(self.settings.own_text)
        is_usual = settings.own_text is None and not settings.quick and samples.distinct > MIN_SAMPLES_TO_SET_SOME_ASIDE
        if not (is_asked or (is_usual and settings.data_path and not is_ready(settings.data_path))):
            return samples
        if not can_mix(self.source, samples.fit):
            if is_asked:
                raise QuantplanError("--own-text needs a model that continues text, and data of text alone. Drop it.")
            return samples
        try:
            share, most = settings.own_text or USUAL_SHARE, max(settings.samples, count(samples.fit))
            fit, own = mixed(self.source, samples.fit, share, most, self._write)
        except QuantplanError as error:
            if isinstance(error, OutOfMemory):
                raise
            failure = f"The model failed to write its own text ({brief(error.__cause__ or error)})"
            if is_asked:
                raise QuantplanError(f"{failure}. Drop --own-text.") from error
            self.tell(f"{failure}, so it is calibrated on your data alone.")
            return samples
        if own:
            self.tell(f"{own} of the {count(fit)} samples are the model's own text. For yours alone, add --own-text 0.")
        return samples._replace(fit=fit, own_text=own)

    def _write(self, samples: int, length: int | None) -> list[Any]:
        write = partial(write_batches, device=self._device, cache=self.cache, model_digest=self.digest, tell=self.tell)
        return write(self.source, samples, length=length)

    def _check_can_write(self, needed_for: list[str]) -> None:
        if not can_write_text(self.source):
            raise QuantplanError(f"The plan needs calibration data, for {listed(needed_for)}. Add --data.")


def _fullest(batches: Sequence[Arguments]) -> Arguments:
    """The first with the most inputs: some chats have images, and some do not."""
    return max(batches, key=lambda batch: len(batch.kwargs))


def _given_batches(settings: Settings) -> list[Arguments]:
    """A list is in memory already, and is taken whole. Of a loader, only as much is read as the samples need."""
    data: Any = settings.data
    batches, taken = [], 0
    for batch in calls_in(data, settings.to_inputs):
        batches.append(batch)
        taken += sample_count(batch)
        if taken >= with_those_aside(settings.samples) and not isinstance(data, Sequence):
            break
    return batches


def _source(
    model: Model, example: Arguments | None, batches: list[Arguments] | None, lazy: bool, foresee: Foresee
) -> Source:
    if isinstance(model, str | NamedModel):
        name, options = NamedModel(model) if isinstance(model, str) else model
        model = load_model(name, **options, lazy=lazy, foresee=foresee)
    if isinstance(model, Source):
        return model if example is None else replace(model, example=example, example_is_ours=False)
    if not isinstance(model, nn.Module):
        raise QuantplanError(f"The model must be a torch.nn.Module or a name, not {type(model).__name__}.")
    if not (example or batches or hasattr(model, "config")):
        raise QuantplanError("There is no batch to trace the model on. Give batches as the data, or an `example`.")
    source = source_of(model, example or (batches[0] if batches else None), lazy)
    if foresee:
        foresee(source)
    return source
