"""The tensors that stand for one quantized Linear or Embedding."""

from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...formats.fp4 import nibbles_of
from ...formats.fp8 import FP8
from ...formats.packing import pack_bits, unpack_bits
from ...formats.tensor import QuantizedTensor
from ...plans.plan import LayerPlan
from ...plans.specs import WeightSpec
from ...runtime.quantizers import ActivationQuantizer
from ...targets.vllm.schemes import GroupScheme, scheme_of

PACKED_INTEGERS = "pack-quantized"

_WORD_BITS = 32


class Outline(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def tensor(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


def storage_format(scheme: GroupScheme) -> str:
    """By the name that a config gives it. vLLM picks its kernel by this too."""
    weights, inputs = scheme
    assert weights
    if weights.number_type in ("nvfp4", "mxfp4"):
        return f"{weights.number_type}-pack-quantized"
    if inputs and weights.number_type == inputs.number_type and weights.num_bits == 8:
        return "int-quantized" if weights.is_integer else "float-quantized"
    return PACKED_INTEGERS if weights.is_integer and (not inputs or inputs.is_integer) else "naive-quantized"


def is_packed(layer: LayerPlan) -> bool:
    """Whether a quantized layer is saved as `weight_packed`, and so has no `weight`."""
    return storage_format(scheme_of(layer)).endswith(PACKED_INTEGERS)


def outline(layer: LayerPlan, height: int, dtype: torch.dtype) -> dict[str, Outline]:
    """What `module_tensors` gives for `height` of a layer's rows, by the last part of each name."""
    spec, width = layer.weight, layer.size.width
    assert spec
    blocks = ceil(height / spec.block_height), width // (spec.group_size or width)
    scales = (1,) if spec.granularity == "tensor" else blocks
    if spec.blocks:
        found = {"weight_packed": Outline(torch.uint8, (height, width // 2))}
        found["weight_scale"] = Outline(FP8 if spec.format == "nvfp4" else torch.uint8, scales)
        if spec.format == "nvfp4":
            found["weight_global_scale"] = Outline(torch.float32, (1,))
    elif storage_format(scheme_of(layer)) == PACKED_INTEGERS:
        found = {"weight_packed": Outline(torch.int32, (height, _words(width, spec.bits)))}
        found |= {"weight_shape": Outline(torch.int64, (2,)), "weight_scale": Outline(dtype, scales)}
    else:
        found = {"weight": Outline(torch.int8 if spec.format == "int" else FP8, (height, width))}
        found["weight_scale"] = Outline(dtype, scales)
    if spec.asymmetric and _packs_zero_points(layer):
        found["weight_zero_point"] = Outline(torch.int32, (_words(height, spec.bits), scales[-1]))
    elif spec.asymmetric:
        found["weight_zero_point"] = Outline(torch.int8, scales)
    if (inputs := scheme_of(layer).inputs) and inputs.number_type == "nvfp4":
        found["input_global_scale"] = Outline(torch.float32, (1,))
    elif inputs and not inputs.dynamic:
        found["input_scale"] = Outline(torch.float32, (1,))
        if not inputs.symmetric:
            found["input_zero_point"] = Outline(torch.int8, (1,))
    return found


def module_tensors(
    layer: LayerPlan, weight: QuantizedTensor, rows: slice, given: ActivationQuantizer | None, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Some of a layer's rows as a module of their own. `dtype` is the model's, in which loaders keep scales."""
    spec, codes = layer.weight, weight.codes[rows]
    assert spec
    scales = {name: _spread(tensor, rows, spec, layer.size.width) for name, tensor in weight.scales.items()}
    if spec.blocks:
        found = {"weight_packed": pack_bits(nibbles_of(codes), 4).view(len(codes), -1)}
        found["weight_scale"] = scales["scale" if spec.format == "nvfp4" else "exponent"]
        if spec.format == "nvfp4":
            found["weight_global_scale"] = scales["global_scale"]
    elif storage_format(scheme_of(layer)) == PACKED_INTEGERS:
        found = {"weight_packed": _in_words(codes, spec.bits), "weight_shape": torch.tensor(codes.shape)}
        found["weight_scale"] = scales["scale"].to(dtype)
    else:
        found = {"weight": codes, "weight_scale": scales["scale"].to(dtype)}
    if spec.asymmetric:
        zero = scales["zero"]
        found["weight_zero_point"] = _in_words(zero.T, spec.bits).T if _packs_zero_points(layer) else zero
    if given and given.spec.format == "nvfp4":
        found["input_global_scale"] = given.scale.detach().reciprocal().reshape(1)
    elif given and (inputs := scheme_of(layer).inputs) and not inputs.dynamic:
        found["input_scale"] = given.scale.detach().reshape(1)
        if not inputs.symmetric:  # our codes start at 0, and theirs are signed
            found["input_zero_point"] = (given.zero - 2 ** (inputs.num_bits - 1)).to(torch.int8).reshape(1)
    return found


def _spread(scales: Tensor, rows: slice, spec: WeightSpec, width: int) -> Tensor:
    """Those of some rows, with one for each of the groups that are written, which may be finer than their own."""
    if spec.granularity == "tensor" or scales.dim() < 2:
        return scales.reshape(1)
    groups = width // (spec.group_size or width)
    return scales[rows][:: spec.block_height].repeat_interleave(groups // scales.shape[1], 1)


def _packs_zero_points(layer: LayerPlan) -> bool:
    assert layer.weight
    return storage_format(scheme_of(layer)) == PACKED_INTEGERS and layer.weight.granularity != "tensor"


def _words(count: int, bits: int) -> int:
    return ceil(count * bits / _WORD_BITS)


def _in_words(codes: Tensor, bits: int) -> Tensor:
    """Each row as a stream of int32, lowest bit first. The lowest code is written as 0."""
    height, width = codes.shape
    unsigned = codes.view(torch.uint8) + 2 ** (bits - 1)  # it wraps around
    packed = pack_bits(functional.pad(unsigned, (0, -width % _WORD_BITS)), bits)
    return packed.view(torch.int32).view(height, -1)[:, : _words(width, bits)]


def from_words(words: Tensor, bits: int, width: int) -> Tensor:
    whole = functional.pad(words, (0, -words.shape[1] % bits)).contiguous()  # so that each row is whole codes
    unsigned = unpack_bits(whole.view(torch.uint8).flatten(), bits, whole.numel() * _WORD_BITS // bits, signed=False)
    return (unsigned.view(len(words), -1)[:, :width] - 2 ** (bits - 1)).view(torch.int8)
