"""A quantized KV cache, as settings for the products of attention."""

from collections import Counter

from analyzer import Facts
from analyzer.errors import listed

from ..plans.plan import Plan
from ..plans.specs import InputSpec
from ..targets import TARGETS


def plan_kv_cache(plan: Plan, facts: Facts) -> None:
    """A tower runs once, and keeps no cache."""
    cached = [each for each in facts.attention if not each.key_layers <= facts.towers.keys()]
    if cause := _obstacle(plan, facts) or (None if cached else "no attention with keys and values was found"):
        plan.warnings.append(f"The KV cache stays in float, as {cause}.")
        return
    counts = Counter(product.module for product in facts.products.values())
    for attention in cached:
        for name, what in ((attention.scores, "keys"), (attention.context, "values")):
            product = plan.matmuls[name]
            product.left.input = product.left.input if product.quantized else None
            product.right.input, product.among = InputSpec(format="fp8"), counts[facts.products[name].module]
            product.action, product.why = "quantize", f"its {what} come from the KV cache, and the recipe sets kv_cache"


def _obstacle(plan: Plan, facts: Facts) -> str | None:
    if not TARGETS[plan.target].has_fp8_cache:
        return f"a file for {plan.target} has no place for its scales"
    latent = facts.with_role("latent")
    return f"it holds the inputs of {listed(latent, 2)}, and not the keys and values" if latent else None
