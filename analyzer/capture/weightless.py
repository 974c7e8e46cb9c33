"""Runs a model that is on the meta device.

Meta tensors have no values, and mask code needs some. So each weight gets a stand-in on the CPU that
takes no memory, an op that reads a stand-in only has its shapes worked out, and the rest runs for real.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from .parameters import storage_of

_MAX_REAL_ELEMENTS = 2**16


class StandIns:
    def __init__(self) -> None:
        self._hollow: dict[int, Tensor] = {}
        self._results: dict[Any, Any] = {}
        self._parameters: dict[int, Tensor] = {}  # by storage
        self.active = self.were_written = False

    def install(self, modules: Iterable[nn.Module]) -> None:
        """Replaces the meta tensors of modules whose attributes are on loan."""
        made: dict[int, tuple[Tensor, Tensor]] = {}
        for module in modules:
            holders: list[dict[str, Any]] = [module._parameters, module._buffers, module.__dict__]
            for holder in holders:
                for key, tensor in holder.items():
                    if isinstance(tensor, Tensor) and tensor.is_meta:
                        if id(tensor) not in made:
                            made[id(tensor)] = tensor, self._make(tensor, isinstance(tensor, nn.Parameter))
                        holder[key] = made[id(tensor)][1]
        self._parameters |= {storage_of(each): each for _, each in made.values() if isinstance(each, nn.Parameter)}
        self.active |= bool(made)

    def before_write(self, target: Tensor) -> None:
        self.were_written |= self.active and storage_of(target) in self._parameters

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        if not any(id(tensor) in self._hollow for tensor in tensors):
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            return kwargs.get("out", args[0])
        # Meta kernels are slow, and a large model repeats a few shapes many times.
        key = op, _key(args), _key(list(kwargs.items()))
        if key not in self._results:
            on_meta = tree_map(_to_meta, (args, kwargs))
            try:
                self._results[key] = _shapes_only(op, *on_meta)
            except NotImplementedError:  # its shape depends on values, as with indexing by a mask
                return op(*args, **kwargs)
        result = self._results[key]
        if op.is_view and isinstance(result, Tensor) and storage_of(args[0]) in self._parameters:
            view = self._make(result)  # a write to it is one to the weight
            return self._parameters.setdefault(storage_of(view), view)
        return self._make(result) if isinstance(result, Tensor) else tree_map(self._make, result)

    def _make(self, like: Any, parameter: bool = False) -> Any:
        if not isinstance(like, Tensor):
            return like
        large = like.numel() > _MAX_REAL_ELEMENTS
        tensor = (
            torch.zeros((), dtype=like.dtype).expand(like.shape) if large else torch.zeros(like.shape, dtype=like.dtype)
        )
        if parameter:
            tensor = nn.Parameter(tensor, requires_grad=False)
        if large:
            self._hollow[id(tensor)] = tensor
        return tensor


def _shapes_only(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op._schema.name == "aten::_grouped_mm":  # its meta kernel takes only bfloat16
        return args[0].new_empty(*args[0].shape[:-1], args[1].shape[-1])
    return op(*args, **kwargs)


def _to_meta(arg: Any) -> Any:
    if isinstance(arg, Tensor):
        return torch.empty(arg.shape, dtype=arg.dtype, device="meta")
    return torch.device("meta") if isinstance(arg, torch.device) else arg


def _key(arg: Any) -> Any:
    if isinstance(arg, Tensor):
        return arg.shape, arg.dtype
    return tuple(map(_key, arg)) if isinstance(arg, list | tuple) else (type(arg), arg)
