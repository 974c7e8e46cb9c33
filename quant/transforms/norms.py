"""Finds batch norms by what they compute, and says what is left of a module without its norm."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from analyzer import Node, Value
from analyzer.ir import ops
from analyzer.ir.search import search

from .core import Subject
from .surgery import UNSEEN, is_unseen, on_one_device

_ARITHMETIC = ops.names("mul div add sub")
_STATISTICS = ("running_mean", "running_var")
_IDLE_IN_EVAL = (nn.Identity, nn.modules.dropout._DropoutNd)


@dataclass
class Norm:
    name: str
    module: nn.Module
    calls: list[tuple[Value, Value]]  # what each call reads and what it makes, before any activation
    nodes: list[Node]  # the ops that do it
    affine: Callable[[], tuple[Tensor, Tensor]]  # the scale and shift of each channel
    obstacle: str | None = None


class Copy(nn.Identity):
    def forward(self, input: Tensor) -> Tensor:
        return input.clone()


def find_norms(subject: Subject, scopes: dict[str, list[Node]]) -> Iterator[Norm]:
    activations = subject.facts.flow.depth  # weight standardisation also runs batch_norm, on a weight
    for name, nodes in scopes.items():
        if found := [node for node in nodes if node.op == "batch_norm" and node.output in activations]:
            yield _batch_norm(subject, name, found)
        elif frozen := _frozen_norm(subject, name, nodes):
            yield frozen


def remainder(norm: Norm, scopes: dict[str, list[Node]], copies: bool) -> nn.Module | None:
    """The module without its norm: its children in a row, such as an activation. None if it is more than that.

    With `copies`, it starts by copying its input, as the norm did.
    """
    if not norm.name or len(scopes[norm.name]) > len(norm.nodes) or not _takes_one_tensor(norm.module):
        return None
    children = OrderedDict(norm.module.named_children())
    values = [result for _, result in norm.calls]
    for key, child in children.items():
        inside = {node for name, _ in child.named_modules(prefix=f"{norm.name}.{key}") for node in scopes.get(name, ())}
        if not inside:
            if not isinstance(child, _IDLE_IN_EVAL):
                return None
            continue
        if not all(value.users and inside.issuperset(value.users) for value in values):
            return None
        values = [_last_within(inside, value) for value in values]
    if not children:
        return Copy() if copies else nn.Identity()
    return None if copies else nn.Sequential(children)


def _last_within(nodes: set[Node], value: Value) -> Value:
    reached = search(value, target=lambda node: node in nodes, stop=lambda node: node not in nodes)
    return max(reached, key=lambda node: node.index).output


def _takes_one_tensor(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _batch_norm(subject: Subject, name: str, nodes: list[Node]) -> Norm:
    module, args = subject.model.get_submodule(name), nodes[0].args
    operands = [args[key] for key in (*_STATISTICS, "weight", "bias")]

    def affine() -> tuple[Tensor, Tensor]:
        stored = [value and _stored(subject.model, value).double() for value in operands]
        defaults = stored[0], stored[1], torch.ones_like(stored[0]), torch.zeros_like(stored[0])
        mean, var, gain, beta = on_one_device(*(d if t is None else t for t, d in zip(stored, defaults, strict=True)))
        scale = gain / (var + args["eps"]).sqrt()
        return scale, beta - mean * scale

    norm = Norm(name, module, [(node.args["input"], node.output) for node in nodes], nodes, affine)
    if any(node.args["training"] or node.args["running_mean"] is None for node in nodes):
        norm.obstacle = "the norm has no running statistics"
    elif module.training:
        norm.obstacle = "the norm is in training mode; call model.eval() first"
    elif len({node.call for node in nodes}) < len(nodes) or len({node.args["running_mean"] for node in nodes}) > 1:
        norm.obstacle = "the norm's module runs more than one norm"
    elif any(value and value.origin not in ("parameter", "buffer") for value in operands):
        norm.obstacle = "the norm's statistics or scale are computed on each call"
    elif any(value and set(value.users) != set(nodes) for value in operands):
        norm.obstacle = "the norm's statistics or scale are also used elsewhere"
    elif is_unseen(subject, operands):
        norm.obstacle = UNSEEN
    return norm


def _frozen_norm(subject: Subject, name: str, nodes: list[Node]) -> Norm | None:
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
    if not name or module._modules or not _takes_one_tensor(module):
        return None
    shape = first.shape or ()

    def affine() -> tuple[Tensor, Tensor]:
        names, tensors = zip(*module.named_parameters(), *module.named_buffers(), strict=True)
        state = {key: tensor.double() for key, tensor in zip(names, on_one_device(*tensors), strict=True)}
        zeros = state[names[0]].new_zeros(1, shape[1], *[1] * (len(shape) - 2))
        shift, at_one = (torch.func.functional_call(module, state, (x,)).flatten() for x in (zeros, zeros + 1))
        return at_one - shift, shift

    stored = [value for node in nodes for value in node.inputs if value.producer is None and value not in flow.depth]
    return Norm(name, module, list(calls.values()), nodes, affine, UNSEEN if is_unseen(subject, stored) else None)


def _stored(model: nn.Module, value: Value) -> Tensor:
    return model.get_parameter(value.name) if value.origin == "parameter" else model.get_buffer(value.name)
