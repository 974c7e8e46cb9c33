"""Writes what was measured into the chosen plan."""

from analyzer.passes.blind_spots import listed

from ..planning.measured import Measured
from ..planning.plan import LayerPlan, Plan
from .choosing import Chooser
from .costs import point, rounded
from .options import Menu, Option
from .sensitivity import Sensitivity
from .units import FLOAT, Setting, Unit


def explained(chooser: Chooser, structural: Plan, menus: list[Menu], sensitivity: Sensitivity) -> Plan:
    best, uniform = chooser.choose()
    plan, metric = chooser.plan(best.choice).model_copy(deep=True), chooser.measurer.metric.name
    figures: dict[str, float] = {}
    settings = []
    for menu, damage, option in zip(menus, sensitivity.damage, chooser.chosen(best.choice).values(), strict=True):
        unit, usual = menu.unit, menu.usual
        if usual is None:
            finding = "" if unit.skipped else "the target cannot run it quantized"
        elif unit in sensitivity.unreached:
            finding = "not measured, as the data never reached it"
        else:
            finding = _finding(unit, option, metric, usual, damage[usual])
            figures |= dict.fromkeys(unit.layers, rounded(damage[usual]))
            settings.append(_label(unit, usual))
        for name in unit.layers:
            plan.layers[name].why = _why(finding, unit, plan.layers[name], structural.layers[name])

    if names := [name for unit in sensitivity.unreached for name in unit.layers]:
        plan.warnings.append(f"The data never reached {listed(names)}, so a typical damage was assumed. Give more.")
    plan.measured = Measured(
        metric=metric,
        goal=chooser.goal.kind,
        budget=chooser.goal.value,
        tuned=point(plan, best.damage),
        uniform=point(chooser.plan(uniform.choice), uniform.damage) if uniform else None,
        sensitivity={name: figures[name] for name in plan.layers if name in figures},
        setting=max(settings, key=settings.count, default=""),
        curve=[point(chooser.plan(choice), chooser.predicted(choice)) for choice in chooser.curve()],
    )
    return plan


def _finding(unit: Unit, option: Option, metric: str, usual: Setting, usual_damage: float) -> str:
    how = "alone" if len(unit.layers) == 1 else "with the layers that share its input or weight"
    reference = f"{usual_damage:.2g} {how} at {_label(unit, usual)}"
    if option.setting == FLOAT:
        return f"kept in float: measured {metric} {reference}"
    if option.scaled:
        return f"{metric} about {option.damage:.2g}, from a measured {reference}"
    return f"measured {metric} {option.damage:.2g} {how}"


def _label(unit: Unit, setting: Setting) -> str:
    bits = unit.lead.input.number_type if unit.lead.input and setting.inputs != "float" else None
    return f"{setting.weight and setting.weight.number_type} weights" + (f" and {bits} inputs" if bits else "")


def _why(finding: str, unit: Unit, layer: LayerPlan, structural: LayerPlan) -> str:
    """The recipe's reason stays for as long as it is still the reason."""
    if layer.quantized:
        reason = layer.why.partition("; per channel, as")[0]
    elif structural.quantized:
        reason = (
            "shares an input or weight with a layer that is pinned in float" if unit.pinned and unit.skipped else ""
        )
    else:
        reason = structural.why
    return "; ".join(filter(None, (finding, reason)))
