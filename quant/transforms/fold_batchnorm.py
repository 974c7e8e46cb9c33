"""Folds a batch norm into the layer before it, or into the linears after it."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from analyzer import Node, Value
from analyzer.ir import ops
from analyzer.passes.layers import Layer

from .core import Declined, Edit, Subject
from .sites import Site, intercept
from .surgery import (
    holders_of,
    is_affine,
    leaves_model,
    nodes_by_scope,
    on_one_device,
    replace_module,
    set_parameter,
    weight_obstacle,
)

_ARITHMETIC = ops.names("mul div add sub")
_STATISTICS = ("running_mean", "running_var")


@dataclass
class _Norm:
    name: str
    module: nn.Module
    calls: list[tuple[Value, Value]]  # what each call reads and what it makes, before any activation
    nodes: list[Node]  # the ops that do it
    affine: Callable[[], tuple[Tensor, Tensor]]  # the scale and shift of each channel
    obstacle: str | None = None


def propose(subject: Subject) -> Iterator[Edit | Declined]:
    scopes, holders = nodes_by_scope(subject.graph), holders_of(subject.model)
    layer_of = {call.node: layer for layer in subject.facts.layers.values() for call in layer.calls}
    under = _nodes_under_children(subject)
    for norm in _norms(subject, scopes):
        if norm.obstacle:
            yield Declined([norm.name], norm.obstacle)
            continue
        before, after = _layers_before(subject, norm, layer_of), _linears_after(subject, norm, layer_of)
        layers, fold = (after, _fold_input) if isinstance(before, str) and after else (before, _fold_output)
        if isinstance(layers, str):
            writers = {layer_of[data.producer].name: None for data, _ in norm.calls if data.producer in layer_of}
            yield Declined([*writers, norm.name], layers)
            continue
        rest = _remainder(norm, scopes[norm.name], under[norm.name]) if holders[norm.module] else None

        def apply(norm: _Norm = norm, layers: Any = layers, fold: Any = fold, rest: Any = rest) -> None:
            scale, shift = norm.affine()
            for layer in layers:
                fold(subject.model.get_submodule(layer.module), layer, scale, shift)
            if rest is None:
                intercept(subject.model, Site(norm.name, "batch_norm", 0), _pass_through)
            else:
                replace_module(norm.module, rest, holders[norm.module])

        yield Edit([*(layer.name for layer in layers), norm.name], apply)
    for name, module in subject.model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and name not in scopes and not under[name]:
            yield Declined([name], "it does not run on the example")


def _norms(subject: Subject, scopes: dict[str, list[Node]]) -> Iterator[_Norm]:
    for name, nodes in scopes.items():
        if found := [node for node in nodes if node.op == "batch_norm" and node.output in subject.facts.flow.depth]:
            yield _batch_norm(subject, name, found)
        elif frozen := _frozen_norm(subject, name, nodes):
            yield frozen


def _batch_norm(subject: Subject, name: str, nodes: list[Node]) -> _Norm:
    module, args = subject.model.get_submodule(name), nodes[0].args
    operands = [args[key] for key in (*_STATISTICS, "weight", "bias")]

    def affine() -> tuple[Tensor, Tensor]:
        stored = [value and _stored(subject.model, value).double() for value in operands]
        defaults = stored[0], stored[1], torch.ones_like(stored[0]), torch.zeros_like(stored[0])
        mean, var, gain, beta = on_one_device(*(d if t is None else t for t, d in zip(stored, defaults, strict=True)))
        scale = gain / (var + args["eps"]).sqrt()
        return scale, beta - mean * scale

    norm = _Norm(name, module, [(node.args["input"], node.output) for node in nodes], nodes, affine)
    if any(node.args["training"] or node.args["running_mean"] is None for node in nodes):
        norm.obstacle = "it has no running statistics"
    elif module.training:
        norm.obstacle = "it is in training mode; call model.eval() first"
    elif len({node.call for node in nodes}) < len(nodes) or len({node.args["running_mean"] for node in nodes}) > 1:
        norm.obstacle = "its module runs more than one norm"
    elif any(value and value.origin not in ("parameter", "buffer") for value in operands):
        norm.obstacle = "its statistics or its scale are computed on each call"
    elif any(value and set(value.users) != set(nodes) for value in operands):
        norm.obstacle = "its statistics or its scale are also used elsewhere"
    return norm


def _frozen_norm(subject: Subject, name: str, nodes: list[Node]) -> _Norm | None:
    """A norm that is spelled as arithmetic on buffers, as in detectors. Running it gives its scale and shift."""
    flow = subject.facts.flow
    steps = [node for node in nodes if flow.activations(node)]
    reads_buffer = any(value.origin == "buffer" for node in nodes for value in node.inputs)
    if not (steps and reads_buffer and any(node.op in ("rsqrt", "sqrt", "pow") for node in nodes)):
        return None
    calls: dict[int, tuple[Value, Value]] = {}
    for node in steps:
        data, *others = flow.activations(node)
        first, last = calls.get(node.call, (data, data))
        constants = [value.shape or () for value in node.inputs if value is not data]
        rank = len(data.shape or ())
        is_per_channel = all(size == 1 or i - len(s) == 1 - rank for s in constants for i, size in enumerate(s))
        is_linear = node.op in _ARITHMETIC and list(node.args.values()).count(data) == 1
        if others or data is not last or rank < 2 or not (is_linear and is_per_channel):
            return None
        if node.op == "div" and (node.args["self"] is not data or node.args.get("rounding_mode")):
            return None
        calls[node.call] = first, node.output
    module = subject.model.get_submodule(name)
    if module._modules:
        return None
    shape = first.shape or ()

    def affine() -> tuple[Tensor, Tensor]:
        names, tensors = zip(*module.named_parameters(), *module.named_buffers(), strict=True)
        state = {key: tensor.double() for key, tensor in zip(names, on_one_device(*tensors), strict=True)}
        zeros = state[names[0]].new_zeros(1, shape[1], *[1] * (len(shape) - 2))
        shift, at_one = (torch.func.functional_call(module, state, (x,)).flatten() for x in (zeros, zeros + 1))
        return at_one - shift, shift

    return _Norm(name, module, list(calls.values()), nodes, affine)


def _stored(model: nn.Module, value: Value) -> Tensor:
    return model.get_parameter(value.name) if value.origin == "parameter" else model.get_buffer(value.name)


def _layers_before(subject: Subject, norm: _Norm, layer_of: dict[Node, Layer]) -> list[Layer] | str:
    """The layers that feed the norm, or why it cannot be folded into them."""
    written: dict[Layer, set[Node]] = defaultdict(set)
    for data, _ in norm.calls:
        chain = [data]
        while (node := chain[-1].producer) and node.op == "reshape" and node.inputs[0].shape == data.shape:
            chain.append(node.inputs[0])
        if node not in layer_of or not (node.op == "convolution" or is_affine(node)):
            return "no convolution or linear comes straight before it"
        rank, weight = len(data.shape or ()), layer_of[node].calls[0].parameters[0]
        if rank != len(weight.shape or ()):
            return "it normalises another axis than the layer's channels"
        readers = {user for value in chain for user in value.users} - {value.producer for value in chain}
        if not readers <= set(norm.nodes) or any(leaves_model(subject.graph, value) for value in chain):
            return "the layer's output has another reader"
        written[layer_of[node]].add(node)
    return _obstacle(subject, written) or list(written)


def _linears_after(subject: Subject, norm: _Norm, layer_of: dict[Node, Layer]) -> list[Layer]:
    read: dict[Layer, set[Node]] = defaultdict(set)
    pending = [result for _, result in norm.calls]
    while pending:
        value = pending.pop()
        if leaves_model(subject.graph, value):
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


def _obstacle(subject: Subject, layers: dict[Layer, set[Node]]) -> str | None:
    for layer, nodes in layers.items():
        if len(nodes) < len(layer.calls):
            return "the layer has a second call without the norm"
        if obstacle := weight_obstacle(subject, layer):
            return obstacle.replace("its", "the layer's", 1).replace(
                "it is", "the layer is", obstacle.startswith("it ")
            )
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


def _nodes_under_children(subject: Subject) -> dict[str, list[Node]]:
    found = defaultdict(list)
    for node in subject.graph:
        scope = node.scope
        while scope:
            scope = scope.rpartition(".")[0]
            found[scope].append(node)
    return found


def _remainder(norm: _Norm, own: list[Node], under: list[Node]) -> nn.Module | None:
    """What is left of the module without its norm: its children in a row. None if it is more than that."""
    if len(own) > len(norm.nodes) or not (set(norm.module._parameters) <= {"weight", "bias"} or not under):
        return None
    children = OrderedDict(norm.module.named_children())
    keys = list(children)
    # Each child must read only what the one before it made, or else the module is no plain sequence.
    position, ready = 0, set()
    for node in sorted([*own, *under], key=lambda node: node.index):
        if node.scope == norm.name:
            position, ready = -1, set(node.outputs)
            continue
        child = keys.index(node.scope[len(norm.name) + 1 :].partition(".")[0])
        if child < position or not ready:
            return None
        if child > position:
            position, ready = child, {max(ready, key=lambda value: value.producer.index if value.producer else -1)}
        if any(value.producer and value not in ready for value in node.inputs):
            return None
        ready.update(node.outputs)
    ran = {node.scope[len(norm.name) + 1 :].partition(".")[0] for node in under}
    if not all(key in ran or _changes_nothing(child) for key, child in children.items()):
        return None
    return nn.Sequential(children) if children else nn.Identity()


def _changes_nothing(module: nn.Module) -> bool:
    return isinstance(module, nn.Identity | nn.modules.dropout._DropoutNd)


def _pass_through(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input.clone()
