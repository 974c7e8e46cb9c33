"""The way back to an earlier state of a model."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .interceptor import is_ours


class Snapshot:
    """Every module's class and attributes, and with `contents` the numbers in its tensors too."""

    def __init__(self, model: nn.Module, contents: bool) -> None:
        self._modules = [(module, type(module), _copied(vars(module))) for module in model.modules()]
        self._tensors = [
            (tensor, tensor.data, tensor.requires_grad, tensor.detach().clone() if contents else None)
            for tensor in _tensors(model)
        ]

    def restore(self) -> None:
        for module, cls, attributes in self._modules:
            module.__class__ = cls
            _put_back(vars(module), attributes, vars(module).keys() - attributes.keys())
        for tensor, data, requires_grad, numbers in self._tensors:
            if numbers is not None:
                with torch.inference_mode(data.is_inference()):
                    tensor.data = data if data.is_meta or torch.equal(data, numbers) else data.copy_(numbers)
                    tensor.requires_grad_(requires_grad)


class Caches:
    """What modules may fill while they run: their attributes and buffers.

    Hooks are left out. A parent may add some to its children on its first call, and remember that it has.
    """

    def __init__(self, model: nn.Module) -> None:
        self._modules = [(vars(module), _copied(_own(vars(module)))) for module in model.modules()]
        buffers = (each for module in model.modules() if not is_ours(module) for each in module.buffers(recurse=False))
        self._buffers = [(each, each._version, each.clone()) for each in buffers if not each.is_inference()]

    def restore(self) -> None:
        for current, kept in self._modules:
            _put_back(current, kept, _own(current).keys() - kept.keys())
        for buffer, version, numbers in self._buffers:
            if buffer._version != version:
                buffer.data = numbers


def _own(attributes: dict[str, Any]) -> dict[str, Any]:
    return {key: item for key, item in attributes.items() if "hook" not in key}


def _put_back(current: dict[str, Any], kept: dict[str, tuple[Any, Any]], added: set[str]) -> None:
    for key, (item, content) in kept.items():
        if content is not None:  # in place, because hook handles point at these very containers
            item.clear()
            (item.extend if type(item) is list else item.update)(content)
        current[key] = item
    for key in added:
        del current[key]


def _copied(attributes: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    containers = (dict, OrderedDict, list, set)
    return {key: (item, item.copy() if type(item) in containers else None) for key, item in attributes.items()}


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    return (tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.is_leaf)
