"""An FP8 KV cache: each attention module has a `k_scale` and a `v_scale`."""

from typing import TYPE_CHECKING

from analyzer import QuantplanError

from ...plans.name_patterns import named
from ...plans.plan import Plan
from ...sources.models.saved_layout import SavedLayout
from ...sources.models.source import is_decoder_alone

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_SCALES = {"scores": "k_scale", "context": "v_scale"}


def cache_scales(plan: Plan, layout: SavedLayout, planned: bool = True) -> dict[str, str]:
    """The saved name of each scale, by the product that reads what it rounds. Unless `planned`, of all that may be."""
    return {product: layout.renamed(name) for product, name in _scales(plan, planned).items()}


def check_cache(plan: Plan, model: "PreTrainedModel") -> None:
    """Loaders round the whole cache or none of it, and a module without scales would get made-up ones."""
    if not (scales := set(_scales(plan).values())):
        return
    if not is_decoder_alone(model):
        raise QuantplanError(
            f"`kv_cache` is for a language model that is a decoder alone, and {type(model).__name__} is none. "
            "Remove it from the recipe."
        )
    modules = dict(model.named_modules())
    classes = {type(modules.get(name.rpartition(".")[0])) for name in scales}
    wanted = (
        f"{name}.{each}" for name, module in modules.items() if type(module) in classes for each in _SCALES.values()
    )
    if missing := [name for name in wanted if name not in scales]:
        raise QuantplanError(
            f"An FP8 KV cache needs scales for all keys and values, and the plan gives none for {named(missing, 2)}. "
            "Quantize or skip all of those products alike, or plan with an example that reaches them."
        )


def _scales(plan: Plan, planned: bool = True) -> dict[str, str]:
    products = {name: each for name, each in plan.matmuls.items() if each.role in _SCALES}
    products = {name: each for name, each in products.items() if each.reads_fp8_cache or not planned}
    return {name: f"{name.rpartition('/')[0]}.{_SCALES[product.role]}" for name, product in products.items()}
