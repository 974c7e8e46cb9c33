"""The layers that get one setting together, and the settings that they may have."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from scipy.cluster.hierarchy import DisjointSet

from analyzer import Facts

from ..planning.decide import rules_for
from ..planning.plan import LayerPlan, Plan
from ..planning.recipe import Recipe, Rule, built_in_recipes, load_recipe
from ..planning.specs import InputSpec, WeightSpec
from ..targets import TARGETS

Inputs = Literal["float", "planned", "token", "balanced"]

WIDTHS = range(2, 9)
BALANCE = 0.5

_GROUP_SIZES = (128, 64, 32)


@dataclass(frozen=True)
class Setting:
    weight: WeightSpec | None
    inputs: Inputs


FLOAT = Setting(None, "float")


@dataclass(frozen=True, eq=False)
class Unit:
    """Layers that share an input or a weight."""

    layers: dict[str, LayerPlan]  # as the recipe would quantize them
    skipped: bool  # by the recipe
    pinned: bool  # to that action
    fixed: frozenset[str]  # what rules spell out, such as "weights.bits", or "activations" for all of them
    target: str

    @property
    def lead(self) -> LayerPlan:
        return max(self.layers.values(), key=lambda layer: layer.input is not None)

    def planned(self, setting: Setting) -> dict[str, LayerPlan]:
        action = "skip" if setting == FLOAT else "quantize"
        return {
            name: layer.model_copy(
                update={"action": action, "weight": setting.weight, "input": _input(layer, setting.inputs)}
            )
            for name, layer in self.layers.items()
        }

    def runs(self, setting: Setting) -> bool:
        """Whether the recipe's target can run it."""
        return not any(map(TARGETS[self.target].refusal, self.planned(setting).values()))

    def weight(self, **changes: Any) -> WeightSpec:
        """The recipe's setting, with those of the changes that no rule forbids."""
        assert self.lead.weight
        allowed = {key: value for key, value in changes.items() if f"weights.{key}" not in self.fixed}
        return self.lead.weight.model_copy(update=allowed)

    def regrouped(self, weight: WeightSpec) -> WeightSpec | None:
        """Groups for a weight that has one scale per channel, and the reverse."""
        if self.fixed & {"weights.granularity", "weights.group_size"} or weight.granularity == "tensor":
            return None
        if weight.granularity == "group":
            return weight.model_copy(update={"granularity": "channel", "group_size": None})
        width = self.lead.size.params // max(self.lead.size.channels, 1)
        size = next((size for size in _GROUP_SIZES if width % size == 0 and width > size), None)
        if size is None or any(each.kind not in ("linear", "experts", "embedding") for each in self.layers.values()):
            return None
        return weight.model_copy(update={"granularity": "group", "group_size": size})

    def input_choices(self) -> Iterator[Inputs]:
        """From the recipe's own to the most elaborate. Only a matrix product can scale each token by itself."""
        yield "planned"
        readers = [layer for layer in self.layers.values() if layer.input]
        given = self.lead.input
        if not given or "activations" in self.fixed or any(each.kind not in ("linear", "experts") for each in readers):
            return
        if given.granularity != "token":
            yield "token"
        if not given.balance and all(each.kind == "linear" for each in readers):
            yield "balanced"


def _input(layer: LayerPlan, inputs: Inputs) -> InputSpec | None:
    if layer.input is None or inputs in ("float", "planned"):
        return layer.input if inputs == "planned" else None
    balance = BALANCE if inputs == "balanced" else layer.input.balance
    return layer.input.model_copy(update={"mode": "dynamic", "granularity": "token", "balance": balance})


def opened(recipe: Recipe) -> Recipe:
    """The recipe with no layer skipped, which tells how each would be quantized."""
    return recipe.model_copy(update={"skip": [], "rules": [rule for rule in recipe.rules if rule.action != "skip"]})


def find_units(facts: Facts, structural: Plan, widest: Plan, recipe: Recipe) -> list[Unit]:
    """`widest` is the plan of the opened recipe.

    All that the user wrote is pinned. A built-in recipe's rules pin its weight settings and what its target cannot run.
    """
    built_in = built_in_recipes()
    own_skip = all(set(recipe.skip) != set(load_recipe(name).skip) for name in built_in)
    everywhere = {"weights.rounding"} if "rounding" in recipe.weights.model_fields_set else set()
    pinned, fixed = set(), {}
    for name, layer in structural.layers.items():
        rules = rules_for(name, facts, recipe)
        own = [rule for rule in rules if not rule.place.startswith(tuple(map(str, built_in.values())))]
        if own or ((rules or own_skip) and not layer.quantized):
            pinned.add(name)
        fixed[name] = everywhere | {key for rule in rules for key in _weight_keys(rule)}
        fixed[name] |= {"activations" for rule in own if "activations" in rule.model_fields_set}

    def unit(names: list[str]) -> Unit:
        deciding = [name for name in names if name in pinned] or names
        lead = widest.layers[deciding[0]]
        readers = next((group for group in widest.shared_inputs if deciding[0] in group), ())
        layers = {
            name: widest.layers[name].model_copy(
                update={"weight": lead.weight, **({"input": lead.input} if name in readers else {})}
            )
            for name in names
        }
        skipped = not all(structural.layers[name].quantized for name in deciding)
        keys = frozenset(key for name in names for key in fixed[name])
        return Unit(layers, skipped, deciding[0] in pinned, keys, widest.target)

    units = []
    for names in _groups(widest):
        ruled = [structural.layers[name] for name in names if name in pinned] or [widest.layers[name] for name in names]
        inputs = {(each.input and each.input.number_type) for each in ruled if each.kind != "embedding"}
        agree = len({each.weight for each in ruled}) < 2 and len(inputs) < 2
        units += [unit(names)] if agree else [unit([name]) for name in names]  # rules come before sharing
    return units


def _weight_keys(rule: Rule) -> list[str]:
    return [f"weights.{key}" for key in (*rule.weights.model_fields_set, "granularity")] if rule.weights else []


def _groups(plan: Plan) -> list[list[str]]:
    sets = DisjointSet(plan.layers)
    for first, *others in (*plan.shared_inputs, *([name, *layer.tied_to] for name, layer in plan.layers.items())):
        for other in others:
            sets.merge(first, other)
    groups: dict[str, list[str]] = {}
    for name in plan.layers:
        groups.setdefault(sets[name], []).append(name)
    return list(groups.values())
