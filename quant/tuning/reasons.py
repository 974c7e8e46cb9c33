"""Writes what was measured into the chosen plan."""

from collections import Counter
from collections.abc import Mapping

from analyzer.errors import listed

from ..plans.measured import Measured, Point
from ..plans.plan import LayerPlan, Plan
from .allocator import Allocator, Trial
from .costs import point, rounded
from .menus import Menu, Option
from .scores import LayerScores, Scores
from .units import FLOAT, Setting, Unit

_BY_GRADIENTS = "Each score is worked out from the gradients of one pass over the data, with all other layers in float."
_BY_TRIALS = "Each score is scaled from runs of the model, with all other layers in float."


def explained(
    allocator: Allocator, best: Trial, uniform: Trial | None, structural: Plan, menus: list[Menu], scores: Scores
) -> Plan:
    plan = allocator.plan(best.choice).model_copy(deep=True)
    figures: dict[str, float] = {}
    labels: Counter[str] = Counter()
    for menu, option in zip(menus, allocator.chosen(best.choice).values(), strict=True):
        unit = menu.unit
        usual = next((each for each in allocator.options[unit] if each.setting == menu.usual), None)
        if usual is None:
            finding = "" if unit.skipped else "the target cannot run it quantized"
        elif not any(scores.layers[name].reached for name in unit.layers):
            finding = "not measured, as the data never reached it"
        else:
            finding = _finding(unit, option, usual, scores)
            figures |= dict.fromkeys(unit.layers, rounded(usual.damage))
            labels[_label(unit, usual.setting)] += 1
        for name in unit.layers:
            plan.layers[name].why = _why(finding, unit, plan.layers[name], structural.layers[name])

    known = {name: scores.layers[name] for name in plan.layers if name in scores.layers}
    if names := [name for name, each in known.items() if not each.reached]:
        plan.warnings.append(f"The data never reached {listed(names)}, so a typical damage was assumed. Give more.")

    def point_of(trial: Trial) -> Point:
        return point(allocator.plan(trial.choice), trial.predicted, trial.measured)

    plan.measured = Measured(
        metric=scores.metric,
        goal=allocator.goal.kind,
        budget=allocator.goal.value,
        tuned=point_of(best),
        uniform=point_of(uniform) if uniform else None,
        sensitivity={name: figures[name] for name in plan.layers if name in figures},
        setting=max(labels, key=labels.__getitem__, default=""),
        method=_method(known),
        curve=[point_of(Trial(choice, allocator.predicted(choice), None)) for choice in allocator.curve()],
    )
    return plan


def _method(scores: Mapping[str, LayerScores]) -> str:
    tried = [name for name, each in scores.items() if each.needs_trial]
    if len(tried) == sum(each.reached for each in scores.values()):
        return _BY_TRIALS
    return _BY_GRADIENTS + (f" Those of {listed(tried)} are scaled from runs of the model." if tried else "")


def _finding(unit: Unit, option: Option, usual: Option, scores: Scores) -> str:
    how = "trials" if any(scores.layers[name].needs_trial for name in unit.layers) else "gradients"
    whose = "alone" if len(unit.layers) == 1 else f"for the {len(unit.layers)} layers that share its setting"
    if option.setting == FLOAT:
        setting = _label(unit, usual.setting)
        return f"kept in float: {scores.metric} {usual.damage:.2g} {whose} at {setting}, measured by {how}"
    if option.setting.inputs == "wide":
        return (
            f"fragile: {scores.metric} {usual.damage:.2g} {whose} at {_label(unit, usual.setting)}, measured by {how}"
        )
    return f"{scores.metric} {option.damage:.2g} {whose}, measured by {how}"


def _label(unit: Unit, setting: Setting) -> str:
    inputs = unit.lead.input if setting.inputs != "float" else None
    weights = f"{setting.weight and setting.weight.number_type} weights"
    return f"{weights} and {inputs.number_type} inputs" if inputs else weights


def _why(finding: str, unit: Unit, layer: LayerPlan, structural: LayerPlan) -> str:
    """The recipe's reason stays for as long as it is still the reason."""
    if layer.quantized:
        reason = layer.why
    elif not structural.quantized:
        reason = structural.why
    else:
        reason = "shares its setting with a layer that is pinned in float" if unit.pinned and unit.skipped else ""
    return "; ".join(filter(None, (finding, reason)))
