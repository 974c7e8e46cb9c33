"""What a tuned plan says about how it was measured."""

from typing import Literal

from .specs import Schema


class Point(Schema):
    """One plan's cost and damage."""

    weight_bits: float  # on average, with layers in float at their real width
    float_macs: float  # a share, from 0 to 1
    bytes: int
    damage: float


class Measured(Schema):
    metric: str  # "KL", "relative error", or the name of the user's function. Lower is better.
    goal: Literal["weight_bits", "float_macs", "max_kl"]
    budget: float
    tuned: Point  # this plan as a whole, on data kept aside from the search
    uniform: Point | None = None  # the same for the best untuned plan within the budget, if there is one
    sensitivity: dict[str, float] = {}  # by layer: the damage when it alone is quantized, at `setting`
    setting: str = ""
    curve: list[Point] = []  # the best plans at other budgets. Their damage is a sum over layers, not a run.
