"""Feature pyramids: maps at several resolutions, in which each coarse map is enlarged and joins a finer one."""

from heapq import heappop, heappush
from itertools import permutations

from ..ir import ops
from ..ir.graph import Graph, Node, Value
from ..ir.search import reaches, search, upstream
from .flow import Flow


def find_pyramid(graph: Graph, flow: Flow, last: set[Node]) -> set[Node]:
    """The convolutions of a pyramid. `last` has the calls of the model's last layers."""
    return _joined_by_adding(graph, flow) | _joined_by_concatenation(graph, flow, last)


def _joined_by_adding(graph: Graph, flow: Flow) -> set[Node]:
    """The lateral and output convolutions around each `lateral(fine) + resize(coarse)`."""
    found: set[Node] = set()
    for resize in graph.find(*ops.RESIZES):
        for merge in _next(resize, flow):
            if merge.op != "add":
                continue
            for fine, coarse in permutations(flow.activations(merge), 2):
                lateral, top = origin(fine, flow), origin(coarse, flow)
                resized = resize.output in _chain(coarse, flow)
                if resized and lateral and top and _is_top_down(lateral, top, flow) and _is_native(fine, lateral, flow):
                    readers = _next(merge, flow) + (_next(top, flow) if flow.is_layer(top) else [])
                    found.update(node for node in (lateral, top, *readers) if _is_conv(node, flow))
    return found


def _joined_by_concatenation(graph: Graph, flow: Flow, last: set[Node]) -> set[Node]:
    """The block after each `cat(resize(coarse), fine)`, and after each later `cat` of the levels that those make."""
    found: set[Node] = set()
    levels: set[Value] = set()
    if not graph.find(*ops.RESIZES):
        return found
    for join in graph.find("cat"):
        parts = flow.activations(join)
        maps = [_earlier_forms(part, flow, 2) for part in parts]  # a separable convolution is two
        coarse = [_before_enlarging(part, flow) for part in parts]
        is_top_down = any(coarse) and not all(coarse) and _has_own_exit(coarse, join, graph, flow)
        sources = {next((value for value in each if value in levels), None) for each in maps}
        is_bottom_up = len(sources) > 1 and None not in sources
        if not (is_top_down or is_bottom_up):
            continue
        block, level = _block_after(join, flow, last)
        if block:
            feeders = [origin(part, flow) for part in parts if _has_one_reader(part, flow)]
            found.update(node for node in (*feeders, *block) if node and _is_conv(node, flow))
            levels.update([level], *coarse)
    return found


def _earlier_forms(value: Value, flow: Flow, convolutions: int) -> list[Value]:
    """The value and what it was before, back through at most so many convolutions."""
    chain = _chain(value, flow)
    layer = chain[-1].producer
    if convolutions and layer and _is_conv(layer, flow):
        chain += _earlier_forms(flow.calls[layer][0].data, flow, convolutions - 1)
    return chain


def _before_enlarging(part: Value, flow: Flow) -> list[Value]:
    """The forms that an enlarged map had at its own resolution. There are none if it was not enlarged."""
    resize = next((step.producer for step in _chain(part, flow) if step.producer and _enlarges(step.producer)), None)
    if resize is None:
        return []
    small = resize.inputs[0]
    forms = _earlier_forms(small, flow, 1)
    return [value for value in forms if (value.shape or ())[2:] == (small.shape or ())[2:]]


def _has_own_exit(coarse: list[list[Value]], join: Node, graph: Graph, flow: Flow) -> bool:
    """Whether a coarse map reaches an output without being enlarged. In a U-Net none does."""

    def is_enlarged(node: Node) -> bool:
        return node is join or _enlarges(node) or (flow.is_layer(node) and flow.calls[node][0].kind == "conv_transpose")

    values = [value for forms in coarse for value in forms]
    values += [value for node in search(values, stop=is_enlarged) if not is_enlarged(node) for value in node.outputs]
    return not set(graph.outputs).isdisjoint(values)


def _block_after(join: Node, flow: Flow, last: set[Node]) -> tuple[list[Node], Value]:
    """The layers that turn a join into a level, and that level: the last tensor that all paths from the join cross."""
    block: list[Node] = []
    level = join.output
    inside, layers = {level}, []
    waiting = sorted((user.index, user) for user in level.users)
    while waiting:
        _, node = heappop(waiting)
        if node in last or _enlarges(node) or not inside.issuperset(flow.activations(node)):
            break
        inside.update(node.outputs)
        layers += [node] if flow.is_layer(node) else []
        if not waiting and len(node.outputs) == 1:
            block, level = list(layers), node.output
        for user in node.successors:
            if (user.index, user) not in waiting:
                heappush(waiting, (user.index, user))
    return block, level


def _has_one_reader(part: Value, flow: Flow) -> bool:
    """Whether the layer behind this part of a join works for the join alone."""
    chain = _chain(part, flow)
    own = {value.producer for value in chain}
    return len({user for value in chain for user in value.users} - own) == 1


def _enlarges(node: Node) -> bool:
    return node.op in ops.RESIZES and node.output.numel > node.inputs[0].numel


def _chain(value: Value, flow: Flow) -> list[Value]:
    """Back to the last layer or merge. A scripted resize has one branch per rank, and any of them will do."""
    return list(upstream(value, lambda node: node.inputs[0] if _is_branch(node) else flow.sole_activation(node)))


def _is_branch(node: Node) -> bool:
    return node.op == ops.EITHER and bool(node.inputs)


def origin(value: Value, flow: Flow) -> Node | None:
    """The layer or merge that a value last came from."""
    return _chain(value, flow)[-1].producer


def _next(node: Node, flow: Flow) -> list[Node]:
    """The layers and merges that a node's result meets first, at its own resolution."""
    return search(
        node,
        target=lambda after: flow.sole_activation(after) is None and not _is_branch(after),
        stop=lambda after: after.op in ops.RESIZES,
        first_match=True,
    )


def _is_conv(node: Node, flow: Flow) -> bool:
    return flow.is_layer(node) and flow.calls[node][0].kind == "conv"


def _is_native(fine: Value, lateral: Node, flow: Flow) -> bool:
    """False if the fine branch is enlarged too, as in a residual block that resizes on both branches."""
    steps = (value.producer for end in (fine, flow.calls[lateral][0].data) for value in _chain(end, flow))
    return not any(node and _enlarges(node) for node in steps)


def _is_top_down(lateral: Node, top: Node, flow: Flow) -> bool:
    """False for a plain skip connection, and for a residual block whose deeper branch is the fine one."""
    if not _is_conv(lateral, flow) or reaches(lateral, top):
        return False
    coarse = flow.calls[top][0].data if flow.is_layer(top) else top.output
    source = _chain(coarse, flow)[-1]
    return lateral not in search(source, stop=lambda node: node.index >= lateral.index)
