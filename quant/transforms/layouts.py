"""Cancels the layout changes between NHWC ops.

The model's own code goes on seeing NCHW shapes, so whatever it reads from them stays right: an NHWC result
is handed to it as a permuted view. The next NHWC or elementwise op takes the tensor behind that view.
"""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from analyzer.capture.inputs import map_tensors, tensors_in
from analyzer.ir import ops

from ..execution.interceptor import Forward, op_of
from .nhwc_ops import TO_NCHW, TO_NHWC

_ELEMENTWISE = ops.names(
    "add sub mul div radd rsub rmul iadd isub imul neg abs exp sqrt rsqrt square pow clamp clamp_min clamp_max "
    "maximum minimum relu relu6 leaky_relu elu selu celu gelu silu mish softplus sigmoid tanh hardtanh hardswish "
    "hardsigmoid"
)
_AS_RESHAPE = {Tensor.view: Tensor.reshape, Tensor.view_as: Tensor.reshape_as}
_ACTIVE: ContextVar["_Layouts | None"] = ContextVar("layouts", default=None)


def to_nhwc(x: Tensor) -> Tensor:
    layouts = _ACTIVE.get()
    behind = layouts.behind.get(x) if layouts else None
    return x.permute(TO_NHWC) if behind is None else behind


def to_nchw(x: Tensor) -> Tensor:
    view = x.permute(TO_NCHW)
    if not (layouts := _ACTIVE.get()):  # a part of the model is run on its own
        return view.contiguous()
    layouts.behind[view] = x
    return view


def cancel_layout_changes(model: nn.Module) -> None:
    current = forward = vars(model).get("forward")
    while isinstance(forward, Forward) and not isinstance(forward, _Cancelling):
        forward = forward.inner
    if not isinstance(forward, _Cancelling):
        model.forward = _Cancelling(model, current)


class _Cancelling(Forward):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layouts = _Layouts()
        token = _ACTIVE.set(layouts)
        try:
            with layouts:
                result = super().__call__(*args, **kwargs)
        finally:
            _ACTIVE.reset(token)
        if any(map(_is_channels_last, tensors_in(result))):
            return map_tensors(result, lambda tensor: tensor.contiguous() if _is_channels_last(tensor) else tensor)
        return result


class _Layouts(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.behind = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs, op = kwargs or {}, op_of(func).name
        first = args[0] if args else None
        if op in _ELEMENTWISE and not tensors_in(kwargs):
            maps = [arg for arg in args if isinstance(arg, Tensor) and arg.dim()]
            if maps and maps[0] is first and first in self.behind and all(each.dim() == 4 for each in maps):
                return to_nchw(func(*(to_nhwc(a) if isinstance(a, Tensor) and a.dim() else a for a in args), **kwargs))
        elif op == "cat" and first and kwargs.keys() <= {"dim"} and all(part in self.behind for part in first):
            axis = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            return to_nchw(func([self.behind[part] for part in first], TO_NCHW[axis]))
        elif func in _AS_RESHAPE and len(args) > 1 and not isinstance(args[1], torch.dtype):
            func = func if args[0].is_contiguous() else _AS_RESHAPE[func]  # the model expects NCHW strides
        if isinstance(first, Tensor) and _changes_the_view(getattr(func, "__name__", "")):
            self.behind.pop(first, None)
        return func(*args, **kwargs)


def _changes_the_view(name: str) -> bool:
    """Such a call concerns the view itself, so from then on the data has to pass through it."""
    is_in_place = name.endswith("_") and not name.endswith("__")
    return is_in_place or name in ("retain_grad", "register_hook", "__set__", "__setitem__")


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() == 4 and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)
