"""Where the graph can be cut, so that one piece runs alone.

A block is one call of a module. The code around the blocks, such as what makes masks and positions, is the glue.
A block can run once the glue has been run again on what the earlier blocks returned, and left in their arguments.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..ir import ops
from ..ir.graph import Graph, Node, Value
from .flow import Flow

_MAX_BLOCKS = 400  # the glue runs again for each block, so its cost grows with the square of their number
_MAX_DEPTH = 4  # in layers: that of one transformer block. A deeper module is cut further.
_MAX_RESIDUAL_DEPTH = 16  # a cut inside a residual branch keeps more activations, so it needs more cause


@dataclass(frozen=True, eq=False)
class Block:
    index: int
    module: str  # "" if the model cannot be cut
    macs: int  # on the example, with those of the glue before it
    parameters: frozenset[Value]  # all that its own ops read
    needed_until: tuple[int, ...]  # for each tensor that it returns, the last block that needs it
    result_size: int = 0  # the elements of those tensors, on the example


@dataclass(frozen=True)
class Cuts:
    blocks: list[Block]  # in the order in which they run
    glue_parameters: frozenset[Value]
    entangled: tuple[str, ...] = ()  # modules that stay whole, as their parts pass on what the driver cannot follow
    inputs: frozenset[str] = frozenset()  # the example's, by name

    def keeping_all(self) -> "Cuts":
        """The same, with every result needed until the end."""
        last = len(self.blocks) - 1
        blocks = [replace(each, needed_until=(last,) * len(each.needed_until)) for each in self.blocks]
        return replace(self, blocks=blocks)


def uncut() -> Cuts:
    """The whole model as one block."""
    return Cuts([Block(0, "", 1, frozenset(), ())], frozenset())


def find_blocks(graph: Graph, flow: Flow) -> Cuts:
    """The graph must come from the eager front end, captured `for_blocks`."""
    tree = _CallTree(graph, flow)
    calls = tree.pieces(1, is_root=True) if tree.nodes[1] else []
    entangled = tuple(graph.calls[call].module for call in calls or [1] if call in tree.entangled)
    if not 2 <= len(calls) <= _MAX_BLOCKS:
        return replace(uncut(), entangled=entangled)

    ends = [tree.nodes[call][-1].index for call in calls]
    stage = {node: min(bisect_left(ends, node.index), len(calls) - 1) for node in graph.nodes}
    inside = {node for call in calls for node in tree.nodes[call]}
    left = {value for call in calls for value in graph.calls[call].left}
    returned = {value for call in calls for value in graph.calls[call].returned}
    needed = _needed_until(graph, stage, inside, left - returned, len(calls) - 1)
    macs: Counter[int] = Counter()
    for node, uses in flow.calls.items():
        macs[stage[node]] += sum(use.macs for use in uses)
    blocks = [
        Block(
            index=index,
            module=graph.calls[call].module,
            macs=macs[index],
            parameters=_parameters(tree.nodes[call]),
            # What the graph does not know may be a number that the glue reads, so it stays.
            needed_until=tuple(needed[value] if value else len(calls) - 1 for value in graph.calls[call].returned),
            result_size=sum(value.numel for value in graph.calls[call].returned if value),
        )
        for index, call in enumerate(calls)
    ]
    glue = _parameters([node for node in graph.nodes if node not in inside])
    return Cuts(blocks, glue, entangled, frozenset(value.name for value in graph.inputs))


def _parameters(nodes: list[Node]) -> frozenset[Value]:
    return frozenset(value for node in nodes for value in node.inputs if value.origin == "parameter")


def _needed_until(
    graph: Graph, stage: dict[Node, int], inside: set[Node], left: set[Value], last: int
) -> dict[Value, int]:
    """The glue runs again for every block, so a value is needed for as long as what the glue makes from it.

    What a block has `left` in its arguments may be the very tensor that it was given, as after `atleast_2d`.
    """
    needed: dict[Value, int] = defaultdict(int, dict.fromkeys(graph.outputs, last))
    for node in reversed(graph.nodes):
        until = stage[node]
        if node not in inside or not left.isdisjoint(node.outputs):
            until = last if node.op == ops.ESCAPE else max([until, *(needed[value] for value in node.outputs)])
        for value in node.inputs:
            needed[value] = max(needed[value], until)
    return needed


class _CallTree:
    def __init__(self, graph: Graph, flow: Flow) -> None:
        self.graph, self.flow = graph, flow
        self.entangled: set[int] = set()
        self.nodes: dict[int, list[Node]] = defaultdict(list)  # of a call and of all that it calls
        for node in graph.nodes:
            for call in self._lineage(node.call):
                self.nodes[call].append(node)
        self.children: dict[int, list[int]] = defaultdict(list)  # those that hold layers
        for call in sorted({call for node in flow.calls for call in self._lineage(node.call)}):
            self.children[graph.calls[call].parent].append(call)

    def pieces(self, call: int, is_root: bool = False) -> list[int]:
        """The blocks that a call is cut into, which may be itself alone. Empty if it cannot even be a block."""
        if self._should_open(call, is_root):
            parts = [self.pieces(child) for child in self.children[call]]
            if parts and all(parts):
                return [piece for part in parts for piece in part]
            self.entangled.add(call)
        return [] if self._leaks(call) else [call]

    def _lineage(self, call: int) -> Iterator[int]:
        while call:
            yield call
            call = self.graph.calls[call].parent

    def _should_open(self, call: int, is_root: bool) -> bool:
        modules = [self.graph.calls[child].module for child in self.children[call]]
        if not modules or len(set(modules)) < len(modules):  # a loop may run another number of times on other data
            return False
        in_children = {node for child in self.children[call] for node in self.nodes[child]}
        own = [node for node in self.nodes[call] if node not in in_children]
        if self._branches_on_layers(own, before=self.nodes[self.children[call][-1]][0]):
            return False
        is_residual = not is_root and self._is_residual(call, own)
        return self._depth(call) > (_MAX_RESIDUAL_DEPTH if is_residual else _MAX_DEPTH)

    def _branches_on_layers(self, own: list[Node], before: Node) -> bool:
        """Whether Python looks at a layer's result, and so may choose what runs next, as among experts."""
        escapes = (node for node in own if node.op == ops.ESCAPE and node.index < before.index)
        return any(self.flow.depth.get(value, 0) > 0 for node in escapes for value in node.inputs)

    def _is_residual(self, call: int, own: list[Node]) -> bool:
        """Whether the call's input reaches its result past all of its children."""
        start = self.nodes[call][0].index
        carried: set[Value] = set()
        for node in own:
            activations = self.flow.activations(node)
            if any(each in carried or not each.producer or each.producer.index < start for each in activations):
                carried.update(node.outputs)
        return not carried.isdisjoint(self.graph.calls[call].returned)

    def _depth(self, call: int) -> int:
        depths: dict[Value, int] = {}
        for node in self.nodes[call]:
            depth = max((depths.get(value, 0) for value in node.inputs), default=0) + self.flow.is_layer(node)
            depths.update(dict.fromkeys(node.outputs, depth))
        return max(depths.values(), default=0)

    def _leaks(self, call: int) -> bool:
        """Whether something that it computes gets out in a way that the driver cannot follow, as through a hook."""
        inside, record = set(self.nodes[call]), self.graph.calls[call]
        handed_on = {*record.left, *record.returned}
        outputs = set(self.graph.outputs)
        return any(
            value not in handed_on and (value in outputs or not inside.issuperset(value.users))
            for node in inside
            for value in node.outputs
        )
