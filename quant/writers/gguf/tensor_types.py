"""Which type each of the base's tensors gets, and what the user is told where that is not the planned one."""

from typing import NamedTuple

from gguf import GGMLQuantizationType as Type

from ...plans.specs import WeightSpec
from .base_file import BaseTensor

_SAFE = WeightSpec(format="q8_0")
_ANY_BLOCK = 256  # weights, which make whole blocks of every type

_UNMATCHED = "These tensors of the base match none of the model's, so they are Q8_0 with plain rounding"
_UNMATCHED_IN_FLOAT = "These tensors of the base match none of the model's, and stay in float"
_NEEDS_FLOAT32 = "The converter left these tensors in float32, as llama.cpp needs them, so they stay so"
_MIXED = "These tensors hold several layers whose settings differ, so each has the most precise of them"


class Choice(NamedTuple):
    type: Type
    weight: WeightSpec | None = None  # None if the tensor stays as the base has it
    note: str = ""


def choose(tensor: BaseTensor, planned: set[WeightSpec | None], base_is_float32: bool) -> Choice:
    """`planned` has the settings of the layers that the tensor holds, with None for float."""
    if not tensor.is_matrix or planned == {None}:
        return Choice(tensor.type)
    if not planned:
        return _unmatched(tensor)
    if tensor.type == Type.F32 and not base_is_float32:
        return Choice(tensor.type, note=_NEEDS_FLOAT32)
    if None in planned:
        return Choice(tensor.type, note=_MIXED)
    weights = [weight for weight in planned if weight]
    finest = max(weights, key=lambda weight: (weight.stored_bytes(_ANY_BLOCK, 1), weight.format))
    if tensor.width % finest.width_step:  # the base holds the layer transposed
        return _unmatched(tensor)
    return _quantized(finest, _MIXED if any(weight.format != finest.format for weight in weights) else "")


def _unmatched(tensor: BaseTensor) -> Choice:
    if tensor.is_weight and tensor.type != Type.F32 and tensor.width % _SAFE.width_step == 0:
        return _quantized(_SAFE, _UNMATCHED)
    return Choice(tensor.type, note=_UNMATCHED_IN_FLOAT)


def _quantized(weight: WeightSpec, note: str) -> Choice:
    return Choice(Type[weight.format.upper()], weight, note)
