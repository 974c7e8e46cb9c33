"""Linears that read one tensor become one product. Each keeps its module, its name and its own weight."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from analyzer.passes.layers import Layer

from ..execution.interceptor import Forward
from .core import Declined, Edit, Subject
from .surgery import UNSEEN, is_unseen, linear_obstacle, module_input, nodes_by_scope

_APART = {"router", "expert_gate", "expert"}  # the analysis, and most runtimes, need these on their own


def propose(subject: Subject) -> Iterator[Edit | Declined]:
    facts, scopes = subject.facts, nodes_by_scope(subject.graph)
    for names in facts.shared_inputs:
        alike = defaultdict(list)
        for layer in (facts.layers[name] for name in names if facts.layers[name].kind == "linear"):
            roles = tuple(facts.roles[layer.name])
            if not _APART.isdisjoint(roles):
                yield Declined([layer.name], "it is part of a mixture of experts")
            elif obstacle := linear_obstacle(subject, layer, scopes):
                yield Declined([layer.name], obstacle)
            elif is_unseen(subject, map(module_input, layer.calls)):  # it could be written to between the two
                yield Declined([layer.name], UNSEEN)
            else:
                alike[roles, tuple(map(module_input, layer.calls)), layer.calls[0].parameters[0].dtype].append(layer)
        for layers in alike.values():
            if len(layers) > 1:
                yield Edit([layer.name for layer in layers], partial(_merge, subject.model, layers))
            else:
                yield Declined([layers[0].name], "no other linear with its roles is handed the same tensor")


def _merge(model: nn.Module, layers: list[Layer]) -> None:
    modules = [model.get_submodule(layer.module) for layer in layers]
    group = _Group(modules, [layer.summed_axes == (0,) for layer in layers], [layer.channels for layer in layers])
    for position, module in enumerate(modules):
        module.forward = _Member(module, group, position)


class _Group:
    def __init__(self, modules: list[Any], transposed: list[bool], sizes: list[int]) -> None:
        self.modules, self.transposed, self.sizes = modules, transposed, sizes

    def product(self, x: Tensor) -> dict[int, Tensor]:
        weights = [m.weight.t() if flip else m.weight for m, flip in zip(self.modules, self.transposed, strict=True)]
        biases = [getattr(module, "bias", None) for module in self.modules]
        bias = None
        if some := [each for each in biases if each is not None]:
            bias = torch.cat(
                [some[0].new_zeros(n) if b is None else b for b, n in zip(biases, self.sizes, strict=True)]
            )
        return dict(enumerate(functional.linear(x, torch.cat(weights), bias).split(self.sizes, -1)))


class _Unclaimed(threading.local):
    """By group, the input of its latest product and the parts that no member has fetched yet."""

    def __init__(self) -> None:
        self.parts: WeakKeyDictionary[_Group, tuple[Tensor, dict[int, Tensor]]] = WeakKeyDictionary()


_UNCLAIMED = _Unclaimed()


class _Member(Forward):
    """The first member runs the product. Another fetches its part, or runs alone if it is handed other data."""

    def __init__(self, module: nn.Module, group: _Group, position: int) -> None:
        super().__init__(module)
        self.group, self.position = group, position

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x, *more = (*args, *kwargs.values())
        if self.position == 0 and not more:
            _UNCLAIMED.parts[self.group] = x, self.group.product(x)
        read, parts = _UNCLAIMED.parts.get(self.group, (None, {}))
        part = parts.pop(self.position, None)
        if not parts:
            _UNCLAIMED.parts.pop(self.group, None)
        if part is None or read is not x or more:
            return super().__call__(*args, **kwargs)
        return part.clone(memory_format=torch.contiguous_format)  # its reader may `view` it, or write to it
