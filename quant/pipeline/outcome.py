"""What came of quantizing a model."""

from dataclasses import dataclass, field
from pathlib import Path

from ..evaluation import Evaluation
from ..plans.plan import Plan
from ..plans.summary import in_bytes, labelled_lines

NO_DATA = "no data"  # what a result that needed none was calibrated on


@dataclass
class Outcome:
    path: Path  # beside the one that was asked for, if a collapsed result would have replaced an earlier one
    format: str
    plan: Plan
    files: list[Path] = field(default_factory=list)  # `path`, and what goes with it, such as an mmproj file
    blocks: int = 0  # how many pieces the model was run in
    size: int = 0  # of what was written, in bytes
    float_size: int = 0
    calibrated_on: str = ""  # in words
    evaluation: Evaluation | None = None  # None if the check was skipped
    checked_by: str = ""  # how the file was run, in words
    checked_on: str = ""  # and on which data
    figures: dict[str, object] = field(default_factory=dict)  # from the real runtime, such as the share of float's time
    runtime_rows: dict[str, str] = field(default_factory=dict)  # the same in words
    warnings: list[str] = field(default_factory=list)

    @property
    def has_collapsed(self) -> bool:
        return self.evaluation is not None and self.evaluation.has_collapsed

    def rows(self) -> dict[str, str]:
        """The figures in words, by label."""
        if self.evaluation is None:
            return _size_row(self)
        return _checked_rows(self, self.evaluation.rows(), self.evaluation.verdict)

    def to_dict(self) -> dict[str, object]:
        """Plain data, for JSON."""
        return {
            "path": str(self.path),
            "files": list(map(str, self.files)),
            "format": self.format,
            "recipe": self.plan.recipe,
            "totals": self.plan.totals.model_dump(),
            "blocks": self.blocks,
            "size": self.size,
            "float_size": self.float_size,
            "calibrated_on": self.calibrated_on,
            "evaluation": self.evaluation and self.evaluation.to_dict(),
            "checked_by": self.checked_by,
            "checked_on": self.checked_on,
            **self.figures,
            "warnings": self.warnings,
        }

    def __str__(self) -> str:
        rows = labelled_lines(self.rows())
        return "\n".join([*rows, *dict.fromkeys([*self.plan.warnings, *self.warnings])])


@dataclass(frozen=True)
class FileEvaluation(Evaluation):
    path: Path
    format: str
    size: int  # in bytes
    float_size: int
    checked_by: str  # how the file was run, in words
    checked_on: str
    runtime_figures: dict[str, object] = field(default_factory=dict)  # such as the share of float's time
    runtime_rows: dict[str, str] = field(default_factory=dict)  # the same in words

    def rows(self) -> dict[str, str]:
        return _checked_rows(self, super().rows(), self.verdict)


def _checked_rows(file: Outcome | FileEvaluation, figures: dict[str, str], verdict: str) -> dict[str, str]:
    """As `quantize` and `evaluate` show a check."""
    method = {"checked by": file.checked_by, "checked on": file.checked_on}
    return method | figures | _size_row(file) | file.runtime_rows | {"verdict": verdict}


def _size_row(file: Outcome | FileEvaluation) -> dict[str, str]:
    return {"size": f"{in_bytes(file.size)} (float: {in_bytes(file.float_size)})"}
