"""What transformers needs of a folder beyond the format itself, and what it cannot read although vLLM can."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd
from typing import TYPE_CHECKING

import torch
from torch import nn

from analyzer import QuantplanError

from ...plans.name_patterns import named
from ...plans.plan import LayerPlan, Plan
from ...sources.models.saved_layout import SavedLayout
from ...targets.vllm import VllmOnly
from ...targets.vllm.kernels import GROUP_SIZES
from ...targets.vllm.schemes import scheme_of
from .tensors import is_packed

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass
class TransformersLoading:
    model: "PreTrainedModel"
    plan: Plan
    layout: SavedLayout
    is_for_sentence_transformers: bool  # which calls `forward` itself, past the hook that would unpack the weights

    @property
    def dtype(self) -> str:
        """It unpacks 4-bit floats to bfloat16, and to nothing else."""
        has_fp4 = any(layer.weight and layer.weight.blocks for layer in self.plan.quantized_layers.values())
        return "bfloat16" if has_fp4 else self._own_dtype

    @property
    def converts_unpacked_tensors(self) -> bool:
        """Whether all that it must stack or cut while it loads is in float, or in whole bytes."""
        return self.layout.is_converted and not any(map(is_packed, self._stacks.values()))

    @property
    def must_dequantize(self) -> bool:
        """Then it unpacks each weight as it reads it, but all by one scheme."""
        schemes = {scheme_of(layer) for layer in self._modules.values()}
        return len(schemes) == 1 and (self.is_for_sentence_transformers or self._initialises_packed_weights)

    def as_written(self) -> "TransformersLoading":
        """Where it needs one scheme and only the groups differ, all get the finest. Repeating a scale loses nothing."""
        weights = {name: layer.weight for name, layer in self._modules.items() if layer.weight and not layer.input}
        spans = [weight.group_size or self._modules[name].size.width for name, weight in weights.items()]
        finest = next((size for size in GROUP_SIZES if gcd(*spans) % size == 0), None)
        if finest is None or len({weight.group_size for weight in weights.values()}) < 2:
            return self
        layers = dict(self.plan.layers)
        for name, weight in weights.items():
            if weight.format == "int" and weight.granularity != "tensor":
                regrouped = weight.model_copy(update={"granularity": "group", "group_size": finest})
                layers[name] = layers[name].model_copy(update={"weight": regrouped})
        alike = replace(self, plan=self.plan.model_copy(update={"layers": layers}))
        return alike if alike.must_dequantize else self

    @property
    def fault(self) -> str | None:
        """Why it cannot run the folder."""
        return self._unread_experts() or self._unread_modules()

    def refuse_wrong_results(self) -> None:
        """What it cannot read of the other layers, it fails on."""
        if self.plan.target != VllmOnly.name and (cause := self._unread_experts()):
            raise QuantplanError(
                f"transformers 5.27 would give wrong results from this folder, as it {cause}. Give the experts of all "
                "blocks one setting, under `target: vllm`. If only vLLM is to load the folder, "
                f"set `target: {VllmOnly.name}` in the recipe or the plan."
            )

    def warnings(self) -> Iterator[str]:
        if self.fault:
            yield f"Do not load this folder in transformers 5.27, as it {self.fault}. vLLM has no such limit."
        if self.is_for_sentence_transformers and not self.must_dequantize:
            yield "sentence-transformers runs such a folder only if its quantized layers have one scheme. These do not."
        weights = [
            layer.weight for layer in self.plan.quantized_layers.values() if layer.weight and not layer.weight.blocks
        ]
        if self.dtype != self._own_dtype:
            yield f"transformers runs 4-bit floats only in bfloat16, so the config has that, not {self._own_dtype}."
        elif self.dtype != "float32" and any(weight.scale_type != self.dtype for weight in weights):
            yield (
                f"Loaders keep scales in the model's type, so they were rounded to {self.dtype}. The weights "
                "differ a little from those that were measured. A recipe with `target: vllm` plans them in that type."
            )

    @property
    def _own_dtype(self) -> str:
        return str(self.model.dtype).removeprefix("torch.")

    @cached_property
    def _modules(self) -> dict[str, LayerPlan]:
        return {name: layer for name, layer in self.plan.quantized_layers.items() if layer.kind != "experts"}

    @cached_property
    def _stacks(self) -> dict[str, LayerPlan]:
        """The experts that it unpacks as it stacks them, by less general code than it has for a Linear."""
        layers = self.plan.quantized_layers
        experts = layers.keys() - self._modules.keys()
        return {name: layers[name] for name in experts if self.layout.conversions[name].converter}

    def _unread_experts(self) -> str | None:
        schemes = {weights for layer in self._stacks.values() if (weights := scheme_of(layer).weights)}
        if any(not weights.symmetric for weights in schemes):
            return "reads no zero points for experts"
        if any(weights.number_type == "nvfp4" for weights in schemes):
            return "leaves out the global scale of nvfp4 experts"
        if not any(map(is_packed, self._stacks.values())):
            is_grouped = any(each.size or each.block_structure for each in schemes)
            return "reads no groups or blocks for experts that are not packed" if is_grouped else None
        if len(schemes) > 1:
            return "reads all experts by one scheme"
        in_float = [
            name
            for name, conversion in self.layout.conversions.items()
            if name not in self._stacks
            and conversion.converter
            and conversion.converter.target_patterns[0].endswith(".weight")
        ]
        return f"takes {named(in_float, 2)} for packed, like the experts" if in_float else None

    def _unread_modules(self) -> str | None:
        if self._initialises_packed_weights and not self.must_dequantize:
            return f"reads a {type(self.model).__name__} only if all of its packed layers have one scheme"
        return None

    @cached_property
    def _initialises_packed_weights(self) -> bool:
        """Many models' own code touches each layer's `weight` after loading, and fails where that is packed."""
        packed = [name for name, layer in self._modules.items() if is_packed(layer)]
        if not packed:
            return False
        skeleton = _without_values(self.model)
        for name in packed:
            del skeleton.get_submodule(name).weight
        try:
            with torch.random.fork_rng(devices=[]):
                skeleton.initialize_weights()
        except AttributeError as error:
            if "'weight'" not in str(error):
                raise
            return True
        return False


def _without_values(model: "PreTrainedModel") -> "PreTrainedModel":
    """A copy on the meta device, marked as `from_pretrained` has it once the tensors are read."""
    hollow = {id(each): nn.Parameter(each.detach().to("meta"), requires_grad=False) for each in model.parameters()}
    skeleton = copy.deepcopy(model, hollow)
    for parameter in skeleton.parameters():
        parameter._is_hf_initialized = True
    for module in skeleton.modules():
        module._is_hf_initialized = False
    return skeleton
