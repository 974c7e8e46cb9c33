"""What the runtimes share whose files hold quantized weights, and no other quantizers."""

import re
from collections import defaultdict

from analyzer import QuantplanError

from ..plans.name_patterns import named
from ..plans.plan import LayerPlan, Plan
from ..plans.specs import WeightSpec
from .target import Target, skip_products


class WeightsOnly(Target):
    container: str  # what it loads, in words
    has_fp8_cache = False
    allowed_findings = ("head", "tied")  # the embedding and the head are a large part of a small file

    def fused(self, plan: Plan) -> list[list[str]]:
        """A tied weight is stored once, and the experts of a block are stacked in one tensor for each projection."""
        groups = defaultdict(list)
        for name, layer in plan.layers.items():
            if layer.in_base.shared_tensor:
                groups[layer.in_base.shared_tensor].append(name)
            elif layer.tied_to:
                groups[min(name, *layer.tied_to)].append(name)
            elif layer.kind == "linear" and "expert" in layer.roles:
                groups[re.sub(r"\d+(?=\.[^.]+$)", "*", name)].append(name)
        return [names for names in groups.values() if len(names) > 1]

    def settle_plan(self, plan: Plan) -> None:
        super().settle_plan(plan)
        self.unite(plan)
        skip_products(plan, f"{self.container} holds no quantizers for products")

    def unite(self, plan: Plan) -> None:
        """Gives the layers in one tensor the finest of their settings."""
        for names in self.fused(plan):
            finest = max((plan.layers[name] for name in names), key=lambda layer: layer.bytes_per_weight)
            for name in names:
                if (layer := plan.layers[name]).stored_form != finest.stored_form:
                    why = f"stored in one tensor with a layer that has {finest.weight or 'float'}"
                    plan.layers[name] = layer.model_copy(
                        update={"action": finest.action, "weight": finest.weight, "why": why}
                    )

    def with_weight(self, layer: LayerPlan, weight: WeightSpec) -> LayerPlan:
        """The layer with the weight that it was settled on, and the reason for each change."""
        reasons = [f"weights only, as {self.container} holds no quantizers for inputs" if layer.input else layer.why]
        if reason := self.refusal(layer.model_copy(update={"input": None})):
            reasons.append(f"{weight.number_type}, as {reason}")
        return layer.model_copy(update={"weight": weight, "input": None, "why": "; ".join(reasons)})

    def check(self, plan: Plan) -> None:
        """Refuses what a file cannot hold of a plan that was edited, or made for another target."""
        cure = f"Make the plan with the recipe `{self.file_format}`, or one that extends it."
        otherwise = f"A plan from the recipe `{self.file_format}` has only settings that fit."
        subject = self.container[0].upper() + self.container[1:]
        if plan.transforms:
            raise QuantplanError(f"{subject} cannot follow the transform {plan.transforms[0].name}. {cure}")
        if products := [name for name, product in plan.matmuls.items() if product.quantized]:
            raise QuantplanError(f"{subject} holds no quantizers for products, such as {products[0]}. {cure}")
        for name, layer in plan.layers.items():
            if layer.quantized and (reason := self.refusal(layer)):
                raise QuantplanError(
                    f"Cannot write {name} to {self.container}: {reason}. Change it in the plan. {otherwise}"
                )
        for names in self.fused(plan):
            if len({plan.layers[name].stored_form for name in names}) > 1:
                raise QuantplanError(f"{subject} keeps {named(names)} in one tensor. Give them one setting.")


def in_float(layer: LayerPlan, why: str) -> LayerPlan:
    return layer.model_copy(update={"action": "skip", "weight": None, "input": None, "why": why})
