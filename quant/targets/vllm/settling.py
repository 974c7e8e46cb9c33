"""Moves a layer's setting to the nearest that vLLM serves on its usual kernels, and that transformers loads too."""

from dataclasses import dataclass, field

from ...plans.plan import LayerPlan
from ...plans.specs import InputSpec, WeightSpec
from .kernels import GROUP_SIZES, WEIGHT_BITS
from .schemes import HELD_FORMATS

EXPERT_TILE = 128  # Marlin takes experts per channel only where this divides their width


def out_of_reach(layer: LayerPlan) -> str | None:
    """Why a layer cannot be served quantized, whatever its setting."""
    return built_in_float(layer) or without_form(layer)


def built_in_float(layer: LayerPlan) -> str | None:
    if layer.kind == "embedding":
        return "vLLM builds most models' embeddings in float"
    if {"router", "expert_gate"} & {*layer.roles}:
        return "vLLM builds routers and the gates of shared experts in float"
    if "head" in layer.roles:
        return "vLLM builds the layers after the last block in float"
    if "selector" in layer.roles:
        return "vLLM builds the layers that only feed a top-k in float"
    return None


def without_form(layer: LayerPlan) -> str | None:
    """Why a checkpoint cannot hold a layer quantized."""
    if layer.kind == "experts":
        is_cut = not layer.saved_reshaped and any("*" in name for name in layer.saved_as)
        return None if is_cut else "compressed-tensors has no form for experts that are saved as one tensor"
    if layer.torch_class not in ("Linear", "Embedding"):
        return f"compressed-tensors has no form for {layer.torch_class}"
    if "direct" in layer.roles:
        return "another module reads the weight directly, and cannot unpack it"
    if layer.tied_to:
        return "a tied weight is saved once, and loaded into both layers in float"
    if layer.saved_reshaped:
        return "the checkpoint holds this weight in another shape"
    return None


def is_expert(layer: LayerPlan) -> bool:
    return "expert" in layer.roles or layer.kind == "experts"


@dataclass
class Setting:
    """What a group of fused layers gets, with the reason for each change."""

    weight: WeightSpec
    input: InputSpec | None
    reasons: list[str] = field(default_factory=list)

    def change_weight(self, reason: str, **changes: object) -> None:
        if (changed := self.weight.model_copy(update=changes)) != self.weight:
            self.weight = changed
            self.reasons.append(reason)

    def regroup(self, reason: str, size: int | None) -> None:
        self.change_weight(reason, granularity="group" if size else "channel", group_size=size)

    def change_input(self, reason: str, **changes: object) -> None:
        if self.input and (changed := self.input.model_copy(update=changes)) != self.input:
            self.input = changed
            self.reasons.append(reason)

    def drop_input(self, reason: str) -> None:
        if self.input:
            self.input = None
            self.reasons.append(reason)


def nearest_served(weight: WeightSpec, layer: LayerPlan, width: int) -> Setting:
    """`width` divides the width of every layer that is fused with this one. No weight gets fewer bits."""
    setting = Setting(weight, layer.input)
    _choose_format(setting, layer, width)
    if setting.weight.format == "int":
        _fit_integers(setting, layer)
    _fit_input(setting, layer)
    if not setting.weight.blocks:
        _fit_scales(setting, layer, width)
    return setting


def _choose_format(setting: Setting, layer: LayerPlan, width: int) -> None:
    weight = setting.weight
    if weight.format not in HELD_FORMATS:
        reason = f"compressed-tensors has no {weight.format}"
    elif weight.blocks and width % weight.blocks.size:
        reason = f"{weight.format} blocks do not divide width {width}"
    elif weight.format == "fp8" and is_expert(layer) and not layer.input:
        reason = "vLLM refuses fp8 experts without quantized inputs"
    elif weight.format == "nvfp4" and layer.kind == "experts":
        reason = "transformers loads nvfp4 experts without their global scale"
    else:
        return
    setting.change_weight(reason, format="int", group_size=GROUP_SIZES[-1] if weight.blocks else weight.group_size)


def _fit_integers(setting: Setting, layer: LayerPlan) -> None:
    bits = next(bits for bits in WEIGHT_BITS if bits >= setting.weight.bits)
    setting.change_weight("vLLM's usual kernels take 4 or 8 bits", bits=bits)
    if setting.weight.asymmetric and not takes_zero_points(layer, bits):
        reason = "transformers loads no zero points for experts"
        setting.change_weight(
            reason if layer.kind == "experts" else "vLLM's usual kernels take zero points only with 4 bits",
            asymmetric=False,
        )


def takes_zero_points(layer: LayerPlan, bits: int) -> bool:
    return bits == 4 and layer.kind == "linear"


def _fit_input(setting: Setting, layer: LayerPlan) -> None:
    weight = setting.weight
    if weight.bits != 8:
        setting.drop_input(f"vLLM's usual kernels take {weight.number_type} weights with inputs in float")
    if setting.input is None:
        return
    setting.change_input("vLLM's inputs have the type of their weights", bits=8, format=weight.format)
    setting.change_input("compressed-tensors has no `balance`, for which the `smooth` transform stands in", balance=0.0)
    if is_expert(layer) or setting.input.mode == "dynamic":
        reason = "vLLM scales these inputs per token at run time, without a zero point"
        setting.change_input(reason, mode="dynamic", granularity="token", signed=True, asymmetric=False)


def _fit_scales(setting: Setting, layer: LayerPlan, width: int) -> None:
    weight = setting.weight
    if weight.granularity == "tensor":
        setting.regroup("layers that vLLM fuses cannot keep one scale each", None)
    if setting.input or weight.format == "fp8":
        setting.regroup("vLLM has no groups for fp8, or beside quantized inputs", None)
    elif weight.group_size or (is_expert(layer) and width % EXPERT_TILE):
        fitting = [size for size in GROUP_SIZES if width % size == 0]
        as_fine = [size for size in fitting if size <= (weight.group_size or width)]
        size = as_fine[0] if as_fine else fitting[-1] if fitting else None
        setting.regroup(f"vLLM takes groups of 32, 64 or 128 that divide the width, {width}", size)
