"""Lets a model run without being changed by it."""

import copy
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import chain

import torch
from torch import nn

from ..errors import QuantplanError
from .state import State
from .torchscript import is_scripted, original_name

# A module's tables of children, parameters, buffers and hooks.
_TABLES = [name for name, item in vars(nn.Module()).items() if isinstance(item, dict | set)]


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
    """The model in eval mode. Whatever the block sets, caches or changes in its state is undone afterwards.

    Parameters are not copied. `Run` guards them against writes.
    """
    with on_loan(model) as lent:
        state = State(lent)
        try:
            yield lent
        finally:
            state.restore()


@contextmanager
def on_loan(model: nn.Module) -> Iterator[nn.Module]:
    """The model in eval mode, with attributes and hooks that may be set freely.

    Swapping each `__dict__` costs less than a copy, and also holds for closures over `self`.
    """
    if is_scripted(model):  # its state is in C++, out of reach of a swap
        yield copy.deepcopy(model).eval()
        return
    originals = [(module, module.__dict__) for module in model.modules() if not is_scripted(module)]
    copy_of = cache(lambda scripted: copy.deepcopy(scripted).eval())
    # Most tables are empty. Emptying them again is cheaper than copies, which the garbage collector would visit.
    empty = [own[name] for _, own in originals for name in _TABLES if name in own and not own[name]]
    try:
        for module, attributes in originals:
            lent = attributes | {name: attributes[name].copy() for name in _TABLES if attributes.get(name)}
            lent["_modules"].update({name: copy_of(m) for name, m in lent["_modules"].items() if is_scripted(m)})
            for table in (lent, lent["_buffers"]):  # the tracer refuses a constant that has a gradient
                table.update({name: item.detach() for name, item in table.items() if _has_gradient(item)})
            lent.update(training=False, _compiled_call_impl=None)
            if (inner := unwrap(module)) is not module:
                lent["forward"] = inner.__call__
            object.__setattr__(module, "__dict__", lent)
        yield model
    finally:
        for module, attributes in originals:
            object.__setattr__(module, "__dict__", attributes)
        for table in empty:
            table.clear()


def _has_gradient(item: object) -> bool:
    return type(item) is torch.Tensor and item.requires_grad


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
