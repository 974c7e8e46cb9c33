"""What one of our own plans or recipes would do to a model."""

from collections import defaultdict

from ..planning.decisions import decide, rules_for
from ..plans.document import Document
from ..plans.name_patterns import named
from ..plans.plan import Plan
from ..plans.recipe import Recipe, combined
from ..targets import TARGETS
from .patterns import EXACT, Syntax, glob, in_full
from .replay import CheckedModel, Finding, Location, Replay, Scheme, SmoothingMapping

_SYNTAX = Syntax(lambda text: in_full(text[3:]) if text.startswith("re:") else glob(text), "re:")


def replay_plan(document: Document, plan: Plan, subject: CheckedModel) -> Replay:
    found = Replay(document, subject.parts, set(subject.facts.layers), how_to_skip="Set its action to skip")
    for name, layer in plan.layers.items():
        found.match(name, ("layers", name), EXACT, layer.quantized or None)
    _adopt(found, plan)
    for index, pair in enumerate(plan.smoothing):
        at: Location = ("smoothing", index)
        if missing := [name for name in (pair.producer, *pair.consumers) if name not in subject.parts]:
            found.report("no-match", at, f"The model has no {missing[0]}.", "Make the plan again for this model.")
        else:
            found.mappings.append(SmoothingMapping(at, pair.producer, pair.consumers))
    for name, product in plan.matmuls.items():
        at = ("matmuls", name)
        if name not in subject.facts.products:
            if product.quantized:
                found.report("no-match", at, f"The model has no product {name}.", "Make the plan again for this model.")
            continue
        for side, proved in zip(("left", "right"), subject.facts.operand_ranges(name), strict=True):
            spec = getattr(product, side).input
            if product.quantized and spec and not (spec.signed or spec.asymmetric or proved.single_sided):
                message = f"The {side} operand of {name} is unsigned, but is not proved non-negative."
                found.report("unsigned", (*at, side), message, "Set `signed: true`.")
    return found


def replay_recipe(document: Document, recipe: Recipe, subject: CheckedModel, built_in: bool) -> Replay:
    """A built-in recipe is made for any model, so the planner's fall-back from groups to channels is part of it."""
    facts = subject.facts
    found = Replay(document, subject.parts, set(facts.layers), how_to_skip="Skip it by its role, or with a rule")
    inherited = len(recipe.rules) - len(document.data.get("rules") or [])
    rules = []
    for index, rule in enumerate(recipe.rules):
        at = ("rules", index - inherited) if index >= inherited else ("extends",)
        effect = (rule.weights, rule.activations) if rule.action == "quantize" else None
        if rule.match is not None:
            found.match(rule.match, at, EXACT if rule.match in facts.layers else _SYNTAX, effect)
        if rule.tower is not None and rule.tower not in facts.towers.values():
            found.report("no-match", at, f"No tower reads input {rule.tower!r}.", "Remove the rule, or name an input.")
        elif any(map(rule.matches, facts.layers)):
            rules.append(rule)
    sound = recipe.model_copy(update={"rules": rules})
    plan = decide(facts, sound, saved=subject.saved)
    _adopt(found, plan)
    by_name = {name for entry in found.entries if entry.effect is None for name in entry.takes}
    found.spared = plan.layers.keys() - found.schemes.keys() - by_name
    for name in () if built_in else found.schemes:
        weights = sound.weights
        for rule in rules_for(name, facts, sound):
            weights = combined(weights, rule.weights, rule.place) if rule.weights else weights
        found.schemes[name] = found.schemes[name]._replace(group_size=weights.group_size)
    return found


def _adopt(found: Replay, plan: Plan) -> None:
    target = TARGETS[plan.target]
    found.allowed = target.allowed_findings
    refused = defaultdict(list)
    for name, layer in plan.layers.items():
        if layer.quantized and name in found.reachable:
            weight = layer.weight and layer.weight.model_copy(update={"rounding": "nearest"})
            label = f"{weight or 'float'}, input {layer.input or 'float'}"
            found.schemes[name] = Scheme(label, weight.group_size if weight else None)
            if layer.input and not (layer.input.signed or layer.input.asymmetric):
                found.unsigned[name] = ("layers", name, "input")
            if reason := target.refusal(layer):
                refused[reason].append(name)
    for reason, names in refused.items():
        message = f"The target {target.name} cannot run {named(names)} as planned: {reason}."
        fix = "Give these layers a setting that it has, or make the plan again."
        found.findings.append(Finding("unserved", found.document.name, message, fix, tuple(names)))
