"""Products of two activations, such as the two in attention."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ..ir import ops
from ..ir.graph import Graph, Node, Value
from ..ir.search import search, upstream
from .flow import Flow

_MAX_OPS_TO_SOFTMAX = 40  # scaling, masks, position biases and soft caps lie in between


@dataclass(frozen=True, eq=False)
class Product:
    """The `ordinal`-th `op` in one call of `module`. Fused attention makes two products."""

    name: str
    role: str  # "scores" feeds a softmax, "context" reads one; or "other"
    module: str
    op: str
    ordinal: int
    # One (node, left, right) per call. Left is None for the probabilities inside fused attention.
    calls: tuple[tuple[Node, Value | None, Value], ...]
    macs: int


def find_products(graph: Graph, flow: Flow) -> dict[str, Product]:
    counts: Counter[tuple[int, str]] = Counter()
    sites = defaultdict(list)
    for node in graph.nodes:
        if node.op in ops.PRODUCTS or node.op in ("einsum", ops.ATTENTION) or node.declared:
            ordinal = counts[node.call, node.op]
            counts[node.call, node.op] += 1
            for part, left, right, macs in () if flow.is_layer(node) else _parts(node, flow):
                sites[node.scope, node.op, ordinal, part].append((node, left, right, macs))
    products = {}
    for (module, op, ordinal, part), uses in sites.items():
        name = f"{module}/{op.replace(ops.ATTENTION, 'attention')}_{ordinal}{part and '.'}{part}"
        role = part or _role(uses[0][0], flow)
        calls = tuple(use[:3] for use in uses)
        products[name] = Product(name, role, module, op, ordinal, calls, sum(use[3] for use in uses))
    return products


def _parts(node: Node, flow: Flow) -> Iterator[tuple[str, Value | None, Value, int]]:
    if node.declared:
        operands = flow.activations(node)
        if node.declared.kind == "matmul" and len(operands) > 1:
            yield "", operands[0], operands[1], node.output.numel * (operands[0].shape or (0,))[-1]
    elif node.op == ops.ATTENTION:
        query, key, value = node.args["query"], node.args["key"], node.args["value"]
        keys = key.shape[-2] if key.shape else 0
        yield "scores", query, key, query.numel * keys
        yield "context", None, value, node.output.numel * keys
    elif len(pair := [factor for factor in ops.factors(node) if factor.value in flow.depth]) > 1:
        shape = pair[0].value.shape
        width = math.prod(shape[axis] for axis in pair[0].summed) if shape else 0
        yield "", pair[0].value, pair[1].value, node.output.numel * width


def _role(node: Node, flow: Flow) -> str:
    def moved(step: Node) -> Value | None:
        return ops.first_operand(step) if step.op in ops.MOVES or step.op == "mul" else None

    producers = (value.producer for operand in node.inputs for value in upstream(operand, moved))
    if any(producer and producer.op == "softmax" for producer in producers):
        return "context"

    def ends(step: Node) -> bool:
        return flow.is_layer(step) or bool(ops.factors(step)) or step.index > node.index + _MAX_OPS_TO_SOFTMAX

    return "scores" if search(node, target=lambda step: step.op == "softmax", stop=ends) else "other"
