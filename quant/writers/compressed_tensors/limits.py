"""What the format cannot hold."""

from collections import defaultdict

from analyzer import QuantplanError

from ...plans.name_patterns import named
from ...plans.plan import LayerPlan, Plan
from ...targets import TARGETS
from ...targets.vllm.fusion import expert_blocks
from ...targets.vllm.schemes import HELD_FORMATS, scheme_of
from ...targets.vllm.settling import without_form
from ...targets.vllm.target import WEIGHT_ONLY_TRANSFORMS

_CURE = "Make the plan with a recipe that has `target: vllm`, such as vllm-w4a16."


def refuse_what_is_not_held(plan: Plan) -> None:
    def refuse(what: str, cure: str = _CURE) -> QuantplanError:
        return QuantplanError(f"Cannot write compressed-tensors: {what}. {cure}")

    layers = plan.quantized_layers
    if not layers:
        raise refuse("the plan quantizes no layer", "It holds Linear, Embedding and experts. Choose another --format.")
    if changes := [each.name for each in plan.transforms if each.edits and each.name not in WEIGHT_ONLY_TRANSFORMS]:
        raise refuse(f"{changes[0]} changes the model's code, which a checkpoint does not carry")
    if products := [name for name, each in plan.matmuls.items() if each.quantized and not each.reads_fp8_cache]:
        raise refuse(f"it has no quantizers for products of two activations ({named(products, 2)})")
    if TARGETS[plan.target].rounds_outputs:
        raise refuse(f"the plan is for {plan.target}, which rounds outputs too")
    unheld = defaultdict(list)
    for name, layer in layers.items():
        if reason := _not_held(layer):
            unheld[reason].append(name)
    if unheld:
        reason, names = next(iter(unheld.items()))
        raise refuse(f"{reason} ({named(names, 2)})")
    for names in expert_blocks({name: layer.roles for name, layer in plan.layers.items()}):
        if len({scheme_of(plan.layers[name]) for name in names if plan.layers[name].kind == "experts"}) > 1:
            raise refuse(f"a block's experts need one setting ({named(names, 2)})")


def _not_held(layer: LayerPlan) -> str | None:
    if reason := without_form(layer):
        return reason
    if layer.weight is None:
        return "it has no form for an input that is quantized alone"
    if layer.weight.format not in HELD_FORMATS:
        return f"it has no {layer.weight.format}"
    if layer.is_wide:
        return "its loaders have no 16-bit inputs"
    if layer.size.width % layer.weight.width_step:
        return f"groups of {layer.weight.width_step} do not divide width {layer.size.width}"
    if layer.input and layer.size.width % (layer.input.group_size or 1):
        return f"groups of {layer.input.group_size} inputs do not divide width {layer.size.width}"
    return "it has no `balance`" if layer.input and layer.input.balance else None
