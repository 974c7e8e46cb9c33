"""config.json, with its `quantization_config`.

transformers matches its entries against the model's names, and vLLM against the checkpoint's, so both are given.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from ...plans.name_patterns import fold
from ...plans.plan import LayerPlan, Plan
from ...sources.models.saved_layout import SavedLayout
from ...targets.vllm.schemes import NO_LAYER, GroupScheme, Numbers, kv_cache_scheme, scheme_of
from .tensors import storage_format
from .transformers_loading import TransformersLoading

if TYPE_CHECKING:
    from transformers import PreTrainedModel

METHOD = "compressed-tensors"

# transformers reads whatever it must stack or cut by the first group whose targets mention experts. Only for FP8 does
# it take a tensor that is not packed. So a group that has no layers lets it read experts in float, or in W8A8.
_UNPACKED = GroupScheme(Numbers(type="float", strategy="channel"))


def write_config(folder: Path, model: "PreTrainedModel", dtype: str, quantization: dict[str, object]) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for each in (config, *filter(None, (getattr(config, key, None) for key in config.sub_configs))):
        each.dtype = dtype
    config.quantization_config = quantization
    config.to_json_file(folder / "config.json")


def quantization_config(loading: TransformersLoading, carried: Mapping[str, int]) -> dict[str, object]:
    """`carried` has the number of axes of each tensor that the model does not load."""
    plan, layout = loading.plan, loading.layout
    groups: dict[GroupScheme, dict[str, LayerPlan]] = defaultdict(dict)
    for name, layer in plan.layers.items():
        if layer.quantized:
            groups[scheme_of(layer)][name] = layer
    usual = max(groups, key=lambda scheme: sum(map(_goes_by_class, groups[scheme].values())))
    in_order = sorted(groups, key=lambda scheme: scheme == usual)  # transformers warns of names that follow their class
    settings = {
        f"group_{index}": _group(scheme, _targets(groups[scheme], layout, scheme == usual))
        for index, scheme in enumerate(in_order)
    }
    if loading.converts_unpacked_tensors:
        settings = {"experts_hint": _group(_UNPACKED, [NO_LAYER]), **settings}  # first, also once keys are sorted
    formats = {storage_format(scheme) for scheme in groups}
    return {
        "quant_method": METHOD,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": settings,
        "ignore": [*_ignored(plan, loading.model, layout), *_carried_entries(carried, layout)],
        "kv_cache_scheme": kv_cache_scheme(plan),
        **({"dequantize": True} if loading.must_dequantize else {}),
    }


def _group(scheme: GroupScheme, targets: list[str]) -> dict[str, object]:
    weights, inputs = (numbers.as_config() if numbers else None for numbers in scheme)
    return {"targets": targets, "format": storage_format(scheme), "weights": weights, "input_activations": inputs}


def _goes_by_class(layer: LayerPlan) -> bool:
    """In vLLM a head is no Linear."""
    return layer.kind == "linear" and "last" not in layer.roles


def _targets(layers: dict[str, LayerPlan], layout: SavedLayout, is_usual: bool) -> list[str]:
    """The commonest scheme is for `Linear`, which holds whatever vLLM calls its layers. A name wins over a class."""
    by_class = {name for name, layer in layers.items() if is_usual and _goes_by_class(layer)}
    stacks = [name for name, layer in layers.items() if layer.kind == "experts"]
    modules = [name for name, layer in layers.items() if layer.kind != "experts" and name not in by_class]
    return [*(["Linear"] if by_class else []), *_entries(modules, stacks, layout)]


def _ignored(plan: Plan, model: nn.Module, layout: SavedLayout) -> list[str]:
    """Whatever is in float and may be a Linear to a loader. To vLLM, routers and experts are."""
    quantized = {name for name, layer in plan.layers.items() if layer.quantized}
    modules = [
        name
        for name, module in model.named_modules()
        if name not in quantized and (isinstance(module, nn.Linear) or _is_float_linear(plan.layers.get(name)))
    ]
    stacks = [name for name, layer in plan.layers.items() if layer.kind == "experts"]
    stacks += [name for name in layout.conversions if _cut_holders(name, layout)]  # also those that never ran
    return _entries(modules, [name for name in stacks if name not in quantized], layout)


def _carried_entries(carried: Mapping[str, int], layout: SavedLayout) -> list[str]:
    """The largest modules that hold only such tensors, as a draft block does."""

    def holders(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[:end]) for end in range(1, len(parts))]

    loaded = {
        holder for name in layout.conversions for each in (name, layout.renamed(name)) for holder in holders(each)
    }
    entries = []
    for name in (name for name, axes in carried.items() if axes in (2, 3)):
        if holder := next((each for each in holders(name) if each not in loaded), None):
            entries += [holder] if name == f"{holder}.weight" else _patterns_inside([holder])
    return list(dict.fromkeys(entries))


def _is_float_linear(layer: LayerPlan | None) -> bool:
    return layer is not None and layer.kind == "linear"


def _entries(modules: list[str], stacks: list[str], layout: SavedLayout) -> list[str]:
    names = [each for name in modules for each in (name, *layout.weight(f"{name}.weight").names)]
    holders = [holder for name in stacks for holder in _holders(name, layout)]
    return [*dict.fromkeys(names), *_patterns_inside(holders)]


def _holders(stack: str, layout: SavedLayout) -> list[str]:
    """The module that holds a stack of experts, in the model and in the checkpoint."""
    holder, _, own_name = stack.rpartition(".")
    saved_holder, _, saved_name = layout.renamed(stack).rpartition(".")
    return [holder, *([saved_holder] if saved_name == own_name else []), *_cut_holders(stack, layout)]


def _cut_holders(stack: str, layout: SavedLayout) -> list[str]:
    names = layout.weight(stack).names if stack in layout.conversions else []
    return [name.partition(".*.")[0] for name in names if ".*." in name]


def _patterns_inside(holders: Iterable[str]) -> list[str]:
    """One for each run of names that differ in a block's number. vLLM rewrites the literal text before it."""
    patterns = []
    for names in fold(dict.fromkeys(holders)).values():
        columns = zip(*(name.split(".") for name in names), strict=True)
        choices = [[re.escape(part) for part in dict.fromkeys(column)] for column in columns]
        parts = [each[0] if len(each) == 1 else f"({'|'.join(each)})" for each in choices]
        patterns.append("re:" + r"\.".join([*parts, ".*"]))
    return patterns
