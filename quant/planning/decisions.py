"""Facts and a recipe become a plan."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from math import ceil, floor, inf, isfinite

from analyzer import Facts, QuantplanError
from analyzer.errors import listed, suggest
from analyzer.ir.graph import Slot
from analyzer.ir.ops import names
from analyzer.passes.blind_spots import idle_weights, left_alone
from analyzer.passes.evidence import Link, cause
from analyzer.passes.ranges.interval import Interval

from ..plans.plan import Bounds, Evidence, LayerPlan, MatmulPlan, ModelSummary, Operand, Plan, SavedWeight, Size
from ..plans.recipe import Recipe, Rule, combined
from ..plans.specs import ActivationSpec, InputSpec, WeightSpec, input_spec
from ..targets import TARGETS
from .kv_cache import plan_kv_cache

_REASONS = {
    "first": "first layer: it reads the model's input",
    "last": "last layer: no layer comes after it",
    "shortcut": "shortcut: the only layer on one branch of a residual add",
    "depthwise": "depthwise: one input channel per group",
    "fpn": "fpn: part of a feature pyramid",
    "rpn": "rpn: its predictions select the regions that later layers read",
    "router": "router: its output chooses among experts",
    "expert_gate": "expert gate: it scales a shared expert",
    "expert": "expert: only some tokens meet it",
    "embedding": "embedding: a table look-up",
    "tied": "tied: another layer has the same weight",
    "tower": "tower: only one input reaches it",
    "direct": "direct: another module reads its weight",
    "unused": "unused: it runs, but nothing reads its result",
    "decoding": "decoding: it turns a softmax into a coordinate, by fixed weights",
    "head": "head: it comes after the last block",
    "selector": "selector: its result only feeds a ranking",
    "latent": "latent: it makes keys and values from their compressed form",
}
_SLOWER = "faster in float: in 8 bits it would cost more than it saves, with the conversions around it"
_TORCH_LAYERS = names(
    "Linear Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d Embedding EmbeddingBag RNN LSTM GRU"
)


def decide(facts: Facts, recipe: Recipe, fingerprint: str = "", saved: Mapping[str, SavedWeight] | None = None) -> Plan:
    """`saved` has the weights that the model's checkpoint holds another way, by parameter name."""
    for rule in recipe.rules:
        _check_rule(rule, facts)
    layers, chains = {}, defaultdict(list)
    for name, found in facts.layers.items():
        steps = facts.evidence(name)
        chains[tuple(steps)].append(name)
        layers[name] = layer = _decide_layer(name, facts, recipe, steps)
        if saved and (weight := next(iter(found.weights))) in saved:
            layer.saved_as, layer.saved_reshaped = saved[weight]

    counts = Counter(product.module for product in facts.products.values())
    others = left_alone(facts.graph, facts.layers)
    idle = [slot.module for slot in idle_weights(facts.graph, facts.layers) if _is_whole_module(slot, facts)]
    plan = Plan(
        model=ModelSummary(
            name=_class_name(facts, ""),
            fingerprint=fingerprint,
            dtype=_usual_dtype(facts),
            other_params=sum(value.numel for value in others),
            other_bytes=sum(value.nbytes for value in others),
            never_ran=list(dict.fromkeys(idle)),
        ),
        recipe=recipe.name,
        frontend=facts.graph.frontend,
        target=recipe.target,
        transforms=recipe.transforms,
        layers=layers,
        matmuls={
            name: _decide_product(name, facts, recipe, counts[each.module]) for name, each in facts.products.items()
        },
        shared_inputs=facts.shared_inputs,
        evidence=[
            Evidence(chain=[" ".join(filter(None, (s.op, s.source, str(s.range)))) for s in steps], layers=members)
            for steps, members in chains.items()
        ],
        warnings=facts.warnings,
    )
    target = TARGETS[recipe.target]
    target.settle_plan(plan)
    if recipe.kv_cache:
        plan_kv_cache(plan, facts)
    _ungroup_misfits(plan, facts)
    if recipe.only_if_faster:
        named = [name for name in layers if any(rule.match for rule in rules_for(name, facts, recipe))]
        for name in target.faster_in_float(plan, facts, named):
            layer = plan.layers[name]
            layer.action, layer.weight, layer.input, layer.why = "skip", None, None, _SLOWER
    plan.warnings += [*_broken_ties(plan.layers), *_batch_dependence(plan), *target.warnings(plan)]
    return plan


