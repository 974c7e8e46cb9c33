"""What a tuned plan says about how it was measured."""

from typing import Literal

from pydantic import field_validator

from .specs import Schema

GoalKind = Literal["weight_bits", "size", "float_macs", "max_kl", "max_time"]


class Point(Schema):
    """One plan's cost and damage."""

    weight_bits: float  # on average, with layers in float at their real width
    float_macs: float  # a share, from 0 to 1
    bytes: int
    damage: float
    predicted: float | None = None  # the sum of the layers' scores
    time: float | None = None  # as a share of the float model's on the target, if it was measured
    ran: bool = True  # False if `damage` is only that prediction


class Measured(Schema):
    metric: str  # "KL", "relative error", or the name of the user's function. Lower is better.
    goal: GoalKind
    budget: float
    tuned: Point  # this plan as a whole, on data kept aside from the search
    uniform: Point | None = None  # the same for the best untuned plan within the budget, if there is one
    # By layer: the damage at `setting` when only it, and the layers that must have the same setting, are quantized.
    sensitivity: dict[str, float] = {}
    setting: str = ""
    method: str = "Each score comes from a run of the model, with all other layers in float."
    curve: list[Point] = []  # the best plans at other budgets

    @field_validator("curve")
    @classmethod
    def _predicted_unless_told(cls, curve: list[Point]) -> list[Point]:
        """A point of the curve that gives only one damage gives its prediction."""
        return [
            point.model_copy(update={"predicted": point.damage, "ran": False}) if point.predicted is None else point
            for point in curve
        ]
