"""The way back to an earlier state of a model."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn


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
            for key, (item, content) in attributes.items():
                if content is not None:  # in place, because hook handles point at these very containers
                    item.clear()
                    (item.extend if type(item) is list else item.update)(content)
                vars(module)[key] = item
            for key in vars(module).keys() - attributes.keys():
                del vars(module)[key]
        for tensor, data, requires_grad, numbers in self._tensors:
            if numbers is not None:
                with torch.inference_mode(data.is_inference()):
                    tensor.data = data if data.is_meta or torch.equal(data, numbers) else data.copy_(numbers)
                    tensor.requires_grad_(requires_grad)


def _copied(attributes: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    containers = (dict, OrderedDict, list, set)
    return {key: (item, item.copy() if type(item) in containers else None) for key, item in attributes.items()}


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    return (tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.is_leaf)
