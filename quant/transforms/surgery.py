"""What several transforms ask of the graph, and do to modules."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby

from torch import Tensor, nn

from analyzer import Graph, Node, Value
from analyzer.ir import ops
from analyzer.ir.search import upstream
from analyzer.passes.flow import Call
from analyzer.passes.layers import Layer

from .core import Subject

UNSEEN = "a branch, a loop or a later call that the example did not run may use it too"
_HOOKS = [name for name in vars(nn.Module()) if "hook" in name and "state_dict" not in name]


def nodes_by_scope(graph: Graph) -> dict[str, list[Node]]:
    found = defaultdict(list)
    for node in graph:
        found[node.scope].append(node)
    return found


def weight_obstacle(subject: Subject, layer: Layer) -> str | None:
    """Why the layer's `weight` and `bias` cannot simply be replaced, if they cannot."""
    graph, module = subject.graph, subject.model.get_submodule(layer.module)
    nodes = {call.node for call in layer.calls}
    if any(node.declared for node in nodes):
        return "the layer is opaque"
    if layer.name != layer.module or any(node.scope != layer.module for node in nodes):
        return "the layer's weight is read directly, not by a module of its own"
    (weight,) = layer.weights.values()
    if len(graph.parameters[weight]) > 1 or layer.name in subject.facts.ties:
        return "the layer's weight is tied to another"
    if "weight" not in module._parameters or any(weight not in node.inputs for node in nodes):
        return "the layer's weight is computed before it is used"
    biases = {ops.bias_of(node) for node in nodes}
    own = f"{layer.module}.bias".lstrip(".") if module._parameters.get("bias") is not None else None
    if any((bias and bias.name) != own or (bias and len(graph.parameters[bias]) > 1) for bias in biases):
        return "the layer's bias is not a parameter of its own"
    if any(set(value.users) != nodes for value in (weight, *biases) if value):
        return "the layer's weight or bias is also used elsewhere"
    return UNSEEN if is_unseen(subject, [weight, *biases]) else None


def is_unseen(subject: Subject, values: Iterable[Value | None]) -> bool:
    """Whether code that the graph does not show can read or write any of these values."""
    return not subject.facts.unseen.used.isdisjoint(values)


def linear_obstacle(subject: Subject, layer: Layer, scopes: dict[str, list[Node]]) -> str | None:
    """Why the layer's module is more than a matrix product with a bias, if it is."""
    if obstacle := weight_obstacle(subject, layer):
        return obstacle
    module = subject.model.get_submodule(layer.module)
    if "forward" in vars(module):
        return "the layer's forward has been replaced already"
    products = {call.node for call in layer.calls}
    runs = [list(nodes) for _, nodes in groupby(scopes[layer.module], key=lambda node: node.call)]
    is_plain = len(runs) == len(products) and all(
        all(is_affine(node) if node in products else node.op == "reshape" for node in nodes)
        and (module_input(call).shape or ())[-1:] == tuple(layer.widths)
        and nodes[-1].output.shape == (*(module_input(call).shape or ())[:-1], layer.channels)
        for nodes, call in zip(runs, layer.calls, strict=True)
    )
    return None if is_plain and not module._modules else "the layer's module does more than one product"


def module_input(call: Call) -> Value:
    """What a plain linear's module was handed, before any reshape of its own."""
    *_, value = upstream(call.data, lambda node: ops.first_operand(node) if node.call == call.node.call else None)
    return value


def is_affine(node: Node) -> bool:
    return node.op == "linear" or (node.op == "addmm" and node.args["alpha"] == node.args["beta"] == 1)


def set_parameter(module: nn.Module, name: str, value: Tensor, like: Tensor) -> None:
    """A new parameter, so that whoever holds the old one still has it as it was."""
    setattr(module, name, nn.Parameter(value.to(like.dtype).contiguous(), like.requires_grad))


def on_one_device(*tensors: Tensor) -> Sequence[Tensor]:
    """A model without weights may still have its small tensors."""
    return [tensor.to("meta") for tensor in tensors] if any(tensor.is_meta for tensor in tensors) else tensors


def holders_of(model: nn.Module) -> dict[nn.Module | None, list[tuple[nn.Module, str]]]:
    """For each module, every parent that holds it and under which name."""
    found = defaultdict(list)
    for parent in model.modules():
        for key, child in parent._modules.items():
            found[child].append((parent, key))
    return found


def replace_module(old: nn.Module, new: nn.Module, holders: Iterable[tuple[nn.Module, str]]) -> None:
    new.training = old.training
    vars(new).update({name: vars(old)[name] for name in _HOOKS})
    for parent, key in holders:
        parent._modules[key] = new
