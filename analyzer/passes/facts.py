"""Runs every pass, and holds their results beside the graph."""

from dataclasses import dataclass
from typing import Any

from ..ir import ops
from ..ir.graph import Graph, Node
from ..ir.search import upstream
from .attention import Attention, find_attention
from .blind_spots import find_blind_spots
from .boundary import boundary_roles
from .evidence import Link, evidence
from .flow import Flow, trace_flow
from .layers import Layer, find_layers, find_ties, structural_roles
from .off_stream import find_heads, find_selectors
from .outline import outline
from .products import Product, find_products
from .proposals import find_proposal_heads
from .pyramid import find_pyramid
from .ranges.interval import UNIT, Interval, hull
from .ranges.propagate import Ranges, find_ranges
from .residual import find_choosing_layers, find_stream_writers
from .routers import find_mixtures, with_all_experts
from .shortcuts import find_shortcuts
from .siblings import find_shared_inputs
from .towers import find_towers
from .unseen import Unseen, find_unseen

ROLES = (
    "first", "last", "shortcut", "depthwise", "fpn", "rpn", "router", "expert_gate", "expert",
    "embedding", "tied", "tower", "direct", "unused", "decoding", "head", "selector", "latent",
)  # fmt: skip


@dataclass(frozen=True, repr=False)
class Facts:
    graph: Graph
    flow: Flow
    ranges: Ranges
    layers: dict[str, Layer]
    roles: dict[str, list[str]]  # by layer
    products: dict[str, Product]
    attention: list[Attention]
    shared_inputs: list[list[str]]
    ties: dict[str, list[str]]  # layer -> the others that share its weight
    towers: dict[str, str]  # layer -> the one input that reaches it
    inferred: dict[str, str]  # expert layer that never ran -> the sibling that stands in for it
    stream_writers: set[Node]  # calls of layers whose result is added to a residual stream
    choosing_layers: set[Node]  # those that read rows which the model has picked
    unseen: Unseen
    warnings: list[str]

    def with_role(self, role: str) -> list[str]:
        return [name for name, roles in self.roles.items() if role in roles]

    def input_range(self, layer: str) -> Interval:
        """What a layer can read, over all of its calls."""
        return hull(self.ranges[call.data] for call in self._seen(layer).calls)

    def input_ops(self, layer: str) -> set[str | None]:
        """The ops that make a layer's inputs, before any reshaping or slicing. None stands for a model input."""
        sources = (list(upstream(call.data, ops.moved_from))[-1] for call in self._seen(layer).calls)
        return {source.producer.op if source.producer else None for source in sources}

    def operand_ranges(self, product: str) -> tuple[Interval, Interval]:
        calls = self.products[product].calls
        # Attention dropout that stays on scales the probabilities up.
        probabilities = Interval(0.0) if calls[0][0].args.get("dropout_p") else UNIT
        left = hull(self.ranges[value] if value else probabilities for _, value, _ in calls)
        return left, hull(self.ranges[value] for _, _, value in calls)

    def evidence(self, layer: str) -> list[Link]:
        """The ops that lead to a layer's input, for the call whose input can go lowest."""
        call = min(self._seen(layer).calls, key=lambda call: self.ranges[call.data].low)
        return evidence(call.data, self.flow, self.ranges)

    def outline(self) -> list[Any]:
        """The layers' names in order, with each side branch as a nested list."""
        return outline(self.graph, self.flow, self.layers)

    def _seen(self, layer: str) -> Layer:
        return self.layers[self.inferred.get(layer, layer)]

    def __repr__(self) -> str:
        return f"<Facts about {len(self.layers)} layers and {len(self.products)} activation products>"

    def _repr_html_(self) -> str:
        from ..draw.notebook import layers_html

        calls = {name: [call.node for call in layer.calls] for name, layer in self.layers.items()}
        return layers_html(self.graph, calls, self.roles, lambda value: self.ranges[value].single_sided)


def analyze(graph: Graph) -> Facts:
    """Find the layers of a captured model, their roles and their input ranges."""
    flow = trace_flow(graph)
    ran = find_layers(graph, flow)
    mixtures = find_mixtures(graph, flow, ran)
    unseen = find_unseen(graph, ran, mixtures.roles["router"], mixtures.roles["expert"])
    ranges = find_ranges(graph, unseen.changed)
    products = find_products(graph, flow)
    if graph.state and graph.state.later_call:
        _cover_later_call(ranges, ran, products, analyze(graph.state.later_call))
    layers = with_all_experts(ran, mixtures.counterparts)
    inferred = mixtures.stand_ins(ran)
    ties = find_ties(layers)
    towers = find_towers(graph, flow, ran)
    towers |= {name: towers[sibling] for name, sibling in inferred.items() if sibling in towers}

    attention = find_attention(flow, ran, products)
    boundary = boundary_roles(graph, flow, ran)
    pyramid = find_pyramid(graph, flow, {call.node for name in boundary["last"] for call in ran[name].calls})
    nodes = {
        "fpn": pyramid,
        "rpn": find_proposal_heads(graph, flow, pyramid),
        "shortcut": find_shortcuts(graph, flow) - pyramid,
    }
    members = {
        **{
            role: {name for name, layer in ran.items() if any(call.node in found for call in layer.calls)}
            for role, found in nodes.items()
        },
        **structural_roles(graph, ran),
        **boundary,
        **mixtures.roles,
        "tied": set(ties),
        "tower": set(towers),
        "latent": {name for each in attention for name in each.latent_layers},
    }
    # A choice that is acted on in Python leaves no edge to the experts that follow it.
    members["last"] -= mixtures.roles["router"]
    members["head"] = find_heads(graph, flow, ran) - members["last"] - members["unused"] - members["router"]
    members["selector"] = find_selectors(graph, ran, members["last"]) - members["router"] - members["rpn"]
    present = [role for role in ROLES if members.get(role)]
    return Facts(
        graph=graph,
        flow=flow,
        ranges=ranges,
        layers=layers,
        roles={name: [role for role in present if inferred.get(name, name) in members[role]] for name in layers},
        products=products,
        attention=attention,
        shared_inputs=mixtures.share_alike(find_shared_inputs(ran), layers),
        ties=ties,
        towers=towers,
        inferred=inferred,
        stream_writers=find_stream_writers(graph, flow),
        choosing_layers=find_choosing_layers(graph, flow),
        unseen=unseen,
        warnings=find_blind_spots(graph, flow, layers, ranges),
    )


def _cover_later_call(ranges: Ranges, layers: dict[str, Layer], products: dict[str, Product], later: Facts) -> None:
    """Widens what each layer and product reads, by what it reads on the model's next call."""
    for name in layers.keys() & later.layers.keys():
        for call in layers[name].calls:
            ranges.proved[call.data] = ranges[call.data] | later.input_range(name)
    for name in products.keys() & later.products.keys():
        for _, *operands in products[name].calls:
            for value, proved in zip(operands, later.operand_ranges(name), strict=True):
                if value:
                    ranges.proved[value] = ranges[value] | proved
