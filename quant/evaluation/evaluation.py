"""The figures and the verdict of a comparison."""

from dataclasses import dataclass, field, replace
from math import isfinite
from typing import NamedTuple

from ..plans.summary import labelled_lines
from .judge import Verdict

_DO_NOT_DEPLOY = "QUALITY HAS COLLAPSED. This model no longer computes what the float model does: do not deploy it."
COLLAPSE = (
    f"{_DO_NOT_DEPLOY} "
    "Calibrate on data like the real thing, use more bits, or let `quantplan tune` find the layers that hurt."
)

# Each figure's line. The counts appear in the lines of their shares.
_LINES = {
    "accuracy": "{accuracy:.1%} of {labelled samples:,.0f} labelled samples (float: {float accuracy:.1%})",
    "agreement": "{agreement:.1%}",
    "pixel agreement": "{pixel agreement:.1%} of {pixels:,.0f} pixels",
    "KL": "{KL:.3g} nats per prediction",
    "cosine": "{cosine:.4f}",
    "ranking": "{ranking:.1%} of {ranked pairs:,.0f} pairs of samples keep their order",
    "matched": "{matched:.1%} of {detections:,.0f} confident detections",
    "new detections": "{new detections:,.0f}",
    "IoU": "{IoU:.3f} on average",
    "score shift": "{score shift:.3f} on average",
}


class Choices(NamedTuple):
    """The top class of each sample, in order."""

    found: list[int]
    expected: list[int]  # by the float model
    classes: int  # how many there are


@dataclass(frozen=True)
class Evaluation:
    metric: str
    why: str  # that metric was chosen
    damage: float  # lower is better
    verdict: Verdict  # "unknown" where no metric that fits had anything to judge
    figures: dict[str, float]  # the task's own, such as agreement, KL, cosine or IoU
    errors: dict[str, float]  # by output: relative, in the Euclidean norm. Detections have none.
    warnings: list[str]
    choices: Choices | None = field(default=None, repr=False, compare=False, kw_only=True)  # of a classifier

    @property
    def has_collapsed(self) -> bool:
        return self.verdict == "collapsed"

    def in_doubt(self) -> "Evaluation":
        """For a check that did not see all: it can find a collapse, but cannot rule one out."""
        return replace(self, verdict="unknown") if self.verdict == "kept" else self

    def collapsed_by(self, cause: str) -> "Evaluation":
        """With the cause and its cure in place of the usual advice."""
        others = [each for each in self.warnings if each != COLLAPSE]
        return replace(self, verdict="collapsed", warnings=[*others, f"{_DO_NOT_DEPLOY} {cause}"])

    def to_dict(self) -> dict[str, object]:
        """Plain data for JSON, which has no NaN: a figure that is not finite is None."""
        plain = {key: getattr(self, key) for key in ("metric", "why", "damage", "verdict")}
        plain["warnings"] = list(self.warnings)
        for key, table in (("figures", self.figures), ("errors", self.errors)):
            plain[key] = {name: value if isfinite(value) else None for name, value in table.items()}
        return plain

    def rows(self) -> dict[str, str]:
        """The figures in words, by label."""
        rows = {"judged by": f"{self.metric}, as {self.why}"}
        rows |= {name: line.format_map(self.figures) for name, line in _LINES.items() if name in self.figures}
        if "predictions" in self.figures:
            rows["agreement"] += f" of {self.figures['predictions']:,.0f} predictions"
        if self.metric not in rows:
            rows["damage"] = f"{self.damage:.3g}"
        if self.errors:
            first, *others = self.errors
            rows["output error"] = f"{self.errors[first]:.2%} against the float model"
            if others:
                worst = max(others, key=self.errors.__getitem__)
                rows["other outputs"] = f"at worst {self.errors[worst]:.2%}, in {worst}"
        return rows

    def __str__(self) -> str:
        return "\n".join([*labelled_lines(self.rows()), *self.warnings])
