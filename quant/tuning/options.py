"""Which settings are tried on each unit, and the damage that follows for all that it may have."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import exp, log

import numpy as np

from ..planning.specs import WeightSpec
from .units import FLOAT, WIDTHS, Setting, Unit

MEASURED_WIDTHS = (2, 4)
USUAL_WIDTH = 4

_PER_BIT = 4  # one more bit halves the step, and damage goes with its square
_LEAST = 1e-30


@dataclass(frozen=True)
class Option:
    setting: Setting
    damage: float
    extras: int = 0  # how far it strays from the recipe, bit widths aside
    scaled: bool = False  # from runs at other widths


@dataclass
class Menu:
    """A unit's settings. Those in `exact` are each run. Those in `narrow` are scaled from the runs in `anchors`."""

    unit: Unit
    may_float: bool
    exact: list[Setting] = field(default_factory=list)
    narrow: list[WeightSpec] = field(default_factory=list)
    anchors: list[Setting] = field(default_factory=list)

    @property
    def trials(self) -> list[Setting]:
        return self.anchors + self.exact

    @property
    def usual(self) -> Setting | None:
        """The trial that stands for the unit's sensitivity."""
        usual = (each for each in self.anchors if each.weight and each.weight.bits == USUAL_WIDTH)
        return next(usual, next(iter(self.trials), None))

    def options(self, damage: Mapping[Setting, float]) -> list[Option]:
        options = [Option(setting, damage[setting], extras) for extras, setting in enumerate(self.exact)]
        # A balanced input changes the weights, so what was measured of them alone no longer holds.
        inputs = [each for each in options if each.setting.inputs != "balanced"] or [
            Option(Setting(None, "planned"), 0)
        ]
        for weight in self.narrow:
            alone, regrouped = self._scaled(weight, damage), weight.granularity != self.narrow[0].granularity
            scaled = Setting(weight, "float") not in damage
            for base in inputs:
                if self.unit.runs(setting := Setting(weight, base.setting.inputs)):
                    options.append(Option(setting, alone + base.damage, base.extras + regrouped, scaled))
        if self.may_float or not options:
            options.append(Option(FLOAT, 0.0, 0 if self.unit.skipped else len(self.exact) + 2))
        return options

    def _scaled(self, weight: WeightSpec, damage: Mapping[Setting, float]) -> float:
        measured = {each.weight: max(damage[each], _LEAST) for each in self.anchors if each.weight}
        plain = {each.bits: value for each, value in measured.items() if each.granularity == self.narrow[0].granularity}
        above = min((bits for bits in plain if bits >= weight.bits), default=max(plain))
        between = exp(np.interp(weight.bits, list(plain), [log(value) for value in plain.values()]))
        # At few bits the damage can level off, so a line between two runs may be too hopeful.
        value = plain[above] * _PER_BIT ** (above - weight.bits)
        value = max(value, between) if weight.bits < above else value
        for other, figure in measured.items():
            if other.granularity == weight.granularity != self.narrow[0].granularity:
                value *= figure / plain[other.bits]
        return float(value)


def menu_for(unit: Unit, widths_are_free: bool) -> Menu:
    """If widths are not free, only MACs are paid for, so a unit without any keeps the recipe's action."""
    held = unit.pinned or not (widths_are_free or any(layer.size.macs for layer in unit.layers.values()))
    menu = Menu(unit, may_float=unit.skipped or not held)
    if held and unit.skipped:
        return menu
    planned, inputs = unit.weight(), list(unit.input_choices())
    if widths_are_free and planned.format == "int" and "weights.bits" not in unit.fixed:
        widths = WIDTHS[:-1] if unit.lead.input else WIDTHS
        plain = [unit.weight(bits=bits, **({"rounding": "gptq"} if bits < WIDTHS[-1] else {})) for bits in widths]
        plain = [weight for weight in plain if unit.runs(Setting(weight, "planned"))]
        others = [each for weight in plain if (each := unit.regrouped(weight)) and unit.runs(Setting(each, "planned"))]
        tried = [each for each in plain if each.bits in MEASURED_WIDTHS]
        menu.anchors = [Setting(each, "float") for each in tried + [w for w in others if w.bits == USUAL_WIDTH]]
        menu.narrow = plain + others
        exact = [Setting(unit.weight(bits=WIDTHS[-1]), each) for each in inputs if unit.lead.input]
    else:
        best = unit.weight(rounding="gptq")
        exact = [Setting(planned, "planned"), *(Setting(best, each) for each in inputs)]
        if planned.bits < WIDTHS[-1] and planned.granularity == "channel" and (grouped := unit.regrouped(best)):
            exact.append(Setting(grouped, inputs[-1]))
    asked = None if unit.skipped else Setting(planned, "planned")
    menu.exact = [setting for setting in dict.fromkeys(exact) if setting == asked or unit.runs(setting)]
    return menu
