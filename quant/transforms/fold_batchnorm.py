"""Folds a batch norm into the layer before it, or into the linears after it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from analyzer import Node, Value
from analyzer.ir import ops
from analyzer.passes.layers import Layer

from ..execution.sites import Site, intercept
from .core import Declined, Edit, Subject
from .norms import Norm, find_norms, remainder
from .surgery import (
    UNSEEN,
    holders_of,
    is_affine,
    is_unseen,
    nodes_by_scope,
    on_one_device,
    replace_module,
    set_parameter,
    weight_obstacle,
)

Fold = Callable[[Any, Layer, Tensor, Tensor], None]


def propose(subject: Subject) -> Iterator[Edit | Declined]:
    model, scopes, holders = subject.model, nodes_by_scope(subject.graph), holders_of(subject.model)
    layer_of = {call.node: layer for layer in subject.facts.layers.values() for call in layer.calls}

    def apply(norm: Norm, layers: list[Layer], fold: Fold) -> None:
        scale, shift = norm.affine()
        for layer in layers:
            fold(model.get_submodule(layer.module), layer, scale, shift)
        if (rest := remainder(norm, scopes, copies=_needs_own_memory(subject, norm))) is None:
            intercept(model, Site(norm.name, "batch_norm", 0), _pass_through)
        else:
            replace_module(norm.module, rest, holders[norm.module])

    for norm in find_norms(subject, scopes):
        before = norm.obstacle or _layers_before(subject, norm, layer_of)
        if not isinstance(before, str):
            yield Edit([*(layer.name for layer in before), norm.name], partial(apply, norm, before, _fold_output))
        elif not norm.obstacle and (after := _linears_after(subject, norm, layer_of)):
            yield Edit([*(layer.name for layer in after), norm.name], partial(apply, norm, after, _fold_input))
        else:
            writers = {layer_of[data.producer].name: None for data, _ in norm.calls if data.producer in layer_of}
            yield Declined([*writers, norm.name], before)
    for name, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and name not in scopes:
            yield Declined([name], "the norm does not run on the example")


def _layers_before(subject: Subject, norm: Norm, layer_of: dict[Node, Layer]) -> list[Layer] | str:
    """The layers that feed the norm, or why it cannot be folded into them."""
    written: dict[Layer, set[Node]] = defaultdict(set)
    for data, _ in norm.calls:
        chain = [data]
        while (node := chain[-1].producer) and node.op == "reshape" and node.inputs[0].shape == data.shape:
            chain.append(node.inputs[0])
        if node not in layer_of or not (node.op == "convolution" or is_affine(node)):
            return "no convolution or linear is next to the norm"
        rank, weight = len(data.shape or ()), layer_of[node].calls[0].parameters[0]
        if rank != len(weight.shape or ()):
            return "the norm is over another axis than the layer's channels"
        readers = {user for value in chain for user in value.users} - {value.producer for value in chain}
        if not readers <= set(norm.nodes) or any(value in subject.graph.outputs for value in chain):
            return "the layer's output has another reader"
        if is_unseen(subject, chain):
            return UNSEEN
        written[layer_of[node]].add(node)
    return _obstacle(subject, written) or list(written)


def _linears_after(subject: Subject, norm: Norm, layer_of: dict[Node, Layer]) -> list[Layer]:
    read: dict[Layer, set[Node]] = defaultdict(set)
    pending = [result for _, result in norm.calls]
    while pending:
        value = pending.pop()
        if value in subject.graph.outputs or is_unseen(subject, [value]):
            return []
        for node in value.users:
            shape, flat = value.shape or (), (node.output.shape or ()) if node.outputs else ()
            if node.op in ops.RESHAPES and len(flat) == 2 and flat[0] == shape[0]:
                pending.append(node.output)  # each channel becomes a run of features
            elif node in layer_of and is_affine(node) and len(shape) == 2:
                read[layer_of[node]].add(node)
            else:
                return []
    return [] if _obstacle(subject, read) else list(read)


def _needs_own_memory(subject: Subject, norm: Norm) -> bool:
    """Without the norm, its input and its result would be one tensor, and a write to either would change both."""

    def may_be_written(value: Value) -> bool:
        return value in subject.graph.overwritten or is_unseen(subject, [value])

    return any(
        may_be_written(data) or (may_be_written(result) and not _is_read_only_by(norm, data, subject))
        for data, result in norm.calls
    )


def _is_read_only_by(norm: Norm, data: Value, subject: Subject) -> bool:
    is_fresh = data.producer is not None and subject.facts.flow.is_layer(data.producer)
    return is_fresh and set(data.users) <= set(norm.nodes) and data not in subject.graph.outputs


def _obstacle(subject: Subject, layers: dict[Layer, set[Node]]) -> str | None:
    for layer, nodes in layers.items():
        if len(nodes) < len(layer.calls):
            return "the layer has a second call without the norm"
        if obstacle := weight_obstacle(subject, layer):
            return obstacle
        if "bias" not in subject.model.get_submodule(layer.module)._parameters:
            return "the layer has no place for a bias"
    return None


def _fold_output(module: Any, layer: Layer, scale: Tensor, shift: Tensor) -> None:
    old = module.weight
    weight, bias, scale, shift = on_one_device(old, shift * 0 if module.bias is None else module.bias, scale, shift)
    if layer.kind == "conv_transpose":  # stored as (in, out / groups, ...)
        by_group = scale.view(layer.groups, 1, -1).expand(-1, len(weight) // layer.groups, -1).flatten(0, 1)
        factors = by_group.reshape(*weight.shape[:2], *[1] * (weight.dim() - 2))
    else:
        factors = scale.view([1 if axis in layer.summed_axes else -1 for axis in range(weight.dim())])
    set_parameter(module, "weight", weight * factors, old)
    set_parameter(module, "bias", bias * scale + shift, old)


def _fold_input(module: Any, layer: Layer, scale: Tensor, shift: Tensor) -> None:
    old, (axis,) = module.weight, layer.summed_axes
    bias = shift.new_zeros(old.shape[1 - axis]) if module.bias is None else module.bias
    weight, bias, scale, shift = on_one_device(old.double().movedim(axis, 1), bias, scale, shift)
    scale, shift = (each.repeat_interleave(weight.shape[1] // len(each)) for each in (scale, shift))
    set_parameter(module, "weight", (weight * scale).movedim(1, axis), old)
    set_parameter(module, "bias", bias + weight @ shift, old)


def _pass_through(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input.clone()
