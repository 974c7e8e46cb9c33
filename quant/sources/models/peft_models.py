"""A model in memory that peft has given adapters, as the plain model that they merge into."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from analyzer import QuantplanError
from analyzer.capture.isolation import unwrap
from analyzer.errors import brief

from ...execution.copies import copy_model
from .already_quantized import is_coded
from .lora import refuse_kind
from .merging import Change, merge
from .source import Source


def has_adapters(model: nn.Module) -> bool:
    return bool(getattr(unwrap(model), "peft_config", None))


def with_adapters_merged(source: Source, lazy: bool) -> Source:
    """The user's model stays as it is. peft itself merges a copy of one layer at a time."""
    model: Any = unwrap(source.model)
    for settings in model.peft_config.values():
        if settings.is_prompt_learning:
            refuse_kind(source.name, settings.peft_type.value)
    plain = copy_model(model.get_base_model() if hasattr(model, "get_base_model") else model, share_weights=True)
    changes: dict[str, Change] = {}
    for path, wrapper in list(_wrappers(plain)):
        if any(map(is_coded, wrapper.parameters())):
            raise QuantplanError(f"{path} is already quantized. Load the adapter on the float model, and give that.")
        if not changes:
            _unwrapped_copy(source.name, wrapper)  # a kind that has no merge is refused now
        plain.set_submodule(path, layer := _unwrapped(copy_model(wrapper, share_weights=True), merges=False))
        changes |= {f"{path}.{name}": partial(_merged, source.name, wrapper, name) for name in layer.state_dict()}
    vars(plain).pop("peft_config", None)
    if vars(plain).pop("_hf_peft_config_loaded", False):
        vars(plain).pop("_weight_conversions", None)  # they are those of the adapter's file now
    device = next(model.parameters()).device
    source = replace(source, model=plain, device=None if device.type == "meta" else device)
    merge(source, changes, {}, lazy)
    note = f"Merging the adapter of {source.name}. It has its base's tokenizer: for its own, give the adapter's folder."
    source.notes = [*source.notes, note]
    return source


def _wrappers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if hasattr(type(child), "get_base_layer") or hasattr(type(child), "unload_and_optionally_merge_module"):
            yield prefix + name, child
        else:
            yield from _wrappers(child, f"{prefix}{name}.")


def _unwrapped(wrapper: Any, merges: bool) -> nn.Module:
    if hasattr(type(wrapper), "unload_and_optionally_merge_module"):
        return wrapper.unload_and_optionally_merge_module(merge=merges, safe_merge=False, adapter_names=None)
    if merges and not wrapper.merged:
        wrapper.merge()
    return wrapper.get_base_layer()


def _unwrapped_copy(origin: str, wrapper: nn.Module) -> nn.Module:
    try:
        return _unwrapped(copy.deepcopy(wrapper), merges=not wrapper.disable_adapters)
    except (NotImplementedError, RuntimeError, ValueError) as error:
        raise QuantplanError(f"peft cannot merge the adapter of {origin} ({brief(error)}). Give a LoRA.") from error


def _merged(origin: str, wrapper: nn.Module, name: str, base: Tensor) -> Tensor:
    return _unwrapped_copy(origin, wrapper).state_dict()[name].to(base.dtype)
