"""The targets `vllm` and `vllm-only`."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from analyzer import QuantplanError

from ...plans.name_patterns import named
from ...plans.plan import LayerPlan, Plan
from ...plans.specs import WeightSpec
from ..target import Target, skip_products
from .fusion import expert_blocks, fused_linears
from .kernels import GROUP_SIZES, WEIGHT_BITS, objection
from .schemes import HELD_FORMATS, scheme_of
from .settling import EXPERT_TILE, built_in_float, is_expert, nearest_served, out_of_reach

WEIGHT_ONLY_TRANSFORMS = ("smooth",)  # the others change the model's code, which a checkpoint does not carry

_UNMEASURED_INPUTS = "On GPUs that have MXFP4 kernels, vLLM rounds these layers' inputs too, unlike the plan"


class Vllm(Target):
    name = "vllm"
    file_format = "compressed-tensors"
    for_transformers = True  # its plans keep to what transformers reads too

    def refusal(self, layer: LayerPlan) -> str | None:
        return out_of_reach(layer) or _against_setting(layer)

    def fused(self, plan: Plan) -> list[list[str]]:
        """Stacks of experts that are planned alike stay alike, since transformers reads one scheme for them all."""
        kinds = {name: layer.kind for name, layer in plan.layers.items()}
        roles = {name: layer.roles for name, layer in plan.layers.items()}
        experts: dict[Hashable, list[str]] = defaultdict(list)
        for names in expert_blocks(roles):
            layers = [plan.layers[name] for name in names]
            settings = tuple((layer.action, layer.weight, layer.input, layer.size.width) for layer in layers)
            experts[settings if self.for_transformers and layers[0].kind == "experts" else names[0]] += names
        linears = fused_linears(plan.shared_inputs, kinds, roles)
        return [*(names for names in linears if "expert" not in roles[names[0]]), *experts.values()]

    def settle_plan(self, plan: Plan) -> None:
        if changes := [record.name for record in plan.transforms if record.name not in WEIGHT_ONLY_TRANSFORMS]:
            raise QuantplanError(
                f"vLLM builds the model from its own code, so it cannot follow {changes[0]}. "
                "Remove that transform from the recipe."
            )
        groups = self.fused(plan)
        grouped = {name for names in groups for name in names}
        changed = defaultdict(list)
        for names in (*groups, *([name] for name in plan.layers if name not in grouped)):
            wanted = {name: plan.layers[name] for name in names if plan.layers[name].quantized}
            if not wanted:
                continue
            update, reasons = self._common_setting([plan.layers[name] for name in names], plan.model.scale_type)
            for name, layer in wanted.items():
                plan.layers[name] = layer.model_copy(update={**update, "why": "; ".join([layer.why, *reasons])})
                if reasons:
                    changed[_outcome(plan.layers[name]), "; ".join(reasons)].append(name)
        for (outcome, cause), names in changed.items():
            plan.warnings.append(f"These layers {outcome}: {named(names)}. The reason: {cause}.")
        why = "vLLM's attention kernels take no quantizers from a plan"
        if products := skip_products(plan, why):
            plan.warnings.append(f"These products stay in float, as {why}: {named(products)}.")

    def warnings(self, plan: Plan) -> list[str]:
        """What it has against the settings of a plan that was edited, or made for another target."""
        refused = defaultdict(list)
        for name, layer in plan.layers.items():
            if layer.quantized and (reason := built_in_float(layer) or _against_setting(layer)):
                refused[reason].append(name)
            elif layer.quantized and layer.weight and layer.weight.format == "mxfp4" and not layer.input:
                refused[_UNMEASURED_INPUTS].append(name)
        for names in self.fused(plan):
            if len({scheme_of(plan.layers[name]) for name in names}) > 1:
                refused["vLLM runs these layers as one, and they differ in their settings"] += names
        return [f"{reason}: {named(names)}." for reason, names in refused.items()]

    def weight_choices(self, layer: LayerPlan) -> Iterator[WeightSpec]:
        """Beside quantized inputs, and for floats, the kernels leave no choice."""
        planned = layer.weight
        assert planned
        if planned.format != "int" or layer.input:
            yield planned
            return
        sizes = [None, *(size for size in GROUP_SIZES if layer.size.width % size == 0)]
        takes_zero_points = layer.kind == "linear" or not self.for_transformers
        for bits in WEIGHT_BITS:
            for asymmetric in (False, True) if takes_zero_points and bits == 4 else (False,):
                for size in sizes:
                    scales = {"granularity": "group" if size else "channel", "group_size": size}
                    yield planned.model_copy(update={"bits": bits, "asymmetric": asymmetric, **scales})

    def _common_setting(self, layers: list[LayerPlan], scale_type: str) -> tuple[dict[str, object], list[str]]:
        """What layers that run as one all get, and why that is not what the recipe asked for."""
        in_float: dict[str, object] = {"action": "skip", "weight": None, "input": None}
        if reason := next(filter(None, map(out_of_reach, layers)), None):
            return in_float, [reason]
        if not all(layer.quantized and layer.weight for layer in layers):
            alone = "vLLM refuses inputs that are quantized without their weights"
            return in_float, ["vLLM runs it as one with a layer in float" if len(layers) > 1 else alone]

        setting = nearest_served(max(layers, key=_precision), layers, self.for_transformers)
        if len({scheme_of(layer).weights for layer in layers}) > 1 or len({bool(layer.input) for layer in layers}) > 1:
            setting.reasons.append("layers that vLLM runs as one share the most precise of their settings")
        weight = setting.weight
        if not weight.blocks:
            weight = weight.model_copy(update={"scale_type": scale_type})
        update: dict[str, object] = {"weight": weight, "input": setting.input}
        if reason := next(filter(None, (self.refusal(layer.model_copy(update=update)) for layer in layers)), None):
            return in_float, [reason]
        return update, setting.reasons


class VllmOnly(Vllm):
    name = "vllm-only"
    for_transformers = False


def _against_setting(layer: LayerPlan) -> str | None:
    weight, inputs, width = layer.weight, layer.input, layer.size.width
    if weight and weight.format not in HELD_FORMATS:
        return f"vLLM has no {weight.format} in compressed-tensors"
    if inputs and inputs.balance:
        return "vLLM cannot `balance` an input"
    kind = "experts" if is_expert(layer) else layer.kind
    if found := objection(*scheme_of(layer), kind):
        return found.message
    assert weight
    if width % weight.width_step:
        return f"vLLM refuses groups of {weight.width_step} in a width of {width}"
    if kind == "experts" and not (inputs or weight.group_size) and width % EXPERT_TILE:
        return f"vLLM takes experts of width {width} only in groups"
    return None


def _precision(layer: LayerPlan) -> tuple[int, bool, int]:
    assert layer.weight
    return layer.weight.bits, layer.input is None, -(layer.weight.group_size or layer.size.width)


def _outcome(layer: LayerPlan) -> str:
    return f"become {layer.weight}, input {layer.input or 'float'}" if layer.quantized else "stay in float"
