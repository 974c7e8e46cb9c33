"""How a Hugging Face model's tensors are saved: the reverse of `saved_names`, by the same rules of transformers."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ...plans.plan import SavedWeight
from .saved_names import Conversion, conversions
from .shards import SavedTensors

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.core_model_loading import WeightTransform

_CUTS_OF_A_STACK = (["SplitModulelist"], ["Chunk", "SplitModulelist"])  # by expert, or first by projection


class SavedLayout:
    """The checkpoint as `save_pretrained` lays it out, and as transformers wants it when it is quantized."""

    def __init__(self, model: "PreTrainedModel", unstacks: bool = True, has_prefix: bool = True) -> None:
        """Without `unstacks`, it is the float checkpoint's. Some of those lack the prefix of the base model's names."""
        from transformers.core_model_loading import WeightConverter, rename_source_key

        self._model, self._state = model, model.state_dict(keep_vars=True)
        rules = _reversed_rules(model)
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        self._unstacked = set(_unstacked_on_loading(model) if unstacks else ())
        self._dropped_prefix = "" if has_prefix else f"{model.base_model_prefix}."
        self.conversions: dict[str, Conversion] = {}  # by name in the model. Tensors that are saved as one share one.
        by_result: dict[str, Conversion] = {}
        for name in self._state:
            result, pattern = rename_source_key(name, [], converters)
            self.conversions[name] = by_result.setdefault(result, Conversion(result, by_pattern.get(pattern)))
            self.conversions[name].patterns[name] = pattern or name

    @property
    def is_converted(self) -> bool:
        """Whether loading must stack, cut or reorder any tensor."""
        return any(conversion.converter for conversion in self.conversions.values())

    def without_copies(self) -> dict[str, Conversion]:
        """Each conversion once, under the first of its tensors' names. A tied weight is saved once."""
        ties, state = getattr(self._model, "all_tied_weights_keys", {}), self._state
        copies = {copy for copy, original in ties.items() if state.get(copy) is state.get(original)}
        firsts = {next(iter(conversion.patterns)): conversion for conversion in self.conversions.values()}
        return {name: conversion for name, conversion in firsts.items() if name not in copies}

    def weight(self, name: str) -> SavedWeight:
        """The modules that hold this weight in the checkpoint. Each expert's rows are cut evenly among them."""
        conversion = self.conversions[name]
        if name in self._unstacked:
            return SavedWeight(self._projections(name))
        if (converter := conversion.converter) is None:
            return SavedWeight([self.renamed(name).removesuffix(".weight")])
        first = converter.target_patterns[0]
        results = (conversion.first_name.replace(first, pattern) for pattern in converter.target_patterns)
        is_cut = [type(operation).__name__ for operation in converter.operations] in _CUTS_OF_A_STACK
        return SavedWeight([self.renamed(each).removesuffix(".weight") for each in results], is_reshaped=not is_cut)

    def as_published(self, conversion: Conversion, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """What a float checkpoint holds of some of the model's tensors, by saved name."""
        return {self.renamed(name): tensor for name, tensor in conversion.apply(self._model, read).items()}

    def tensors(self, conversion: Conversion, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """The same for a quantized checkpoint."""
        if conversion.first_name not in self._unstacked:
            return self.as_published(conversion, read)
        names = self._projections(conversion.first_name)
        return {
            f"{name.replace('*', str(expert))}.weight": rows
            for expert, matrix in enumerate(read(conversion.first_name))
            for name, rows in zip(names, matrix.T.chunk(len(names)), strict=True)
        }

    def outline(self, conversion: Conversion) -> dict[str, Tensor]:
        """Those tensors on the meta device."""
        return self.tensors(conversion, lambda name: self._state[name].to("meta"))

    def found_in(self, saved: SavedTensors) -> dict[str, Tensor]:
        """The model's tensors that can be read from these, on the meta device, in the shapes that they get."""
        outline = {name: self._state[name] for name in self._unstacked}
        for conversion in conversions(self._model, saved.outline):
            outline |= conversion.apply(self._model, saved.outline.__getitem__)
        return outline

    def reader(self, saved: SavedTensors, names: Iterable[str]) -> Callable[[str], Tensor]:
        """The reverse of `tensors`: reads the model's tensors from those that are saved under these names."""
        made_by = {
            name: conversion
            for conversion in conversions(self._model, names)
            for name in conversion.apply(self._model, saved.outline.__getitem__)
        }

        def read(name: str) -> Tensor:
            if name not in self._unstacked:
                return made_by[name].apply(self._model, saved.read)[name]
            experts, parts = range(len(self._model.get_parameter(name))), self._projections(name)
            rows = ([saved.read(f"{part.replace('*', str(expert))}.weight") for part in parts] for expert in experts)
            return torch.stack([torch.cat(each).T for each in rows])

        return read

    def renamed(self, name: str) -> str:
        from transformers.core_model_loading import rename_source_key

        return str(rename_source_key(name, self._renamings, [])[0]).removeprefix(self._dropped_prefix)

    def _projections(self, stack: str) -> list[str]:
        """`gate_up_proj` becomes each expert's `gate_proj` and `up_proj`."""
        holder, _, joined = self.renamed(stack).rpartition(".")
        return [f"{holder}.*.{part}_proj" for part in joined.removesuffix("_proj").split("_")]


def is_from_transformers(model: nn.Module) -> bool:
    """Without importing the library."""
    return any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__)


def saved_weights(model: nn.Module) -> dict[str, SavedWeight]:
    """By parameter name, the matrices that a checkpoint holds under another name or in another shape."""
    if not is_from_transformers(model):
        return {}
    layout = SavedLayout(model)
    matrices = (name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter.dim() > 1)
    weights = {name: layout.weight(name) for name in matrices if name in layout.conversions}
    return {name: saved for name, saved in weights.items() if saved != SavedWeight([name.removesuffix(".weight")])}


def _reversed_rules(model: "PreTrainedModel") -> list["WeightTransform"]:
    """Those that loaded the model, or else the usual ones, without those that only add or drop a prefix."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = getattr(model, "_weight_conversions", None)
    if rules is None:
        usual = get_model_conversion_mapping(model, add_legacy=False)
        rules = [rule for rule in usual if type(rule).__name__ != "PrefixChange"]
    try:
        return [rule.reverse_transform() for rule in reversed(rules)]
    except NotImplementedError:  # a rule has no reverse, and transformers also loads a model under its own names
        return []


def _unstacked_on_loading(model: nn.Module) -> Iterator[str]:
    """Stacks of experts, as [expert, input, output], that transformers replaces by Linears in a quantized model."""
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    for name, module in model.named_modules():
        patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__)
        if patch and "compressed-tensors" in patch["quantization_methods"]:
            yield from (stack for stack, _ in module.named_parameters(name))