def rules_for(name: str, facts: Facts, recipe: Recipe) -> list[Rule]:
    """The rules that apply to a layer, in order."""
    return [rule for rule in recipe.rules if rule.selects(name, facts)]


def reason_for(name: str, facts: Facts, recipe: Recipe) -> str:
    """Why the recipe decides as it does for a layer, before a target or the layer's width changes the setting."""
    return _decide_layer(name, facts, recipe, facts.evidence(name)).why


def _usual_dtype(facts: Facts) -> str:
    sizes = Counter({"float32": 0})
    for layer in facts.layers.values():
        for weight in layer.weights.values():
            sizes[weight.dtype or "float32"] += weight.numel
    return max(sizes, key=sizes.__getitem__)


def _ungroup_misfits(plan: Plan, facts: Facts) -> None:
    ungrouped = defaultdict(list)
    for name, layer in plan.layers.items():
        if layer.weight and (fault := _misfit(layer.weight, facts.layers[name].widths)):
            layer.weight = _per_channel(layer.weight)
            layer.why += f"; per channel, as {fault}"
            ungrouped[fault].append(name)
    for fault, members in ungrouped.items():
        plan.warnings.append(f"The {fault}, so these layers have one scale per channel instead: {listed(members)}.")


def _misfit(weight: WeightSpec, widths: list[int]) -> str | None:
    odd = next((width for width in widths if width % weight.width_step), None)
    what = f"{weight.format} block" if weight.blocks else "group"
    return None if odd is None else f"{what} size {weight.width_step} does not divide width {odd}"


def _per_channel(weight: WeightSpec) -> WeightSpec:
    """A format that exists only in blocks gives way to int8."""
    if weight.blocks:
        return WeightSpec(rounding=weight.rounding)
    return weight.model_copy(update={"granularity": "channel", "group_size": None})


def _check_rule(rule: Rule, facts: Facts) -> None:
    """A name that matches nothing is a mistake. A role or kind that this model lacks is not."""
    if rule.match is not None and not any(map(rule.matches, facts.layers)):
        word = rule.match.removeprefix("re:")
        is_parent = any(name.startswith(f"{word}.") for name in facts.layers)
        cure = f" To take the layers inside it, write '{word}.*'." if is_parent else ""
        raise QuantplanError(f"{rule.place}: {rule.match!r} matches no layer.{cure}{suggest(word, facts.layers)}")
    if rule.tower is not None and rule.tower not in facts.towers.values():
        towers = listed(facts.towers.values()) or "none"
        raise QuantplanError(f"{rule.place}: no tower reads input {rule.tower!r}. This model's towers: {towers}.")


def _decide_layer(name: str, facts: Facts, recipe: Recipe, steps: list[Link]) -> LayerPlan:
    layer, roles, proved = facts.layers[name], facts.roles[name], facts.input_range(name)
    reasons = [_REASONS[role] for role in roles if role in recipe.skip]
    quantize, weights, activations = not reasons, recipe.weights, recipe.activations
    for rule in rules_for(name, facts, recipe):
        quantize, reasons = rule.action == "quantize", [f"rule for {rule}"]
        if rule.weights:
            weights = combined(weights, rule.weights, rule.place)
        if "activations" in rule.model_fields_set:
            activations = rule.activations and combined(activations or ActivationSpec(), rule.activations, rule.place)

    if layer.kind == "embedding":
        activations, proved = None, Interval()
    if quantize:
        reasons.append(_describe_input(proved, steps) if activations else "weights only")
    if name in facts.inferred:
        reasons.append("inferred from a sibling expert, as the example never reached it")
    return LayerPlan(
        kind=layer.kind,  # type: ignore[arg-type]
        action="quantize" if quantize else "skip",
        roles=roles,
        single_sided=proved.single_sided,
        input_range=_bounds(proved),
        weight=weights if quantize else None,
        input=_spec(activations if quantize else None, proved),
        why="; ".join(reasons),
        inferred=name in facts.inferred,
        tower=facts.towers.get(name),
        tied_to=facts.ties.get(name, []),
        module=_class_name(facts, layer.module),
        base=_base(name, facts),
        size=Size(
            params=layer.params,
            channels=layer.channels,
            bytes=sum(weight.nbytes for weight in layer.weights.values()),
            macs=layer.macs,
        ),
    )


