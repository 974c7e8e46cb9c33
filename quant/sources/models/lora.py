"""A LoRA adapter as peft saves it: what it holds, and the arithmetic that merges it into one weight."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import sqrt
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from analyzer import QuantplanError

from .shards import SavedTensors

_PART = re.compile(
    r"(?P<module>.*?)(?P<wrappers>(\.base_layer)*)\.(?:lora_|token_adapter\.trainable_)"
    r"(?P<part>(embedding_)?[AB]|magnitude_vector|tokens_delta)(\.weight)?"
)
_WRAPPER = re.compile(r"\.(base_layer|token_adapter|modules_to_save)(?=\.)")
_OTHER_KINDS = ("alora_invocation_tokens", "layer_replication")
# Any other `use_...` or `..._config` that is set makes a variant of LoRA that is unknown here.
_KNOWN_VARIANTS = ("use_dora", "use_rslora", "eva_config", "megatron_config", "runtime_config", "velora_config")
_STARTS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


def refuse_kind(origin: object, kind: str) -> NoReturn:
    raise QuantplanError(
        f"{origin} is an adapter of a kind that quantplan cannot merge ({kind}). "
        "If peft's merge_and_unload() can, save its result and give that."
    )


def check_kind(origin: object, settings: Mapping[str, Any]) -> None:
    if (kind := settings.get("peft_type")) != "LORA":
        refuse_kind(origin, str(kind))
    for key, value in settings.items():
        is_variant = key.startswith("use_") or key.endswith("_config") or key in _OTHER_KINDS
        if value and is_variant and key not in _KNOWN_VARIANTS:
            refuse_kind(origin, key)
    if (start := settings.get("init_lora_weights")) not in _STARTS_THAT_KEEP_THE_BASE:
        refuse_kind(origin, f"{start}, which changes the base's weights too")


@dataclass
class Update:
    """What an adapter has for one tensor. It reads its own tensors only when it is applied."""

    saved: SavedTensors
    parts: dict[str, str] = field(default_factory=dict)  # the adapter's names for A, B, the whole tensor and the like
    alpha: float = 0.0
    is_rank_stabilised: bool = False
    has_inputs_first: bool = False  # as an embedding has, and GPT-2's Conv1D
    tokens: list[int] = field(default_factory=list)  # whose rows were trained

    def shape(self, base: torch.Size) -> torch.Size:
        return self.saved.outline[self.parts["whole"]].shape if "whole" in self.parts else base

    def fits(self, base: Tensor) -> bool:
        try:
            return self._merged(base.to("meta"), self.saved.outline).shape == self.shape(base.shape)
        except (RuntimeError, KeyError, IndexError):
            return False

    def apply(self, base: Tensor) -> Tensor:
        return self._merged(base, {name: self.saved.read(name) for name in self.parts.values()})

    def _merged(self, base: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        parts = {part: tensors[name] for part, name in self.parts.items()}
        whole = parts.pop("whole", base)
        if not parts:
            return whole.to(base.dtype)
        weight, parts = whole.to(torch.float32, copy=True), {part: each.float() for part, each in parts.items()}
        if "tokens_delta" in parts:
            weight[self.tokens] = parts.pop("tokens_delta")
        if "bias" in parts:
            weight += self._scale(len(parts.pop("rank"))) * parts.pop("bias")
        if parts and weight.dim() == 3 and parts["A"].dim() == 2:
            self._add_to_experts(weight, parts["A"], parts["B"])
        elif parts:
            self._add(weight.T if self.has_inputs_first else weight, parts)
        return weight.to(base.dtype)

    def _add(self, weight: Tensor, parts: Mapping[str, Tensor]) -> None:
        rows = weight.view(len(weight), -1)
        rows.addmm_(parts["B"].flatten(1), parts["A"].flatten(1), alpha=self._scale(len(parts["A"])))
        if "magnitude_vector" in parts:  # DoRA
            rows *= parts["magnitude_vector"].view(-1, 1) / rows.norm(dim=1, keepdim=True)

    def _add_to_experts(self, stack: Tensor, a: Tensor, b: Tensor) -> None:
        """peft has saved both orders of the axes. Only where the matrices are square must the module tell."""
        a, b = a.view(len(stack), -1, a.shape[1]), b.view(len(b), -1, len(stack)).permute(2, 0, 1)
        is_square = stack.shape[1] == stack.shape[2]
        is_transposed = self.has_inputs_first if is_square else stack.shape[1] == a.shape[2]
        (stack.mT if is_transposed else stack).baddbmm_(b, a, alpha=self._scale(a.shape[1]))

    def _scale(self, rank: int) -> float:
        return self.alpha / (sqrt(rank) if self.is_rank_stabilised else rank)


def updates_in(saved: SavedTensors, settings: Mapping[str, Any], model: nn.Module) -> dict[str, Update]:
    """By the name that each tensor had in training."""
    modules = dict(model.named_modules(remove_duplicate=False))
    updates: dict[str, Update] = defaultdict(lambda: Update(saved, is_rank_stabilised=bool(settings.get("use_rslora"))))
    for key in saved.outline:
        name = key.removeprefix("base_model.model.")
        if name.endswith(".lora_B.bias"):
            module = name.removesuffix(".lora_B.bias")
            updates[f"{module}.bias"].parts |= {"bias": key, "rank": key.replace("lora_B.bias", "lora_A.weight")}
            updates[f"{module}.bias"].alpha = _alpha(module, settings)
        elif found := _PART.fullmatch(name):
            module, part = _WRAPPER.sub("", found["module"]), found["part"]
            stack = _targeted_parameter(module, found["wrappers"].count("."), modules.get(module), settings)
            update = updates[stack or f"{module}.weight"]
            update.parts[part.removeprefix("embedding_")] = key
            update.alpha = _alpha(stack or module, settings)
            update.has_inputs_first |= part.startswith("embedding_") or _has_inputs_first(modules.get(module))
            if part == "tokens_delta":
                update.tokens = _trained_tokens(module, settings)
        elif ".original_module." not in name:  # that one is the base's own
            updates[_WRAPPER.sub("", name)].parts["whole"] = key
    own = dict(model.named_parameters(remove_duplicate=False))
    for name, update in list(updates.items()):
        if name in own and (update.tokens or settings.get("ensure_weight_tying")):  # saved once, for all tied layers
            for twin in (each for each in own if own[each] is own[name]):
                updates[twin] = update if update.tokens else updates.get(twin, update)
    return dict(updates)


def _targeted_parameter(name: str, depth: int, module: nn.Module | None, settings: Mapping[str, Any]) -> str | None:
    """peft wraps a module once for each of its parameters that is a target, the first one innermost."""
    targets = tuple(f".{each}" for each in settings.get("target_parameters") or ())
    own = [each for each, _ in module.named_parameters(name, recurse=False)] if module is not None else []
    targeted = [each for each in own if f".{each}".endswith(targets)]
    return targeted[-1 - depth] if depth < len(targeted) else None


def _alpha(name: str, settings: Mapping[str, Any]) -> float:
    patterns = (settings.get("alpha_pattern") or {}).items()
    matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", name))
    return float(next(matching, settings.get("lora_alpha", 8)))


def _has_inputs_first(module: nn.Module | None) -> bool:
    return type(module).__name__ == "Conv1D" or getattr(module, "is_transposed", False)


def _trained_tokens(module: str, settings: Mapping[str, Any]) -> list[int]:
    tokens = settings["trainable_token_indices"]
    if isinstance(tokens, list):
        return tokens
    # A tied head goes by its embedding's entry.
    return next((each for name, each in tokens.items() if module.endswith(name)), next(iter(tokens.values())))
