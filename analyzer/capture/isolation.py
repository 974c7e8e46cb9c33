"""Lets a model run without being changed by it."""

import copy
import random
import sys
import warnings
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from ..errors import QuantplanError
from .torchscript import is_scripted, original_name

_CONTAINERS = (dict, OrderedDict, list, set, deque)
_SEQUENCES = (list, tuple, deque)


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside `torch.compile` and data-parallel wrappers."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif isinstance(inner := model.__dict__.get("_modules"), dict) and "_orig_mod" in inner:
            model = inner["_orig_mod"]
        else:
            return model


def class_name(module: nn.Module) -> str:
    if is_scripted(module):
        return original_name(module)
    cls = type(module)
    if cls.__module__ == "torch.nn.utils.parametrize" and "parametrizations" in module._modules:
        cls = cls.__bases__[0]
    return f"{cls.__module__}.{cls.__name__}"


def base_names(module: nn.Module) -> tuple[str, ...]:
    own = class_name(module).rpartition(".")[2]
    bases = [cls.__name__ for cls in type(module).__mro__ if issubclass(cls, nn.Module)]
    return tuple(bases[bases.index(own) :]) if own in bases else (own,)


def lacks_weights(model: nn.Module) -> bool:
    """Whether any of the model is on the meta device."""
    tensors = [t for m in model.modules() for t in chain(m._parameters.values(), m._buffers.values()) if t is not None]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise QuantplanError("The model has lazy modules with no weights yet. Run it once first.")
    return any(tensor.is_meta for tensor in tensors)


@contextmanager
def scratch(model: nn.Module) -> Iterator[nn.Module]:
    """The model in eval mode, with every module's attributes on loan: whatever is set or cached is dropped.

    Swapping each `__dict__` costs less than a copy, and also holds for closures over `self`.
    Parameters are not copied. `Run` guards them against writes.
    """
    if is_scripted(model):  # its state is in C++, out of reach of a swap
        yield copy.deepcopy(model).eval()
        return
    originals = [(module, module.__dict__) for module in model.modules() if not is_scripted(module)]
    clones: dict[int, Any] = {}

    def loan(item: Any) -> Any:
        if isinstance(item, nn.Module):
            return _once(clones, item, lambda: copy.deepcopy(item).eval()) if is_scripted(item) else item
        if isinstance(item, torch.Tensor) and not isinstance(item, nn.Parameter):
            return _once(clones, item, lambda: item.detach().clone())
        return item

    try:
        for module, attributes in originals:
            state = attributes.copy()
            for key, item in attributes.items():
                if type(item) in _CONTAINERS:
                    state[key] = item.copy()
                elif isinstance(item, torch.Tensor):
                    state[key] = loan(item)
            for key in ("_modules", "_buffers"):
                for name, item in attributes[key].items():
                    state[key][name] = loan(item)
            state.update(training=False, _compiled_call_impl=None)
            if (inner := unwrap(module)) is not module:
                state["forward"] = inner.__call__
            object.__setattr__(module, "__dict__", state)
        yield model
    finally:
        for module, attributes in originals:
            object.__setattr__(module, "__dict__", attributes)


def stored_tensors(modules: Iterable[nn.Module]) -> dict[tuple[int, str], torch.Tensor]:
    """For each buffer or plain attribute that holds a tensor, or a sequence that ends in one: that tensor."""
    found = {}
    for module in modules:
        for name, item in chain(module.__dict__.items(), module._buffers.items()):
            last = item[-1] if type(item) in _SEQUENCES and item else item
            if isinstance(last, torch.Tensor):
                found[id(module), name] = last
    return found


def _once(made: dict[int, Any], item: Any, make: Any) -> Any:
    if id(item) not in made:
        made[id(item)] = make()
    return made[id(item)]


@contextmanager
def quiet_and_seeded(model: nn.Module) -> Iterator[None]:
    """No warnings, the same random numbers each time, and the caller's random state back afterwards."""
    first = next(model.parameters(), None)
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        if first is not None and first.device.type not in ("cpu", "meta"):
            stack.enter_context(torch.random.fork_rng([first.device], device_type=first.device.type))
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(0)
        stack.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            stack.callback(numpy_random.set_state, numpy_random.get_state())
        yield
