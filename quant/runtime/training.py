"""Lets an optimizer move a weight that a transform has rescaled as it would have moved the original.

A BatchNorm that is folded in often makes a weight ten times smaller. The usual learning rate would then change it ten
times as much under Adam, and a hundred times as much under SGD.
"""

import weakref
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

if TYPE_CHECKING:
    from .quantization import Quantization

_trained: "weakref.WeakSet[Quantization]" = weakref.WeakSet()
_before: "weakref.WeakKeyDictionary[Optimizer, list[tuple[Tensor, Tensor, Tensor]]]" = weakref.WeakKeyDictionary()


def row_norms(model: nn.Module) -> dict[str, Tensor]:
    weights = ((name, each.detach()) for name, each in model.named_parameters() if each.dim() > 1)
    return {name: torch.linalg.vector_norm(each, dim=[*range(1, each.dim())], keepdim=True) for name, each in weights}


def gains(before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """How much each row has grown, of the weights that have changed."""
    alike = (name for name in before.keys() & after.keys() if before[name].shape == after[name].shape)
    changed = (name for name in alike if not before[name].equal(after[name]))
    return {name: (after[name].float() / before[name]).nan_to_num(1, 1) for name in changed}


def watch(quantization: "Quantization") -> None:
    """For a model that runs with gradients. The optimizer is the user's, so all optimizers are hooked."""
    if quantization.gains:
        _trained.add(quantization)
        _hook()


@cache
def _hook() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


@torch.no_grad()
def _before_step(optimizer: Optimizer, *_: object) -> None:
    """The optimizer sees the original's gradient."""
    own = {weight for group in optimizer.param_groups for weight in group["params"]}
    _before[optimizer] = []
    for model, rescaled in ((each.model, each.gains) for each in _trained):
        for name, gain in rescaled.items():
            if (weight := model.get_parameter(name)) in own:
                _before[optimizer].append((weight, weight.clone(), gain := gain.to(weight)))
                if weight.grad is not None:
                    weight.grad = weight.grad * gain


@torch.no_grad()
def _after_step(optimizer: Optimizer, *_: object) -> None:
    """Its step is rescaled as the weight was."""
    for weight, start, gain in _before.pop(optimizer, ()):
        weight.copy_(start.lerp_(weight, gain))