def _describe_input(proved: Interval, steps: list[Link]) -> str:
    if proved.single_sided:
        return f"input is non-negative after {cause(steps)}"
    if proved.low > -inf:
        return f"input is at least {_bounds(proved)[0]:g} after {cause(steps)}"
    return "input may be negative"


def _decide_product(name: str, facts: Facts, recipe: Recipe, among: int) -> MatmulPlan:
    product = facts.products[name]
    wanted = getattr(recipe.matmuls, product.role)
    left, right = (
        Operand(single_sided=proved.single_sided, input_range=_bounds(proved), input=_spec(wanted, proved))
        for proved in facts.operand_ranges(name)
    )
    return MatmulPlan(
        role=product.role,
        action="quantize" if wanted else "skip",
        left=left,
        right=right,
        why=f"the recipe {'sets' if wanted else 'does not set'} matmuls.{product.role}",
        macs=product.macs,
        among=among if wanted else 0,
    )


def _spec(wanted: ActivationSpec | None, proved: Interval) -> InputSpec | None:
    return input_spec(wanted, proved.low, proved.high) if wanted else None


def _bounds(proved: Interval) -> Bounds:
    """Rounded outwards to four decimals, so that they stay true."""
    low, high = (round(bound * 1e4, 6) for bound in (proved.low, proved.high))
    low = floor(low) / 1e4 if isfinite(low) else proved.low
    high = ceil(high) / 1e4 if isfinite(high) else proved.high
    if proved.low < 0:  # a tiny negative bound must not be rounded up to zero
        low = min(low, -1e-4)
    return low, high


def _class_name(facts: Facts, module: str) -> str:
    return facts.graph.modules[module].rpartition(".")[2]


def _base(name: str, facts: Facts) -> str:
    module = facts.layers[name].module
    if name != module:
        return "Parameter"
    own, *bases = facts.graph.bases[facts.graph.modules[module]]
    return "" if own in _TORCH_LAYERS else next((base for base in bases if base in _TORCH_LAYERS), "")


def _is_whole_module(slot: Slot, facts: Facts) -> bool:
    return slot.layer == slot.module or "RNNBase" in facts.graph.bases[facts.graph.modules[slot.module]]


def _batch_dependence(plan: Plan) -> Iterator[str]:
    inputs = [(name, layer.input) for name, layer in plan.layers.items() if layer.quantized]
    inputs += [(name, side.input) for name, p in plan.matmuls.items() if p.quantized for side in (p.left, p.right)]
    if shared := [name for name, spec in inputs if spec and (spec.mode, spec.granularity) == ("dynamic", "tensor")]:
        yield (
            "A row's result depends on the other rows in its batch, since these layers compute one scale for their "
            f"whole input: {listed(dict.fromkeys(shared))}. `granularity: token` or `mode: static` keeps rows apart."
        )


def _broken_ties(layers: dict[str, LayerPlan]) -> Iterator[str]:
    for name, layer in layers.items():
        if layer.weight and (
            others := [other for other in layer.tied_to if layers[other].stored_form != layer.stored_form]
        ):
            yield (
                f"{name} is tied to {listed(others)}, with another setting. It gets a quantized copy of its own, "
                "so the others do not change and the weight is stored twice."
            )
