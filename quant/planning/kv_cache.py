"""A quantized KV cache, as settings for the products of attention."""

from analyzer import Facts
from analyzer.errors import listed

from ..plans.plan import Plan
from ..plans.specs import InputSpec


def plan_kv_cache(plan: Plan, facts: Facts) -> None:
    """A runtime has one type for the whole cache. A tower runs once, and keeps none."""
    cached = [each for each in facts.attention if not each.key_layers <= facts.towers.keys()]
    if latent := facts.with_role("latent"):
        cause = f"it holds what {listed(latent, 2)} read, and not the keys and values"
    elif not cached:
        cause = "no attention with keys and values was found"
    else:
        for attention in cached:
            for name, what in ((attention.scores, "keys"), (attention.context, "values")):
                product = plan.matmuls[name]
                product.action, product.why = (
                    "quantize",
                    f"its {what} come from the KV cache, and the recipe sets kv_cache",
                )
                product.right.input = InputSpec(format="fp8")
                product.among = sum(each.module == facts.products[name].module for each in facts.products.values())
        return
    plan.warnings.append(f"The KV cache stays in float, as {cause}.")
