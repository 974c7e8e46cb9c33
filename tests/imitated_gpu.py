"""A second device on a machine that has one. Its tensors are in main memory, so they hold real numbers.

As with CUDA, an op refuses operands from both places, and numpy and CPU generators refuse its tensors.
"""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda:0")

_CROSS_DEVICES = {"copy_", "set_", "_has_compatible_shallow_copy_type"}
_TAKE_INDICES_FROM_THE_CPU = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKE_SCALARS_FROM_THE_CPU = {"where", "fill_", "masked_fill", "masked_fill_", *_TAKE_INDICES_FROM_THE_CPU}


def _storages(items):
    with torch._C.DisableTorchFunction():
        tensors = [each for each in tree_leaves(items) if isinstance(each, Tensor) and each.layout == torch.strided]
        return [each.untyped_storage() for each in tensors if not each.is_meta]


def is_there(items):
    """The place belongs to the storage, so views share it."""
    return any(getattr(storage, "is_imitated", False) for storage in _storages(items))


def _put(items, there):
    for storage in _storages(items):
        storage.is_imitated = there
    return items


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return _put(tensor.clone(), not is_there(tensor))

    @staticmethod
    def backward(context, gradient):
        return _put(gradient.clone(), not is_there(gradient))


def _at(tensor, there):
    return tensor if tensor.is_meta or is_there(tensor) == there else _Transfer.apply(tensor)


def _converted(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (GPU if is_there(args[0]) else args[0].device, args[0].dtype)
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    there = is_there(tensor) if device is None else device.type == "cuda"
    real = "cpu" if there else device or tensor.device
    return _at(tensor.to(real, dtype, copy=copy, memory_format=memory_format or torch.preserve_format), there)


def _places(args, kwargs):
    return {str(each).partition(":")[0] for each in (*args, *kwargs.values()) if isinstance(each, str | torch.device)}


def _refuse_generator(kwargs):
    if kwargs.get("generator"):
        raise RuntimeError("A generator of the CPU cannot fill a tensor on cuda:0")


class _Devices(TorchFunctionMode):
    """Answers what Python asks about places, and carries out its moves."""

    def __init__(self, state):
        super().__init__()
        self._state = state

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "__get__" and function.__self__ == Tensor.device and is_there(args[0]):
            return GPU
        if name in ("numpy", "__array__") and is_there(args[0]) and not kwargs.get("force"):
            raise TypeError("A tensor on cuda:0 cannot become a numpy array")
        if name in ("to", "type_as") and (is_there(args) or "cuda" in _places(args[1:], kwargs)):
            return _converted(*args, **kwargs)
        if name == "cuda" or (name == "cpu" and is_there(args)):
            return _converted(args[0], name)
        if name == "__deepcopy__":
            return _put(function(*args, **kwargs), is_there(args[0]))
        if kwargs.get("device") is not None and name != "_parse_to":
            if there := torch.device(kwargs["device"]).type == "cuda":
                _refuse_generator(kwargs)
            return _at(function(*args, **kwargs | ({"device": "cpu"} if there else {})), there)
        before, self._state.is_in_call = self._state.is_in_call, is_there([*filter(torch.is_tensor, args)])
        try:
            return function(*args, **kwargs)
        finally:
            self._state.is_in_call = before


class _Kernels(TorchDispatchMode):
    """Holds each op to CUDA's rules, and gives its result the operands' place."""

    def __init__(self, state):
        super().__init__()
        self._state = state

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        operands = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if self._state.is_in_call and (not operands or name == "lift_fresh"):  # torch's own helper tensors
            return _put(op(*args, **kwargs), True)
        if name in _CROSS_DEVICES or not is_there(operands):
            return op(*args, **kwargs)
        _refuse_generator(kwargs)
        if not all(is_there(each) or _may_stay_on_the_cpu(op, name, each, args) for each in operands):
            raise RuntimeError(f"{name} got tensors on both cuda:0 and cpu")
        self._state.products += name in ("mm", "addmm", "bmm", "convolution")
        return _put(op(*args, **kwargs), True)


def _may_stay_on_the_cpu(op, name, operand, args):
    if name.endswith("_") and operand is args[0]:
        return False
    if name in _TAKE_INDICES_FROM_THE_CPU and any(operand is index for index in args[1]):
        return True
    return operand.dim() == 0 and (torch.Tag.pointwise in op.tags or name in _TAKE_SCALARS_FROM_THE_CPU)


@contextmanager
def imitated_gpu():
    """Its `products` counts the matrix products and convolutions that ran there."""
    state = SimpleNamespace(is_in_call=False, products=0)
    driver = {"mem_get_info": lambda device: (2**35, 2**35), "get_device_capability": lambda *_: (9, 0)}
    generators = {"get_rng_state": mock.DEFAULT, "set_rng_state": mock.DEFAULT}
    with mock.patch.multiple(torch.cuda, **driver, **generators), _Kernels(state), _Devices(state):
        yield state
