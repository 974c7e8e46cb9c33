"""Examples in, tensors out."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import BuiltinFunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from ..errors import QuantplanError

_ATOMS = (str, bytes, int, float, type, nn.Module, type(None))


@dataclass(frozen=True)
class Arguments:
    """One call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, model: Callable[..., Any]) -> Any:
        return model(*self.args, **self.kwargs)

    def map(self, change: Callable[[torch.Tensor], Any]) -> "Arguments":
        """The same call with every tensor changed. The caller's containers are not touched."""
        return Arguments(map_tensors(self.args, change), map_tensors(self.kwargs, change))

    def for_model(self, model: nn.Module) -> "Arguments":
        """Copies on the model's device, with floats in the model's dtype."""
        first = next((p for p in model.parameters() if p.is_floating_point()), None)

        def place(tensor: torch.Tensor) -> torch.Tensor:
            dtype = first.dtype if first is not None and tensor.is_floating_point() else tensor.dtype
            device = tensor.device if first is None else first.device
            if tensor.is_meta or device.type == "meta":
                # Without weights the run is on the CPU. Ones make a sound mask, and valid token ids.
                return torch.ones(tensor.shape, dtype=dtype) if tensor.is_meta else tensor.to("cpu", dtype, copy=True)
            return tensor.detach().to(device, dtype, copy=True)

        return self.map(place)

    def named_tensors(self, model: nn.Module) -> list[tuple[str, torch.Tensor]]:
        """Each tensor, named after the argument of `forward` that holds it."""
        names = _positional_names(model)
        named = [(names[i] if i < len(names) else f"input_{i}", arg) for i, arg in enumerate(self.args)]
        found = []
        for name, arg in (*named, *self.kwargs.items()):
            tensors = tensors_in(arg)
            found += [(name if len(tensors) == 1 else f"{name}.{i}", tensor) for i, tensor in enumerate(tensors)]
        return found

    def describe(self) -> str:
        named = [("", arg) for arg in self.args] + [(f"{key}=", arg) for key, arg in self.kwargs.items()]
        return ", ".join(
            f"{name}{'x'.join(map(str, tensor.shape))}:{str(tensor.dtype).removeprefix('torch.')}"
            for name, arg in named
            for tensor in tensors_in(arg)
        )


def read_example(example: Any, to_inputs: Callable[[Any], Any] | None = None) -> Arguments:
    """From an example, one batch, or a DataLoader's first batch."""
    if isinstance(example, Arguments):
        return example
    if isinstance(example, DataLoader):
        with torch.random.fork_rng(devices=[]):  # a loader draws a seed even if it does not shuffle
            example = next(iter(example), None)
        if example is None:
            raise QuantplanError("The DataLoader is empty. Give one with at least one batch.")
        if to_inputs is None:
            example = without_labels(example)
    if to_inputs:
        example = to_inputs(example)
    if isinstance(example, Mapping):
        arguments = Arguments((), dict(example))
    else:
        arguments = Arguments(example if type(example) is tuple else (example,), {})
    if not tensors_in((arguments.args, arguments.kwargs)):
        raise QuantplanError(
            f"The example ({type(example).__name__}) holds no tensor. Give a tensor, a tuple or a mapping of tensors."
        )
    return arguments


def without_labels(batch: Any) -> Any:
    """A DataLoader gives `[inputs, labels]`. For any other layout, there is `to_inputs`."""
    return batch[0] if isinstance(batch, list | tuple) and batch else batch


def map_tensors(item: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """A copy of any nest of containers and plain objects, such as a cache, with its tensors changed."""
    return _map(item, change, {})


def _map(item: Any, change: Callable[[torch.Tensor], Any], copies: dict[int, Any]) -> Any:
    if isinstance(item, torch.Tensor):
        return change(item)
    if isinstance(item, _ATOMS) or id(item) in copies:
        return copies.get(id(item), item)
    if isinstance(item, list | tuple):
        parts = [_map(part, change, copies) for part in item]
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    if not tensors_in(item):
        return copy.copy(item) if isinstance(item, dict) or (hasattr(item, "__dict__") and not callable(item)) else item
    clone = copies[id(item)] = copy.copy(item)
    for key, part in _parts(item).items():
        if isinstance(item, dict):
            clone[key] = _map(part, change, copies)
        else:
            object.__setattr__(clone, key, _map(part, change, copies))
    return clone


def sample_count(batch: Arguments) -> int:
    """How many samples it holds: 1 unless all of its tensors agree on it."""
    if any(isinstance(each, list | tuple) for each in (*batch.args, *batch.kwargs.values())):
        return 1
    tensors = tensors_in((batch.args, batch.kwargs))
    if len({tensor.shape[:1] for tensor in tensors}) > 1 or all(tensor.dim() < 2 for tensor in tensors):
        return 1
    return len(tensors[0])


def tensors_in(item: Any) -> list[torch.Tensor]:
    """In the order that `map_tensors` meets them."""
    if isinstance(item, torch.Tensor):
        return [item]
    found: list[torch.Tensor] = []
    _collect([item], found, set())
    return found


def _collect(items: Iterable[Any], found: list[torch.Tensor], seen: set[int]) -> None:
    """Written for speed: each layer of a language model is handed the cache of all the others."""
    for item in items:
        if isinstance(item, _ATOMS):
            continue
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            _collect(item, found, seen)
        elif id(item) not in seen:
            seen.add(id(item))
            _collect(_parts(item).values(), found, seen)


def _parts(item: Any) -> dict[Any, Any]:
    if isinstance(item, dict):
        return dict(item.items())
    cls: type = type(item)
    if _is_code(cls):
        return {}
    return {**getattr(item, "__dict__", {}), **{name: getattr(item, name, None) for name in slot_names(cls)}}


@lru_cache
def _is_code(cls: type) -> bool:
    """Python modules, functions and methods."""
    is_method = hasattr(cls, "__get__") and not hasattr(cls, "__set__")
    return is_method or issubclass(cls, ModuleType | MethodType | BuiltinFunctionType)


@lru_cache
def slot_names(cls: type) -> tuple[str, ...]:
    return tuple(name for base in cls.__mro__ for name in getattr(base, "__slots__", ()) if name[:2] != "__")


def _positional_names(model: nn.Module) -> list[str]:
    if schema := getattr(model.forward, "schema", None):  # scripted
        return [argument.name for argument in schema.arguments[1:]]
    parameters = inspect.signature(model.forward).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
