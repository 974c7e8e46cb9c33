"""What a writer is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from analyzer.capture.inputs import Arguments

from ..evaluation import Evaluation
from ..execution.weight_store import Read
from ..plans.plan import Plan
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


@dataclass(frozen=True)
class FileCheck:
    """What a written file did."""

    evaluation: Evaluation
    method: str  # in words
    warnings: list[str] = field(default_factory=list)  # beside the evaluation's
    float_size: int | None = None  # of the float model in the same format
    figures: dict[str, float] = field(default_factory=dict)  # for scripts
    rows: dict[str, str] = field(default_factory=dict)  # for people, by label


class Writer(ABC):
    """It writes where it is told to, and removes nothing. `path` is where the result will end up."""

    streams = True  # it never needs the whole model in memory
    can_time = False
    side_files: SideFiles | None = None  # of a format that has a folder which other programs load

    def __init__(self, path: Path, original: FloatModel) -> None:
        """Refuses at once a model that it cannot use. A format's own options follow, as keywords."""
        self.path, self.original = path, original

    @classmethod  # noqa: B027
    def check_setup(cls, **options: object) -> None:
        """Refuses what is wrong whatever the model, which is slow to load: a missing extra, or a bad option."""

    def check_model(self, model: WorkingCopy) -> None:  # noqa: B027
        """Refuses what only the model's graph shows."""

    def check(self, plan: Plan) -> None:  # noqa: B027
        """Refuses, before any calibration, what the format cannot hold."""

    def check_unfed(self, inputs: Sequence[str]) -> None:  # noqa: B027
        """Refuses data without these inputs of the model, if the file would then lack them too."""

    def takes_all(self, batches: Sequence[Arguments]) -> bool:
        """Whether one file can take the sizes of all these batches."""
        return True

    def fit_inputs(self, example: Arguments, batches: Sequence[Arguments]) -> None:  # noqa: B027
        """Tells a format that fixes the sizes of its inputs what they are."""

    @abstractmethod
    def size(self, plan: Plan) -> int:
        """The bytes that will be written, and never fewer."""

    @abstractmethod
    def write(self, model: QuantizedModel, path: Path) -> list[str]:
        """Writes a file, or into an empty folder. Returns what the user should be told."""

    def written_size(self, path: Path) -> int:
        return path.stat().st_size

    @abstractmethod
    def measure(self, model: QuantizedModel, path: Path, trial: SideBySide) -> FileCheck:
        """Judges what is at `path`: on its runtime, or else from its own tensors. It takes no values from `model`."""

    def time(self, model: QuantizedModel, batches: Sequence[Arguments]) -> float:
        """If it `can_time`: the model's time on its runtime, as a share of the float model's."""
        raise NotImplementedError
