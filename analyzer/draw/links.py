"""Joins the chosen boxes by the data that flows between them, and adds a box wherever two flows meet."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from itertools import groupby

from ..ir import ops
from ..ir.graph import Graph, Node, Value
from .boxes import PORT, Arrival, Box, Links, Picture, op_path

_MAX_OPS_ON_AN_EDGE = 4

# What made a tensor: boxes, or a node where flows met that has no box yet.
Source = Box | Node
Taps = Mapping[tuple[Node, Value], Box]  # what a tensor passes through just before a node reads it


def connect(graph: Graph, chosen: Iterable[Box], name_merges: bool = True) -> Picture:
    inputs = {value: Box((f"/{value.name}",), style=PORT, form="pill", key=value) for value in graph.inputs}
    at: dict[Node, list[Box]] = defaultdict(list)
    for box in chosen:
        for node in box.nodes:
            at[node].append(box)

    sources: dict[Value, tuple[Source, ...]] = {value: (box,) for value, box in inputs.items()}
    through: dict[Value, tuple[str, ...]] = {}
    reads: dict[Node, list[Value]] = {}  # of every node that is drawn
    for node in graph.nodes:
        operands = [value for value in node.inputs if value in sources]
        if node in at or (node.outputs and len({source for value in operands for source in sources[value]}) > 1):
            reads[node] = operands
            sources.update(dict.fromkeys(node.outputs, tuple(at.get(node, (node,)))))
        elif operands:
            passed = max((through.get(value, ()) for value in operands), key=len)
            passed = passed if node.op in ops.MOVES else (*passed, node.op)[-_MAX_OPS_ON_AN_EDGE:]
            for value in node.outputs:
                sources[value], through[value] = sources[operands[0]], passed

    for nodes in _merges(reads, sources, at):
        box = _merge_box(nodes, name_merges)
        at.update({node: [box] for node in nodes})

    output = Box(("/output",), style=PORT, form="pill", key="output")
    readers = [(box, values) for node, values in reads.items() for box in at[node]]
    readers.append((output, [value for value in graph.outputs if value in sources]))
    links: Links = defaultdict(list)
    for target, values in readers:
        for value in values:
            for source in sources[value]:
                box = at[source][0] if isinstance(source, Node) else source
                if box is not target or box.form == "card":  # a layer may read its own last result
                    links[box, target].append(Arrival(value, through.get(value, ())))
    # An edge from each block's cache to the output would cross the whole picture.
    going_on = {source for source, target in links if target is not output}
    returned = [source for source, target in links if target is output][1:]
    for box in going_on.intersection(returned):
        del links[box, output]
    read = {source for source, _ in links}
    boxes = [*(box for box in inputs.values() if box in read), *dict.fromkeys(box for box, _ in readers)]
    return Picture(boxes, dict(links), frozenset(going_on.intersection(returned)))


def tapped(picture: Picture, taps: Taps) -> Picture:
    """With the taps on the links. Readers that share a tap and a source share its box."""
    placed: dict[tuple[Box, Box], Box] = {}
    before: dict[Box, list[Box]] = defaultdict(list)
    links: Links = defaultdict(list)
    for (source, target), arrivals in picture.links.items():
        for arrival in arrivals:
            tap = next((taps[node, arrival.value] for node in target.nodes if (node, arrival.value) in taps), None)
            if tap is None:
                links[source, target].append(arrival)
                continue
            if (tap, source) not in placed:
                placed[tap, source] = replace(tap, path=(*target.path[:-1], *tap.path))
                before[target].append(placed[tap, source])
            links[source, placed[tap, source]].append(arrival)
            links[placed[tap, source], target].append(arrival._replace(through=()))
    return replace(picture, boxes=[each for box in picture.boxes for each in (*before[box], box)], links=dict(links))


def with_inputs_named(picture: Picture) -> Picture:
    """An input such as a mask keeps one edge. Its later readers name it instead, if other edges lead to them."""
    fed = {target for source, target in picture.links if source.style is not PORT}
    linked: set[Box] = set()
    links: Links = {}
    unlinked: dict[Box, list[Box]] = defaultdict(list)
    for (source, target), arrivals in picture.links.items():
        if source.style is PORT and source in linked and target in fed and target.form != "dot":
            unlinked[target].append(source)
        else:
            links[source, target] = arrivals
            linked.add(source)
    return replace(picture, links=links, unlinked=dict(unlinked))


def _merges(
    reads: dict[Node, list[Value]], sources: dict[Value, tuple[Source, ...]], at: dict[Node, list[Box]]
) -> Iterable[list[Node]]:
    """Merges that feed one another in one module, with no box run in between, make one box.

    It is known by the box that ran before it, so a loop over shared layers is drawn once.
    """
    found: dict[Hashable, list[Node]] = defaultdict(list)
    before = None
    for scope, run in groupby(reads, lambda node: None if node in at else node.scope):
        if scope is None:
            before = at[list(run)[-1]][0]
            continue
        group: dict[Source, list[Node]] = {}
        for node in run:
            joined = {id(group[s]): group[s] for value in reads[node] for s in sources[value] if s in group}
            largest, *others = sorted(joined.values(), key=len, reverse=True) or [[]]
            added = [node, *(member for other in others for member in other)]
            largest += added
            group.update(dict.fromkeys(added, largest))
        for position, nodes in enumerate({id(nodes): nodes for nodes in group.values()}.values()):
            found[before, scope, position] += nodes
    return found.values()


def _merge_box(nodes: list[Node], named: bool) -> Box:
    nodes = sorted(nodes, key=lambda node: node.index)
    counts = Counter(node.op.rpartition("::")[2] for node in nodes)
    # The rarer ops say more of a long computation: nms, and not mul.
    telling = sorted(counts, key=lambda op: (op in ops.MOVES or op in ("add", "sub", "mul", "div"), counts[op]))
    title = ", ".join(counts) if len(counts) <= 3 else f"{', '.join(telling[:2])} and {len(counts) - 2} more"
    tooltip = (", ".join(counts), nodes[0].source)
    return Box(op_path(nodes[0].scope, title), tuple(nodes), form="pill" if named else "dot", tooltip=tooltip)
