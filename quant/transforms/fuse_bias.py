"""A linear's bias becomes a column of its weight, and its input gains a one."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from analyzer.ir import ops

from ..execution.interceptor import Forward
from .core import Declined, Edit, Subject
from .surgery import linear_obstacle, nodes_by_scope, on_one_device, set_parameter


def propose(subject: Subject) -> Iterator[Edit | Declined]:
    model, scopes = subject.model, nodes_by_scope(subject.graph)
    for name, layer in subject.facts.layers.items():
        seen = subject.facts.layers[subject.facts.inferred.get(name, name)]
        if layer.kind != "linear" or not any(ops.bias_of(call.node) for call in seen.calls):
            continue
        if isinstance(model.get_submodule(name.rpartition(".")[0]), nn.TransformerEncoderLayer):
            yield Declined([name], "torch's fused encoder kernel reads its bias directly")
        elif obstacle := linear_obstacle(subject, seen, scopes):
            yield Declined([name], obstacle)
        else:
            yield Edit([name], partial(_fuse, model.get_submodule(name), layer.summed_axes[0]))


def _fuse(module: Any, axis: int) -> None:
    weight, bias = on_one_device(module.weight, module.bias)
    set_parameter(module, "weight", torch.cat([weight, bias.unsqueeze(axis)], axis), module.weight)
    module.bias = None
    if isinstance(module, nn.Linear):
        module.in_features += 1
    module.forward = _WithOne(module, transposed=axis == 0)


class _WithOne(Forward):
    module: Any

    def __init__(self, module: nn.Module, transposed: bool) -> None:
        super().__init__(module)
        self.transposed = transposed

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        x, weight = (*args, *kwargs.values())[0], self.module.weight
        # The bias is read too, since a later fold may give the layer one again.
        return functional.linear(
            functional.pad(x, (0, 1), value=1.0), weight.t() if self.transposed else weight, self.module.bias
        )
