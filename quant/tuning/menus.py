"""The settings that each unit may have, and their damage."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from statistics import median

from ..plans.specs import WeightSpec
from ..targets.target import WIDTHS, regrouped
from .scores import LayerScores, input_key, kernel_key, weight_key
from .units import FLOAT, Setting, Unit

USUAL_BITS = 4

_FLOAT_EXTRAS = 3  # float strays this much further than any quantized setting
_WIDE_EXTRAS = 10  # 16-bit inputs double a layer's time, which a goal on the weights does not count


@dataclass(frozen=True)
class Option:
    setting: Setting
    damage: float
    extras: int = 0  # how far it strays from the recipe, bit widths aside


@dataclass(frozen=True, eq=False)
class Menu:
    unit: Unit
    may_float: bool
    extras: dict[Setting, int]  # of each quantized setting, the recipe's own first

    @property
    def settings(self) -> list[Setting]:
        """All that is scored."""
        return [*self.extras, *(Setting(weight, "float") for weight in self.trial_weights)]

    @property
    def usual(self) -> Setting | None:
        """The setting that stands for the unit's sensitivity."""

        def distance(setting: Setting) -> tuple[int, int]:
            assert setting.weight
            return abs(setting.weight.bits - USUAL_BITS), self.extras[setting]

        return min(self.extras, key=distance, default=None)

    @property
    def trial_weights(self) -> list[WeightSpec]:
        """The usual and the narrowest, rounded to nearest so that a trial needs no calibration."""
        weights = [setting.weight for setting in (self.usual, *self.extras) if setting and setting.weight]
        chosen = [weights[0], min(weights, key=lambda weight: weight.bits)] if weights else []
        return list(dict.fromkeys(weight.model_copy(update={"rounding": "nearest"}) for weight in chosen))

    def keeping(self, is_kept: Callable[[WeightSpec], bool]) -> "Menu":
        """With only such weights, unless it has none."""
        extras = {each: count for each, count in self.extras.items() if each.weight and is_kept(each.weight)}
        return replace(self, extras=extras or self.extras)

    def options(self, damage: Mapping[Setting, float]) -> list[Option]:
        options = [Option(setting, damage[setting], extras) for setting, extras in self.extras.items()]
        if self.may_float or not options:
            extras = 0 if self.unit.skipped else max(self.extras.values(), default=0) + _FLOAT_EXTRAS
            options.append(Option(FLOAT, 0.0, extras))
        return options


def menu_for(unit: Unit, widths_are_free: bool) -> Menu:
    """If widths are not free, only MACs are paid for, so a unit without any keeps the recipe's action."""
    held = unit.pinned or not (widths_are_free or any(layer.size.macs for layer in unit.layers.values()))
    if held and unit.skipped:
        return Menu(unit, True, {})
    asked = Setting(unit.weight(), "planned")
    frees_weights = widths_are_free and not unit.fixed & {"weights.bits", "weights.format"}
    offers = dict(_free_widths(unit) if frees_weights else _fixed_widths(unit))
    extras = {setting: count for setting, count in offers.items() if unit.runs(setting)}
    if not (extras or unit.skipped):
        extras = {asked: 0}
    can_widen = any(setting.inputs == "wide" for setting in extras)
    return Menu(unit, unit.skipped or not (held or can_widen), extras)


def _free_widths(unit: Unit) -> Iterator[tuple[Setting, int]]:
    planned = unit.weight()
    for weight in filter(unit.allows, unit.target.weight_choices(unit.lead)):
        if weight.bits < WIDTHS[-1] and "weights.rounding" not in unit.fixed:
            weight = weight.model_copy(update={"rounding": "gptq"})
        is_regrouped = not weight.blocks and weight.group_size != planned.group_size
        departures = is_regrouped + (weight.asymmetric != planned.asymmetric)
        for rank, inputs in enumerate(unit.input_choices()):
            if inputs != "balanced" or weight.bits == WIDTHS[-1]:  # narrow weights cannot take on more range
                yield Setting(weight, inputs), departures + (_WIDE_EXTRAS if inputs == "wide" else rank)


def _fixed_widths(unit: Unit) -> Iterator[tuple[Setting, int]]:
    planned, best, inputs = unit.weight(), unit.weight(rounding="gptq"), list(unit.input_choices())
    settings = [Setting(planned, "planned"), *(Setting(best, each) for each in inputs)]
    if planned.bits < WIDTHS[-1] and planned.granularity == "channel":
        grouped = next(filter(unit.allows, regrouped(unit.lead, best)), None)
        settings += [Setting(grouped, inputs[-1])] if grouped else []
    return ((setting, rank) for rank, setting in enumerate(dict.fromkeys(settings)))


def damages_of(menus: list[Menu], scores: Mapping[str, LayerScores]) -> list[dict[Setting, float]]:
    """By menu. A layer that the data never reached gets the median damage of those that it did."""
    alike = defaultdict(list)
    for known in scores.values():
        if known.reached:
            for key, value in known.damages.items():
                alike[key].append(value)
    typical = {key: median(values) for key, values in alike.items()}

    def damage(menu: Menu, setting: Setting) -> float:
        total = 0.0
        for name, layer in menu.unit.planned(setting).items():
            assert layer.weight
            known = scores[name].damages if scores[name].reached else typical
            balanced = weight_key(layer.weight, layer.input.balance if layer.input else 0.0)
            rounding_noise = 4.0**-layer.weight.bits  # if no layer at all was measured so
            total += known.get(balanced, known.get(weight_key(layer.weight, 0.0), rounding_noise))
            total += known.get(input_key(layer.input), 0.0) if layer.input else 0.0
            if block := menu.unit.target.input_block(layer):
                total += known.get(kernel_key(block), 0.0)
        return total

    return [{setting: damage(menu, setting) for setting in menu.extras} for menu in menus]
