"""A tuned plan's sensitivity scores, and the words for what they measure."""

from math import isfinite
from typing import NamedTuple

from analyzer.errors import listed

from ..plans.measured import Measured
from ..plans.name_patterns import named
from ..plans.plan import Plan
from ..plans.sharing import sharing_groups
from ..targets import TARGETS


class Score(NamedTuple):
    """The damage of some layers that were scored together."""

    layers: tuple[str, ...]
    damage: float

    def text(self, layer: str, measured: Measured) -> str:
        others = listed(name for name in self.layers if name != layer)
        setting = f" with {measured.setting}" if measured.setting else ""
        return f"{measured.metric} {self.damage:.3g}{setting}, " + (f"together with {others}" if others else "alone")


def scores_of(plan: Plan) -> dict[str, Score]:
    """By layer. Layers that must have one setting were scored together, unless their scores differ."""
    if plan.measured is None:
        return {}
    damages = {name: damage for name, damage in plan.measured.sensitivity.items() if isfinite(damage)}
    # A shared input binds its readers only if it is quantized.
    readers = plan.shared_inputs if any(layer.input for layer in plan.layers.values()) else []
    return {
        name: Score(tuple(other for other in group if damages.get(other) == damages[name]), damages[name])
        for group in sharing_groups(plan, [*readers, *TARGETS[plan.target].fused(plan)])
        for name in group
        if name in damages
    }


def what_was_scored(plan: Plan, measured: Measured, scores: dict[str, Score]) -> str:
    setting = f"with {measured.setting}" if measured.setting else "when quantized"
    sentences = [f"A score is the {measured.metric} that a layer causes {setting}, whatever the plan then gave it."]
    if shared := [name for name, score in scores.items() if len(score.layers) > 1]:
        sentences.append(f"These share a score with the layers that must have the same setting: {named(shared)}.")
    sentences.append(measured.method)
    if unscored := [name for name in plan.layers if name not in scores]:
        sentences.append(f"{len(scores):,} of {len(plan.layers):,} layers have a score, but not {listed(unscored, 4)}.")
    return " ".join(sentences)
