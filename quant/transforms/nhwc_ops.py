"""Ops on NHWC tensors, under `torch.ops.quantplan`. Importing this registers them.

Each kernel is its NCHW original between two permutes. An accelerator registers its own for its dispatch key.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
TO_OHWI, TO_1HWO = TO_NHWC, (1, 2, 3, 0)
FROM_OHWI, FROM_1HWO = TO_NCHW, (3, 0, 1, 2)

_LIBRARY = torch.library.Library("quantplan", "FRAGMENT")


def _register(name: str, operands: str, original: Callable[..., Tensor]) -> None:
    def kernel(x: Tensor, *args: Any) -> Tensor:
        # Detached, or autograd takes it for a view and refuses an in-place ReLU.
        return original(x.permute(TO_NCHW), *args).permute(TO_NHWC).contiguous().detach()

    _LIBRARY.define(f"{name}(Tensor input, {operands}) -> Tensor")
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"quantplan::{name}", kernel, lib=_LIBRARY)
    torch.library.register_autograd(
        f"quantplan::{name}", partial(_backward, original), setup_context=_keep, lib=_LIBRARY
    )


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*(item if isinstance(item, Tensor) else None for item in inputs))
    ctx.settings = [None if isinstance(item, Tensor) else item for item in inputs]


def _backward(original: Callable[..., Tensor], ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Runs the original again and differentiates that, so the two cannot disagree."""
    is_higher_order = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [s if t is None else t.view_as(t) for t, s in zip(ctx.saved_tensors, ctx.settings, strict=True)]
        wanted = [item for item, needed in zip(inputs, ctx.needs_input_grad, strict=False) if needed]
        # In plain NCHW strides: torch's CPU norm kernels give wrong gradients for some others at batch size 1.
        result = original(inputs[0].permute(TO_NCHW).contiguous(), *inputs[1:])
        gradient = gradient.permute(TO_NCHW).contiguous()
        found = iter(torch.autograd.grad(result, wanted, gradient, create_graph=is_higher_order))
    return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


def _convolution(order: tuple[int, ...], x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    return functional.conv2d(x, weight.permute(order), *settings)


def _instance_norm(
    x: Tensor, weight: Any = None, bias: Any = None, mean: Any = None, var: Any = None, eps: float = 1e-5
) -> Tensor:
    if mean is not None:  # torch 2.6 writes to them even in eval mode
        mean, var = mean.clone(), var.clone()
    return functional.instance_norm(x.contiguous(), mean, var, weight, bias, mean is None, 0.0, eps)


for _overload, _padding, _default in (("", "int[2] padding", "0"), (".padding", "str padding", '"valid"')):
    _register(
        f"conv2d_nhwc{_overload}",
        f"Tensor weight, Tensor? bias=None, int[2] stride=1, {_padding}={_default}, int[2] dilation=1, int groups=1",
        partial(_convolution, FROM_OHWI),
    )
    _register(
        f"depthwise_conv2d_nhwc{_overload}",
        f"Tensor weight, Tensor? bias, int[2] stride, {_padding}, int[2] dilation, int groups",
        partial(_convolution, FROM_1HWO),
    )
_WINDOW = "int[2] kernel_size, int[2] stride=[], int[2] padding=0"
_register("max_pool2d_nhwc", f"{_WINDOW}, int[2] dilation=1, bool ceil_mode=False", torch.max_pool2d)
_register(
    "avg_pool2d_nhwc",
    f"{_WINDOW}, bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None",
    functional.avg_pool2d,
)
_register("adaptive_avg_pool2d_nhwc", "int[2] output_size", functional.adaptive_avg_pool2d)
_register(
    "instance_norm_nhwc",
    "Tensor? weight=None, Tensor? bias=None, Tensor? running_mean=None, Tensor? running_var=None, float eps=1e-05",
    _instance_norm,
)
_register("upsample_nearest2d_nhwc", "int[]? output_size, float[]? scale_factors=None", functional.interpolate)
