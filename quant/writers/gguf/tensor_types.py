"""Which type each of the base's tensors gets, and what the user is told where that is not the planned one."""

import re
from collections.abc import Mapping
from math import prod
from typing import NamedTuple

import torch
from gguf import GGMLQuantizationType as Type

from ...formats.catalogue import GGML_FORMATS, LATTICE_FORMATS
from ...plans.specs import WeightSpec
from .base_file import BaseFile, BaseTensor

_SAFE = WeightSpec(format="q8_0")
_ANY_BLOCK = 256  # weights, which make whole blocks of every type
# The GGUF names that llama.cpp's own quantizer passes over: what is small, steers a choice, or is no plain product.
_NEVER_QUANTIZED = re.compile(
    r"ffn_gate_inp|ffn_router_|engram_gate|altup|laurel|per_layer_model_proj|position_embd|token_types|attn_rel_b|"
    r"conv(1d|2d|_dw|_grp|\.weight)|indexer\.([kq]_)?proj|(^|[._])hc_|mudd_|"
    r"time_mix_(first|[wvag][0-2]|decay_w[12]|lerp_fused)\."
)

_UNMATCHED = "These tensors of the base match none of the model's, so they are Q8_0 with plain rounding"
_UNMATCHED_IN_FLOAT = "These tensors of the base match none of the model's, and stay in float"
_MIXED = "These tensors hold several layers whose settings differ, so each has the most precise of them"


class Choice(NamedTuple):
    type: Type
    weight: WeightSpec | None = None  # None if the tensor stays as the base has it
    note: str = ""


def stays_in_float(tensor: BaseTensor, base: BaseFile) -> bool:
    """The converter leaves in float32 what llama.cpp needs so."""
    is_spared = tensor.type == Type.F32 and base.precision != torch.float32
    return is_spared or tensor.is_further_step or bool(_NEVER_QUANTIZED.search(tensor.name))


def choose(base: BaseFile, planned: Mapping[str, set[WeightSpec | None]]) -> dict[str, Choice]:
    """`planned` has the settings of the layers that each tensor holds, with None for float."""
    choices = {tensor.name: Choice(tensor.type) for tensor in base.tensors}
    free = [t for t in base.tensors if t.is_weight and t.type != Type.MXFP4 and not stays_in_float(t, base)]
    drafts = [tensor for tensor in free if base.is_draft(tensor) and not planned[tensor.name]]
    choices |= {tensor.name: _as_planned(tensor, planned[tensor.name]) for tensor in free if tensor not in drafts}
    if drafts and (sizes := [(prod(t.shape), weight) for t in free if t.block and (weight := choices[t.name].weight)]):
        usual = sum(count * _cost(weight) for count, weight in sizes) / sum(count for count, _ in sizes)
        choices |= {tensor.name: _like_the_others(tensor, usual) for tensor in drafts}
    return choices


def _as_planned(tensor: BaseTensor, planned: set[WeightSpec | None]) -> Choice:
    if not planned:
        return _unmatched(tensor)
    if None in planned:
        return Choice(tensor.type, note=_MIXED if len(planned) > 1 else "")
    weights = [weight for weight in planned if weight]
    finest = max(weights, key=lambda weight: (_cost(weight), weight.format))
    if tensor.width % finest.width_step:  # the base holds the layer transposed
        return _unmatched(tensor)
    return _quantized(finest, _MIXED if any(weight.format != finest.format for weight in weights) else "")


def _like_the_others(tensor: BaseTensor, usual_cost: float) -> Choice:
    """The model checks each of a draft's guesses, so its errors cost only speed. It gets the nearest type in size."""
    weights = (WeightSpec(format=name) for name in GGML_FORMATS if name not in LATTICE_FORMATS)
    fitting = [weight for weight in weights if tensor.width % weight.width_step == 0]
    return _quantized(min(fitting, key=lambda each: abs(_cost(each) - usual_cost))) if fitting else Choice(tensor.type)


def _unmatched(tensor: BaseTensor) -> Choice:
    if tensor.width % _SAFE.width_step == 0:
        return _quantized(_SAFE, _UNMATCHED)
    return Choice(tensor.type, note=_UNMATCHED_IN_FLOAT)


def _quantized(weight: WeightSpec, note: str = "") -> Choice:
    return Choice(Type[weight.format.upper()], weight, note)


def _cost(weight: WeightSpec) -> int:
    return weight.stored_bytes(_ANY_BLOCK, 1)
