"""Attention: its two products, and the layers that make its keys and values."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ..ir.graph import Node, Value
from .flow import Flow
from .layers import Layer
from .products import Product


class Attention(NamedTuple):
    """The keys and the values are the right operands of its products."""

    scores: str
    context: str
    key_layers: frozenset[str]
    latent_layers: frozenset[str]  # they make keys and values from what another layer has compressed


def find_attention(flow: Flow, layers: dict[str, Layer], products: dict[str, Product]) -> list[Attention]:
    """One for each module that has one product of scores, and one of context."""
    names = {call.node: name for name, layer in layers.items() for call in layer.calls}
    by_module: dict[str, list[Product]] = defaultdict(list)
    for product in products.values():
        if product.role != "other":
            by_module[product.module].append(product)
    found = []
    for pair in by_module.values():
        if [product.role for product in pair] != ["scores", "context"]:
            continue
        keys, values = (_makers((right for *_, right in product.calls), flow, names) for product in pair)
        latent = [
            name
            for name in keys & values
            if keys & _makers((call.data for call in layers[name].calls), flow, names) - {name}
        ]
        found.append(Attention(pair[0].name, pair[1].name, keys, frozenset(latent)))
    return found


def _makers(values: Iterable[Value], flow: Flow, names: dict[Node, str]) -> frozenset[str]:
    """The nearest layers before these values. Sizes and positions do not count."""
    stack, seen, makers = list(values), set(), set()
    while stack:
        node = stack.pop().producer
        if node is None or node in seen:
            continue
        seen.add(node)
        if node in names:
            makers.add(names[node])
        else:
            stack += [value for value in flow.activations(node) if not value.is_integer]
    return frozenset(makers)
