"""Scores a classifier's choices against the labels of the data."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments
from analyzer.errors import listed

from ..evaluation import Evaluation
from ..execution.batches import Batches
from ..sources.data.labelled import Labelled, read_labelled
from ..sources.models.classes import is_evident, readings
from .job import Job

_LEAST_TO_TELL, _NEAR_CHANCE = 20, 1.2  # samples, and times the accuracy of guessing the commonest label
_UNFIT = "The float model does no better than guessing, so the labels may not stand for its classes. Check them."


class Answers:
    def __init__(self, labels: bool | Iterable[int]) -> None:
        self.are_wanted = labels is not False
        try:
            self._given = None if isinstance(labels, bool) else list(map(int, labels))
        except (TypeError, ValueError) as error:
            raise QuantplanError("`labels` must be true, or list one class number for each sample.") from error
        self._read: Labelled | None = None

    def read(self, job: Job) -> list[Arguments]:
        """The job's data. None of it is set aside."""
        settings = job.settings
        if self.are_wanted and self._given is None and (path := settings.data_path):
            options = settings.length, settings.columns, settings.normalize, job.tell
            self._read = read_labelled(path, job.source, settings.samples, *options)
            job.batches = list(Batches(self._read.batches))
        else:
            job.read_data(settings.samples)
        return job.batches or []

    def scored(self, evaluation: Evaluation, job: Job | None = None) -> Evaluation:
        if not self.are_wanted:
            return evaluation
        if evaluation.choices is None:
            raise QuantplanError(
                "Labels need a model that gives one row of class scores for each sample, and a result that takes "
                "every sample. Drop --labels."
            )
        labels, (found, expected, classes) = self._given, evaluation.choices
        if self._read and job:
            labels = _numbered(self._read, expected, classes, job)
        if labels is None or len(labels) < len(found) or (self._given and len(labels) != len(found)):
            raise QuantplanError(f"`labels` must list the class of each of the {len(found):,} samples.")
        labels = labels[: len(found)]  # a slow runtime may have been given only the first
        accuracy, in_float = (sum(map(int.__eq__, each, labels)) / len(labels) for each in (found, expected))
        guessing = max(map(labels.count, set(labels))) / len(labels)
        is_unfit = len(labels) >= _LEAST_TO_TELL and in_float <= min(_NEAR_CHANCE * guessing, 0.5 + guessing / 4)
        figures = {"accuracy": accuracy, "float accuracy": in_float, "labelled samples": len(labels)}
        return replace(
            evaluation, figures=figures | evaluation.figures, warnings=evaluation.warnings + [_UNFIT] * is_unfit
        )


def _numbered(read: Labelled, choices: Sequence[int], classes: int, job: Job) -> list[int]:
    """By the reading that best fits the float model's choices."""

    def hits(reading: dict[str, int]) -> int:
        return sum(reading[label] == choice for label, choice in zip(read.labels, choices, strict=False))

    best = max(readings(read.classes, job.source, classes), key=hits)
    if not is_evident(best, job.source):
        job.tell(f"The model does not name these labels, so they stand for its classes in this order: {listed(best)}.")
    return [best[label] for label in read.labels]
