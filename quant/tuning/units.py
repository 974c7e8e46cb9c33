"""The layers that get one setting together, and the settings that they may have."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from analyzer import Facts

from ..planning.decisions import reason_for, rules_for
from ..plans.plan import LayerPlan, Plan
from ..plans.recipe import Recipe, Rule, built_in_recipes, load_recipe
from ..plans.sharing import sharing_groups
from ..plans.specs import WIDE_BITS, InputSpec, WeightSpec
from ..targets import TARGETS, Target

Inputs = Literal["float", "planned", "token", "balanced", "wide"]

BALANCE = 0.5


@dataclass(frozen=True)
class Setting:
    weight: WeightSpec | None
    inputs: Inputs


FLOAT = Setting(None, "float")


@dataclass(frozen=True, eq=False)
class Unit:
    """Layers that share a quantized input or a weight, or that the target runs as one."""

    layers: dict[str, LayerPlan]  # as the recipe would quantize them
    skipped: bool  # by the recipe
    pinned: bool  # to that action
    fixed: frozenset[str]  # what rules spell out, such as "weights.bits", or "activations" for all of them
    target: Target

    @property
    def lead(self) -> LayerPlan:
        return max(self.layers.values(), key=lambda layer: layer.input is not None)

    def planned(self, setting: Setting) -> dict[str, LayerPlan]:
        action = "skip" if setting == FLOAT else "quantize"
        return {
            name: layer.model_copy(
                update={"action": action, "weight": setting.weight, "input": self.input_of(name, setting.inputs)}
            )
            for name, layer in self.layers.items()
        }

    def runs(self, setting: Setting) -> bool:
        """Whether the recipe's target can run it."""
        return not any(map(self.target.refusal, self.planned(setting).values()))

    def times(self, setting: Setting) -> list[float]:
        return self.target.times(self.planned(setting).values())

    def weight(self, **changes: object) -> WeightSpec:
        """The recipe's setting, with those of the changes that no rule forbids."""
        assert self.lead.weight
        allowed = {key: value for key, value in changes.items() if f"weights.{key}" not in self.fixed}
        return self.lead.weight.model_copy(update=allowed)

    def allows(self, weight: WeightSpec) -> bool:
        """Whether it keeps to all that rules have spelt out, and fits every layer's width."""
        keys = (key.removeprefix("weights.") for key in self.fixed if key.startswith("weights."))
        fits = all(layer.size.width % weight.width_step == 0 for layer in self.layers.values())
        return fits and all(getattr(weight, key) == getattr(self.lead.weight, key) for key in keys)

    def input_of(self, name: str, inputs: Inputs) -> InputSpec | None:
        planned = self.layers[name].input
        if planned is None or inputs == "float":
            return None
        if inputs == "planned":
            return planned
        if inputs == "wide":
            return planned.model_copy(update={"bits": WIDE_BITS})
        balance = BALANCE if inputs == "balanced" else planned.balance
        return planned.model_copy(update={"mode": "dynamic", "granularity": "token", "balance": balance})

    def input_choices(self) -> Iterator[Inputs]:
        """From the recipe's own to the most elaborate. Only a matrix product can scale each token by itself."""
        yield "planned"
        readers = [layer for layer in self.layers.values() if layer.input]
        given = self.lead.input
        if not given or given.group_size or "activations" in self.fixed:
            return
        if self.target.has_wide_inputs:
            yield "wide"
        elif all(each.kind in ("linear", "experts") for each in readers):
            if given.granularity != "token":
                yield "token"
            if not given.balance and all(each.kind == "linear" for each in readers):
                yield "balanced"


def plan_with(base: Plan, settings: Mapping[Unit, Setting]) -> Plan:
    layers = {name: layer for unit, setting in settings.items() for name, layer in unit.planned(setting).items()}
    return base.model_copy(update={"layers": {name: layers[name] for name in base.layers}})


def opened(recipe: Recipe) -> Recipe:
    """The recipe with no layer skipped, which tells how each would be quantized."""
    rules = [rule for rule in recipe.rules if rule.action != "skip"]
    return recipe.model_copy(update={"skip": [], "rules": rules, "only_if_faster": False})


def find_units(facts: Facts, structural: Plan, widest: Plan, recipe: Recipe) -> list[Unit]:
    """`widest` is the plan of the opened recipe.

    All that the user wrote is pinned. A built-in recipe's rules pin its weight settings and what its target cannot run,
    but a block type that they name is only a default for plans that are not tuned.
    """
    built_in, target = built_in_recipes(), TARGETS[widest.target]
    own_skip = all(set(recipe.skip) != set(load_recipe(name).skip) for name in built_in)
    everywhere = {"weights.rounding"} if "rounding" in recipe.weights.model_fields_set else set()
    pinned, fixed = set(), {}
    for name, layer in structural.layers.items():
        rules = rules_for(name, facts, recipe)
        own = [rule for rule in rules if not rule.place.startswith(tuple(map(str, built_in.values())))]
        if own or ((rules or own_skip) and not layer.quantized):
            pinned.add(name)
        binding = [rule for rule in rules if rule in own or not (rule.weights and rule.weights.blocks)]
        fixed[name] = everywhere | {key for rule in binding for key in _weight_keys(rule)}
        fixed[name] |= {"activations" for rule in own if "activations" in rule.model_fields_set}

    def unit(names: list[str]) -> Unit:
        deciding = [name for name in names if name in pinned] or names
        lead = widest.layers[deciding[0]]
        readers = next((group for group in widest.shared_inputs if deciding[0] in group), ())
        layers = {}
        for name in names:
            own = widest.layers[name]
            why = reason_for(name, facts, opened(recipe))
            given = lead.input if name in readers else own.input
            layers[name] = own.model_copy(update={"weight": lead.weight, "input": given, "why": why})
        skipped = not all(structural.layers[name].quantized for name in deciding)
        keys = frozenset(key for name in names for key in fixed[name])
        is_out_of_reach = not all(widest.layers[name].quantized for name in names)  # of the target
        is_pinned = deciding[0] in pinned or is_out_of_reach or lead.in_base.is_mxfp4
        return Unit(layers, skipped or is_out_of_reach, is_pinned, keys, target)

    # Weights alone may differ. Layers that share a quantized input cannot, or one would pay for the other's choice.
    quantized_inputs = [group for group in widest.shared_inputs if any(widest.layers[name].input for name in group)]
    units, fused = [], target.fused(widest)
    run_as_one = {name: group for group in fused for name in group}
    for names in sharing_groups(widest, [*quantized_inputs, *fused]):
        ruled = [structural.layers[name] for name in names if name in pinned] or [widest.layers[name] for name in names]
        inputs = {(each.input and each.input.number_type) for each in ruled if each.kind != "embedding"}
        agree = len({each.weight for each in ruled}) < 2 and len(inputs) < 2
        # Rules come before sharing, but not before the target.
        parts = [names] if agree else dict.fromkeys(tuple(run_as_one.get(name, [name])) for name in names)
        units += [unit(list(part)) for part in parts]
    return units


def _weight_keys(rule: Rule) -> list[str]:
    return [f"weights.{key}" for key in (*rule.weights.model_fields_set, "granularity")] if rule.weights else []
