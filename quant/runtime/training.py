"""Lets an optimizer move a weight that a transform has rescaled as it would have moved the original.

A BatchNorm that is folded in often makes a weight ten times smaller. The usual learning rate would then change it ten
times as much under Adam, and a hundred times as much under SGD.
"""

import weakref
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

if TYPE_CHECKING:
    from .quantization import Quantization

_prepared: "weakref.WeakSet[Quantization]" = weakref.WeakSet()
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
    """The optimizer is the user's, so all optimizers are hooked."""
    if quantization.gains:
        _prepared.add(quantization)
        _hook()


@cache
def _hook() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The optimizer sees the original's gradient, also if it has a closure work that out."""
    own = {weight for group in optimizer.param_groups for weight in group["params"]}
    rescaled = [
        (weight, each.gains[name])
        for each in _prepared
        for name, weight in each.model.named_parameters()
        if name in each.gains
    ]
    _before[optimizer] = [
        (weight, weight.detach().clone(), gain.to(weight)) for weight, gain in rescaled if weight in own
    ]

    def rescale_gradients() -> None:
        for weight, _, gain in _before.get(optimizer, ()):
            weight.grad = None if weight.grad is None else weight.grad * gain

    def then_rescaled(closure: Callable[[], Any]) -> Any:
        loss = closure()
        rescale_gradients()
        return loss

    closure = kwargs.get("closure", args[1] if args[1:] else None)  # the first is the optimizer
    if not (closure and _before[optimizer]):
        rescale_gradients()
        return args, kwargs
    return args[:1], kwargs | {"closure": partial(then_rescaled, closure)}


@torch.no_grad()
def _after_step(optimizer: Optimizer, *_: object) -> None:
    """Its step is rescaled as the weight was."""
    for weight, start, gain in _before.pop(optimizer, ()):
        weight.copy_(start.lerp_(weight, gain))
