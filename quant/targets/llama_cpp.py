"""llama.cpp: which of ggml's types a GGUF file can give each layer."""

import re
from collections import defaultdict
from collections.abc import Iterator
from math import isclose

from analyzer import QuantplanError

from ..formats.catalogue import GGML_FORMATS
from ..plans.name_patterns import named
from ..plans.plan import LayerPlan, Plan
from ..plans.specs import WeightSpec
from .target import Target

TYPES = (*GGML_FORMATS, "mxfp4")  # of two with one size, the better comes first

_SMALL_BLOCK, _LARGE_BLOCK = 32, 256
_KINDS = ("linear", "experts", "embedding")
_PADDING = 0.01  # by which two vocabularies of one model may differ


class LlamaCpp(Target):
    name = "llama.cpp"
    file_format = "gguf"
    allowed_findings = ("head", "tied")  # the embedding and the head are a large part of a small file

    def refusal(self, layer: LayerPlan) -> str | None:
        if reason := _out_of_reach(layer):
            return reason
        if layer.input or not layer.weight:
            return "a GGUF file holds no quantizers for inputs"
        if layer.weight.format not in TYPES:
            return f"a GGUF file has no type for {layer.weight.number_type}"
        if layer.size.width % layer.weight.width_step:
            return f"{layer.weight.format} needs a width that is a multiple of {layer.weight.width_step}"
        return None

    def fused(self, plan: Plan) -> list[list[str]]:
        """A tied weight is stored once, and the experts of a block are stacked in one tensor for each projection."""
        groups = defaultdict(list)
        for name, layer in plan.layers.items():
            if layer.tied_to:
                groups[min(name, *layer.tied_to)].append(name)
            elif layer.kind == "linear" and "expert" in layer.roles:
                groups[re.sub(r"\d+(?=\.[^.]+$)", "*", name)].append(name)
        return [names for names in groups.values() if len(names) > 1]

    def settle(self, layer: LayerPlan) -> LayerPlan:
        if reason := _out_of_reach(layer):
            return _in_float(layer, reason)
        assert layer.weight
        weight = _nearest(layer.weight, layer.size.width)
        reasons = [layer.why]
        if layer.input:
            reasons = ["weights only, as a GGUF file holds no quantizers for inputs"]
        if weight.format != layer.weight.format:
            reasons.append(f"{weight.format}, as {self.refusal(layer.model_copy(update={'input': None}))}")
        return layer.model_copy(update={"weight": weight, "input": None, "why": "; ".join(reasons)})

    def settle_plan(self, plan: Plan) -> None:
        if plan.transforms:
            raise QuantplanError(
                f"A GGUF file takes its structure and norms from the base, so it cannot follow "
                f"{plan.transforms[0].name}. Remove the recipe's transforms."
            )
        super().settle_plan(plan)
        for name in _side_tables(plan):
            plan.layers[name] = _in_float(plan.layers[name], "llama.cpp keeps tables of positions and types in float")
        for names in self.fused(plan):
            finest = max((plan.layers[name] for name in names), key=lambda layer: layer.bytes_per_weight)
            for name in names:
                if (layer := plan.layers[name]).stored_form != finest.stored_form:
                    why = f"stored in one tensor with a layer that has {finest.weight or 'float'}"
                    plan.layers[name] = layer.model_copy(
                        update={"action": finest.action, "weight": finest.weight, "why": why}
                    )
        why = "a GGUF file holds no quantizers for products"
        for name, product in plan.matmuls.items():
            if product.quantized:
                plan.matmuls[name] = product.model_copy(update={"action": "skip", "why": why})

    def warnings(self, plan: Plan) -> list[str]:
        widths = {name: layer.size.width for name, layer in plan.layers.items() if layer.kind in _KINDS}
        found = []
        if odd := [name for name, width in widths.items() if width % _SMALL_BLOCK]:
            found.append(f"No type fits a width that is not a multiple of 32, so these stay in float: {named(odd)}.")
        if narrow := [name for name, width in widths.items() if width % _LARGE_BLOCK and plan.layers[name].quantized]:
            found.append(
                "K-quants and IQ4_XS need a width that is a multiple of 256, so these layers cannot have them, "
                f"and take at least 4.25 bits for each weight: {named(narrow, 3)}."
            )
        return found

    def weight_choices(self, layer: LayerPlan) -> Iterator[WeightSpec]:
        assert layer.weight
        return iter(_fitting(layer.weight, layer.size.width))


def _out_of_reach(layer: LayerPlan) -> str | None:
    """Why the layer can have none of ggml's types."""
    if layer.kind not in _KINDS:
        return f"llama.cpp keeps a layer of the kind {layer.kind} in float"
    if "router" in layer.roles or "expert_gate" in layer.roles:
        return "llama.cpp keeps routers in float"
    if layer.size.width % _SMALL_BLOCK:
        return f"none of ggml's types fits a width of {layer.size.width}"
    return None


def _fitting(wanted: WeightSpec, width: int) -> list[WeightSpec]:
    choices = (WeightSpec(format=name, rounding=wanted.rounding) for name in TYPES)
    return [choice for choice in choices if width % choice.width_step == 0]


def _nearest(wanted: WeightSpec, width: int) -> WeightSpec:
    """The type that fits, has no fewer bits, and is closest in size. MXFP4 is coarse, so it is only had by name."""
    choices = _fitting(wanted, width)
    if wanted in choices:
        return wanted

    def distance(choice: WeightSpec) -> tuple[int, int]:
        return choice.bits, abs(choice.stored_bytes(_LARGE_BLOCK, 1) - wanted.stored_bytes(_LARGE_BLOCK, 1))

    return min((each for each in choices if each.bits >= wanted.bits and each.format in GGML_FORMATS), key=distance)


def _side_tables(plan: Plan) -> list[str]:
    """The quantized embeddings that have no row for each token. The head tells how many tokens there are."""
    rows = {name: layer.size.channels for name, layer in plan.layers.items() if layer.kind == "embedding"}
    heads = [layer.size.channels for layer in plan.layers.values() if "last" in layer.roles]
    vocabularies = [count for count in heads if count in rows.values()] or [max(rows.values(), default=0)]
    return [
        name
        for name, count in rows.items()
        if plan.layers[name].quantized and not any(isclose(count, each, rel_tol=_PADDING) for each in vocabularies)
    ]


def _in_float(layer: LayerPlan, why: str) -> LayerPlan:
    return layer.model_copy(update={"action": "skip", "weight": None, "input": None, "why": why})
