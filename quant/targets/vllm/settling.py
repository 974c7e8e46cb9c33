"""Moves a layer's setting to the nearest that vLLM serves on its usual kernels."""

from dataclasses import dataclass, field
from math import gcd

from ...plans.plan import LayerPlan
from ...plans.specs import InputSpec, WeightSpec
from .kernels import BLOCK, GROUP_SIZES, WEIGHT_BITS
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


def nearest_served(layer: LayerPlan, fused: list[LayerPlan], for_transformers: bool) -> Setting:
    """For the layers that run as one, of which `layer` has the finest setting. No weight or input gets fewer bits."""
    assert layer.weight
    setting, width = Setting(layer.weight, layer.input), gcd(*(each.size.width for each in fused))
    if for_transformers and layer.kind == "experts":
        _suit_transformers(setting)
    if setting.weight.granularity == "block":
        _fit_blocks(setting, fused, width)
    _choose_format(setting, layer, width)
    if setting.weight.format == "int":
        _fit_integers(setting)
    _fit_input(setting, layer)
    if not setting.weight.blocks and setting.weight.granularity != "block":
        _fit_scales(setting, layer, width)
    return setting


def _suit_transformers(setting: Setting) -> None:
    """It reads a stack of experts by less general code than it has for a Linear."""
    cure = "unlike vLLM (see `target: vllm-only`)"
    if setting.weight.format == "nvfp4":
        reason = f"transformers loads nvfp4 experts without their global scale, {cure}"
        setting.change_weight(reason, format="int", group_size=GROUP_SIZES[-1])
    if setting.weight.granularity == "block":
        setting.regroup(f"transformers loads no blocks for experts, {cure}", None)
    setting.change_weight(f"transformers loads no zero points for experts, {cure}", asymmetric=False)


def _fit_blocks(setting: Setting, fused: list[LayerPlan], width: int) -> None:
    setting.change_weight(f"vLLM's blocks are {BLOCK} by {BLOCK}", group_size=BLOCK)
    if width % BLOCK:
        setting.regroup(f"blocks of {BLOCK} do not divide the width, {width}", None)
    elif len(fused) > 1 and any(each.size.channels % BLOCK for each in fused):
        setting.regroup(f"a block of {BLOCK} rows would span two layers that vLLM runs as one", None)


def _choose_format(setting: Setting, layer: LayerPlan, width: int) -> None:
    weight = setting.weight
    if weight.format not in HELD_FORMATS:
        reason = f"compressed-tensors has no {weight.format}"
    elif weight.blocks and width % weight.blocks.size:
        reason = f"{weight.format} blocks do not divide width {width}"
    elif weight.format == "fp8" and is_expert(layer) and not layer.input:
        reason = "vLLM refuses fp8 experts without quantized inputs"
    else:
        return
    size = GROUP_SIZES[-1] if weight.blocks else weight.group_size
    setting.change_weight(reason, format="int", group_size=size, granularity="group" if size else weight.granularity)


def _fit_integers(setting: Setting) -> None:
    bits = next(bits for bits in WEIGHT_BITS if bits >= setting.weight.bits)
    setting.change_weight("vLLM's usual kernels take 4 or 8 bits", bits=bits)
    if bits != 4:
        setting.change_weight("vLLM's usual kernels take zero points only with 4 bits", asymmetric=False)


def _fit_input(setting: Setting, layer: LayerPlan) -> None:
    weight, given = setting.weight, setting.input
    if given is None:
        return
    setting.change_input("compressed-tensors has no `balance`, for which the `smooth` transform stands in", balance=0.0)
    if weight.bits != 8:
        if not (weight.blocks and given.format == weight.format):
            setting.drop_input(
                f"vLLM's usual kernels take no {given.number_type} inputs with {weight.number_type} weights"
            )
        return
    setting.change_input("vLLM's inputs have the type of their weights", bits=8, format=weight.format)
    at_run_time = {"mode": "dynamic", "signed": True, "asymmetric": False}
    if weight.granularity == "block":
        reason = f"vLLM scales the inputs of blocks in groups of {BLOCK}"
        setting.change_input(reason, granularity="group", group_size=BLOCK, **at_run_time)
    elif is_expert(layer) or given.mode == "dynamic" or given.group_size:
        reason = "vLLM scales these inputs per token at run time, without a zero point"
        setting.change_input(reason, granularity="token", group_size=None, **at_run_time)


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
