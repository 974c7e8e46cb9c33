"""What a writer is given, and what it must do."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from analyzer.capture.inputs import Arguments

from ..evaluation import Evaluation
from ..execution.weight_store import Read
from ..plans.plan import Plan
from ..progress import Tell
from ..rounding.rounded import QuantizedModel
from ..rounding.side_by_side import SideBySide
from ..rounding.working_copy import WorkingCopy
from ..sources.models.source import Source
from .side_files import SideFiles

DECODED = "decoding the file's tensors into the model"


@dataclass(frozen=True)
class FloatModel:
    """A model whose weights need not be in memory."""

    module: nn.Module  # for its names, shapes, ties and config. Its values are not to be read.
    read: Read  # one parameter or buffer, as it is stored
    source: Source  # for its other files, and the tensors that it does not load


class Workshop(NamedTuple):
    """What a writer has to work with, if it must prepare something."""

    folder: Path  # it goes when the run ends
    cache: Path | None
    tell: Tell
    sizes: Sequence[float]  # of the results, if the goal tells


class Judged(NamedTuple):
    """The float model that a result from elsewhere is held to."""

    original: FloatModel
    copy: WorkingCopy
    trial: SideBySide
    workshop: Workshop


class Usage(NamedTuple):
    """One way to run a result."""

    runtime: str
    language: str  # of the code
    code: str


@dataclass(frozen=True)
class FileCheck:
    """What a written file did."""

    evaluation: Evaluation
    method: str  # in words
    warnings: list[str] = field(default_factory=list)  # beside the evaluation's
    float_size: int | None = None  # of the float model in the same format
    figures: dict[str, object] = field(default_factory=dict)  # for scripts
    rows: dict[str, str] = field(default_factory=dict)  # for people, by label


class Writer(ABC):
    """It writes where it is told to, and removes nothing. `path` is where the result will end up."""

    streams = True  # it never needs the whole model in memory
    can_time = False
    knows_size = True  # or else `size` is an estimate, and `trial_size` tells
    takes_floats = True  # it writes the norms and biases of the model that it is given
    side_files: SideFiles | None = None  # of a format that has a folder which other programs load
    library: str | None = None  # the hub's name for what loads the result

    def __init__(self, path: Path, original: FloatModel) -> None:
        """Refuses at once a model that it cannot use. A format's own options follow, as keywords."""
        self.path, self.original = path, original

    @classmethod  # noqa: B027
    def check_setup(cls, **options: object) -> None:
        """Refuses what is wrong whatever the model, which is slow to load: a missing extra, or a bad option."""

    @classmethod
    def foresight(cls, workshop: Workshop, **options: Any) -> Callable[[Source], None] | None:
        """What refuses a model before its weights are fetched, if the format can tell so early."""
        return None

    @classmethod
    @contextmanager
    def opened(cls, path: Path, original: FloatModel, workshop: Workshop, **options: Any) -> Iterator["Writer"]:
        """A writer, with whatever it must prepare and remove again."""
        yield cls(path, original, **options)

    @classmethod  # noqa: B027
    def check_output(cls, path: Path) -> None:
        """Refuses to replace an earlier result that the user has worked on."""

    def at(self, path: Path) -> "Writer":
        """The same writer for one of several results."""
        other = copy.copy(self)
        other.path = path
        return other

    @property
    def companions(self) -> Sequence[str]:
        """Patterns for the files that it may write beside a single one."""
        return ()

    @property
    def copies(self) -> Mapping[str, Path]:
        """The files that come with the result as they are, by their names there."""
        return self.side_files.paths if self.side_files else {}

    def check_model(self, model: WorkingCopy) -> None:  # noqa: B027
        """Refuses what only the model's graph shows."""

    def check(self, plan: Plan) -> None:  # noqa: B027
        """Refuses, before any calibration, what the format cannot hold."""

    def fitted(self, plan: Plan) -> Plan:
        """The plan as this very file can follow it, where that takes more than its target knows."""
        return plan

    def check_unfed(self, inputs: Sequence[str]) -> None:  # noqa: B027
        """Refuses data without these inputs of the model, if the file would then lack them too."""

    def takes_all(self, batches: Sequence[Arguments]) -> bool:
        """Whether one file can take the sizes of all these batches."""
        return True

    def fit_inputs(self, example: Arguments, batches: Sequence[Arguments]) -> None:  # noqa: B027
        """Tells a format that fixes the sizes of its inputs what they are."""

    @abstractmethod
    def size(self, plan: Plan) -> int:
        """The bytes that will be written. Never fewer, if it `knows_size`."""

    @abstractmethod
    def write(self, model: QuantizedModel, path: Path) -> list[str]:
        """Writes a file, or into an empty folder. Returns what the user should be told."""

    def written_files(self, path: Path) -> list[Path]:
        """What a user needs of what `write` has made at that path, with the one to open first."""
        return [path]

    @classmethod
    def written_size(cls, path: Path) -> int:
        return path.stat().st_size

    @abstractmethod
    def measure(self, path: Path, trial: SideBySide) -> FileCheck:
        """Judges what is at `path`, whoever wrote it: on its runtime, or else from its own tensors."""

    @classmethod
    def plan_in(cls, path: Path) -> Plan | None:
        """The plan that the trial's model must be under, if a result does not describe itself."""
        return None

    @classmethod
    def judge(cls, path: Path, judged: Judged, **options: Any) -> FileCheck:
        """`measure`, for a result that this run has not written."""
        with cls.opened(path, judged.original, judged.workshop, **options) as writer:
            writer.check_model(judged.copy)
            return writer.measure(path, judged.trial)

    @abstractmethod
    def usage(self, files: Sequence[str], plan: Plan) -> list[Usage]:
        """How to run a result whose `written_files` have these names."""

    def trial_size(self, model: QuantizedModel) -> int:
        """Unless it `knows_size`: the bytes of the model, once it has really been written."""
        raise NotImplementedError

    def time(self, model: QuantizedModel, batches: Sequence[Arguments]) -> float:
        """If it `can_time`: the model's time on its runtime, as a share of the float model's."""
        raise NotImplementedError
