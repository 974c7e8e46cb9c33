"""Where a per-channel scale can move from one parameter into the layers after it, and change nothing."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from heapq import heappop, heappush
from typing import NamedTuple

from ..ir import ops
from ..ir.graph import Node, Value
from ..ir.search import upstream
from .channels import Channels, from_end, members, moved, stretched, without_axes
from .facts import Facts
from .flow import Call
from .layers import Layer

# Norm ops with a gain, and the axis that it lies on. Batch norm is not here: it is better folded.
_NORMS = {"layer_norm": -1, "rms_norm": -1, "group_norm": 1, "instance_norm": 1}
_HOMOGENEOUS = ops.names("relu leaky_relu neg abs") | ops.DROPOUTS  # f(x / s) = f(x) / s for s > 0
_SAME_VECTOR = ops.COPIES | ops.RESHAPES
_SAME_ROWS = ops.COPIES | ops.PERMUTES
_SAME_COLUMNS = _SAME_ROWS | ops.SPLITS | ops.names("cat select slice index index_select squeeze unsqueeze")


@dataclass(frozen=True)
class Scaling:
    """Divide the producer's channels by any positive scales, and multiply the consumers' columns by the same."""

    producer: str
    module: str  # that holds the producer's parameters
    width: int
    parameters: dict[str, int]  # the producer's, by name, each with its channel axis; the gain or weight is first
    offset: float  # the gain is `offset + parameter`
    consumers: dict[str, Channels]  # by layer, which channel each of its columns reads
    aligned: bool  # the producer's `weight` and `bias` meet each consumer's columns one to one
    cached: bool  # the scale also reaches a cache that the model returns


class _Producer(NamedTuple):
    name: str
    module: str
    parameter: Value
    axis: int
    offset: float
    outputs: dict[Node, int]  # each use, with the channel axis of its result


def find_scalings(facts: Facts) -> list[Scaling]:
    """Every producer with all of its consumers, in the order of the consumers. Needs no weights and no data."""
    finder = _Finder(facts)
    found = [scaling for producer in finder.producers() if (scaling := finder.follow(producer))]
    order = {name: index for index, name in enumerate(facts.layers)}
    found = [
        replace(scaling, consumers=dict(sorted(scaling.consumers.items(), key=lambda item: order[item[0]])))
        for scaling in _with_all_experts(found, facts)
    ]
    return sorted(found, key=lambda scaling: (order[next(iter(scaling.consumers))], scaling.producer))


class _Finder:
    def __init__(self, facts: Facts) -> None:
        self.graph, self.flow, self.layers = facts.graph, facts.flow, facts.layers
        self.outputs = set(self.graph.outputs)
        self.unseen = facts.unseen.used
        self.layer_of = {call: layer for layer in facts.layers.values() for call in layer.calls}

    def producers(self) -> Iterator[_Producer]:
        parents = {name.rpartition(".")[0] for name in self.graph.modules if name}
        for parameter, slots in self.graph.parameters.items():
            shape = parameter.shape or ()
            if parameter.numel in shape and len(slots) == 1 and (gain := self._gain(parameter)):
                name = slots[0].layer if slots[0].module in parents else slots[0].module
                yield _Producer(name, slots[0].module, parameter, shape.index(parameter.numel), *gain)
        for layer in self.layers.values():
            if layer.kind == "linear" and layer.calls and (weight := self._matrix(layer, _SAME_ROWS)):
                nodes = [call.node for call in layer.calls]
                if len(weight.shape or ()) == 2 and all(map(self._ends_in_channels, nodes)):
                    axis = 1 - layer.summed_axes[0]
                    yield _Producer(layer.name, layer.module, weight, axis, 0.0, dict.fromkeys(nodes, -1))

    def follow(self, producer: _Producer) -> Scaling | None:
        """Carries a scale forward from the producer, until layers take it in or an op would not let it through."""
        width = (producer.parameter.shape or ())[producer.axis]
        carried: dict[Value, Channels] = {}
        queue: list[int] = []
        biases: dict[Value, set[Node]] = defaultdict(set)
        reads: dict[Layer, dict[Call, Channels]] = defaultdict(dict)
        fixed: set[Channels] = set()  # channels that must keep their scale
        cached: set[Channels] = set()

        def carry(value: Value, channels: Channels) -> None:
            carried[value] = channels
            if value in self.outputs:
                (cached if _is_cache(value) else fixed).add(channels)
            if value in self.unseen:
                fixed.add(channels)
            for user in value.users:
                heappush(queue, user.index)

        for node, axis in producer.outputs.items():
            if bias := ops.bias_of(node):
                if not (parameter := self._bias(bias, producer, width)):
                    return None
                biases[parameter].add(node)
            carry(node.output, Channels.along(axis, width))

        done = -1
        while queue:
            if (index := heappop(queue)) == done:
                continue
            node, done = self.graph.nodes[index], index
            passed: list[Value] = []
            if calls := self.flow.calls.get(node):
                data = calls[0].data
                if data in carried and (columns := _columns(calls, carried[data])):
                    passed = [data]
                    for call in calls:
                        reads[self.layer_of[call]][call] = columns
            elif parameter := self._added_bias(node, carried, producer, width):
                biases[parameter].add(node)
                passed = [value for value in node.inputs if value in carried]
                carry(node.output, carried[passed[0]])
            elif node not in producer.outputs and not node.declared and (step := _through(node, carried)):
                passed, results = step
                for value, channels in zip(node.outputs, results, strict=True):
                    carry(value, channels)
            fixed.update(carried[value] for value in node.inputs if value in carried and value not in passed)
            if any(channels.size == width for channels in fixed):
                return None

        if any(self._readers(bias, _SAME_VECTOR) != nodes for bias, nodes in biases.items()):
            return None
        if not (consumers := self._consumers(reads, fixed)):
            return None
        parameters = {producer.parameter.name: producer.axis}
        parameters |= {bias.name: (bias.shape or ()).index(width) for bias in biases}
        aligned = parameters.keys() <= {f"{producer.name}.weight", f"{producer.name}.bias"} and all(
            columns == Channels.along(-1, width) and self.layers[name].widths == [width]
            for name, columns in consumers.items()
        )
        in_cache = any(not members(a).isdisjoint(members(b)) for a in cached for b in set(consumers.values()))
        return Scaling(producer.name, producer.module, width, parameters, producer.offset, consumers, aligned, in_cache)

    def _consumers(self, reads: dict[Layer, dict[Call, Channels]], fixed: set[Channels]) -> dict[str, Channels]:
        """The layers that can take the scale in. One that cannot holds its channels fixed for the others too."""
        able = {}
        for layer, calls in reads.items():
            seen = set(calls.values())
            if len(calls) == len(layer.calls) and len(seen) == 1 and self._matrix(layer, _SAME_COLUMNS):
                able[layer.name] = seen.pop()
            fixed |= seen
        while fixed and able:
            held = members(fixed.pop())
            for name in [name for name, channels in able.items() if not held.isdisjoint(members(channels))]:
                fixed.add(able.pop(name))
        return able

    def _gain(self, parameter: Value) -> tuple[float, dict[Node, int]] | None:
        """The offset and the uses of a vector that does nothing but multiply activations."""
        offsets, uses = set(), {}
        pending = [(parameter, 0.0)]
        while pending:
            value, offset = pending.pop()
            shape = value.shape or ()
            if value in self.outputs or value in self.unseen or parameter.numel not in shape:
                return None
            for node in value.users:
                numbers = [arg for arg in node.args.values() if isinstance(arg, int | float)]
                if node.declared or not node.outputs or not node.output.shape:
                    return None
                if node.op in _NORMS and node.args["weight"] is value:
                    (uses[node],) = from_end([_NORMS[node.op]], node.output.shape)
                elif node.op == "mul" and node.output in self.flow.depth:
                    uses[node] = shape.index(parameter.numel) - len(shape)
                elif node.op in _SAME_VECTOR:
                    pending.append((node.output, offset))
                elif node.op == "add" and len(numbers) == 2 and node.args["alpha"] == 1:
                    pending.append((node.output, offset + numbers[0]))
                else:
                    return None
                if node in uses:
                    offsets.add(offset)
        return (offsets.pop(), uses) if len(offsets) == 1 and parameter.numel > 1 else None

    def _ends_in_channels(self, node: Node) -> bool:
        pair = ops.factors(node)
        is_product = node.op in ("linear", "addmm", "mm", "matmul") and len(pair) == 2
        return is_product and pair[0].value is self.flow.calls[node][0].data

    def _matrix(self, layer: Layer, through: frozenset[str]) -> Value | None:
        """The layer's weight, if nothing else uses it and it reaches each product unchanged."""
        weight, *others = layer.weights.values()
        if others or len(layer.summed_axes) != 1 or len(self.graph.parameters[weight]) > 1:
            return None
        return weight if self._readers(weight, through) == {call.node for call in layer.calls} else None

    def _readers(self, parameter: Value, through: frozenset[str]) -> set[Node] | None:
        readers, pending = set(), [parameter]
        while pending:
            if (value := pending.pop()) in self.outputs or value in self.unseen:
                return None
            for node in value.users:
                if node.op in through:
                    pending += node.outputs
                else:
                    readers.add(node)
        return readers

    def _bias(self, operand: Value, producer: _Producer, width: int) -> Value | None:
        """The producer's own parameter behind an operand that has one number for each channel."""
        *_, source = upstream(operand, lambda node: ops.first_operand(node) if node.op in _SAME_VECTOR else None)
        slots = self.graph.parameters.get(source, ())
        is_own = len(slots) == 1 and slots[0].module == producer.module and source is not producer.parameter
        return source if is_own and source.numel == width and width in (source.shape or ()) else None

    def _added_bias(self, node: Node, carried: dict[Value, Channels], producer: _Producer, width: int) -> Value | None:
        if node.op != "add" or len(node.inputs) != 2 or node.declared:
            return None
        data, operand = node.inputs if node.inputs[0] in carried else node.inputs[::-1]
        shape = operand.shape or ()
        if operand in self.flow.depth or width not in shape:
            return None
        axis = shape.index(width) - len(shape)
        return self._bias(operand, producer, width) if carried[data] == Channels.along(axis, width) else None


def _is_cache(output: Value) -> bool:
    """A cache starts empty and is appended to. The next step appends alike, so a scale in it does no harm."""
    *_, grown = upstream(output, lambda node: ops.first_operand(node) if node.op == "slice" else None)
    node = grown.producer
    return node is not None and node.op == "cat" and any(part.shape and not part.numel for part in node.inputs)


def _columns(calls: list[Call], channels: Channels) -> Channels | None:
    """The channel that each column of these layers reads, if the scale varies along no other axis."""
    for call in calls:
        stored, shape = call.parameters[0].shape, call.data.shape
        if call.kind not in ("linear", "experts") or call.node.declared or not (stored and shape):
            return None
        if list(call.node.args.values()).count(call.data) > 1 or not channels.axes <= {call.channel_axis}:
            return None
        if stored[call.summed_axes[0]] != shape[call.channel_axis]:
            return None
    if calls[0].channel_axis == -1:
        return channels
    return Channels(tuple(digit._replace(axis=-1) for digit in channels.digits), channels.first)


def _through(node: Node, carried: dict[Value, Channels]) -> tuple[list[Value], list[Channels]] | None:
    """The operands whose scale comes out of a node unchanged, and the channels of each output."""
    op, args = node.op, node.args
    if not node.outputs or node.output.is_integer or not node.output.shape:
        return None
    if op in ("add", "sub", "cat"):
        parts = [part for part in args["tensors"] if part.numel] if op == "cat" else [args["self"], args["other"]]
        same = {carried.get(part) if isinstance(part, Value) else None for part in parts}
        if len(same) != 1 or not (channels := same.pop()):
            return None
        is_across = op == "cat" and from_end([args["dim"]], node.output.shape)[0] in channels.axes
        return None if is_across else (parts, [channels])

    if op == ops.ATTENTION:
        source = args["value"]
    elif op in ("mul", "matmul", "bmm", "mm"):
        source = next(value for value in reversed(node.inputs) if value in carried)
    else:
        source = ops.first_operand(node)
    if source not in carried or not source.shape or list(args.values()).count(source) > 1:
        return None
    if op in ops.MOVES:
        results = [moved(node, source, carried[source], position) for position in range(len(node.outputs))]
    else:
        results = [_computed(node, source, carried[source])]
    known = [channels for channels in results if channels]
    return ([source], known) if len(known) == len(node.outputs) else None


def _computed(node: Node, source: Value, channels: Channels) -> Channels | None:
    op, args, before, after = node.op, node.args, source.shape or (), node.output.shape or ()
    if op in _HOMOGENEOUS or op == "mul" or (op == "div" and not args.get("rounding_mode")):
        return channels
    if op == "masked_fill":
        return channels if args["value"] == 0 else None
    if op in ("pad", "constant_pad_nd"):
        padded = {-1 - index // 2 for index, amount in enumerate(args["pad"]) if amount}
        return channels if not args["value"] and channels.axes.isdisjoint(padded) else None
    if op in ("mean", "sum") and args.get("dim"):
        axes = from_end(args["dim"], before)
        return without_axes(channels, [] if args["keepdim"] else axes) if channels.axes.isdisjoint(axes) else None
    if op == ops.ATTENTION and -2 not in channels.axes:
        # With grouped queries, each value head serves several.
        return stretched(channels, -3, after[-3] // before[-3]) if -3 in channels.axes else channels
    if op in ("matmul", "bmm", "mm") and all(len(value.shape or ()) > 1 for value in node.inputs):
        summed = next(factor.summed for factor in ops.factors(node) if factor.value is source)
        return channels if channels.axes.isdisjoint(summed) else None
    return None


def _with_all_experts(found: list[Scaling], facts: Facts) -> Iterator[Scaling]:
    """An expert that the example never reached is treated as the sibling that stands in for it."""
    alike = defaultdict(list)
    for name, sibling in facts.inferred.items():
        alike[sibling].append(name)
    for scaling in found:
        own = next(
            (n for n in scaling.consumers if n in alike and _in_same_expert(n, scaling.module, alike[n][0])), None
        )
        if own is None:
            more = {other: columns for name, columns in scaling.consumers.items() for other in alike.get(name, ())}
            yield replace(scaling, consumers=scaling.consumers | more)
            continue
        yield scaling
        for other in alike[own]:  # the producer is inside the expert, so each expert has a pair of its own
            old, new = _expert_paths(own, other)
            yield replace(
                scaling,
                producer=scaling.producer.replace(old, new, 1),
                module=f"{scaling.module}.".replace(old, new, 1)[:-1],
                parameters={name.replace(old, new, 1): axis for name, axis in scaling.parameters.items()},
                consumers={name.replace(old, new, 1): columns for name, columns in scaling.consumers.items()},
            )


def _in_same_expert(layer: str, module: str, counterpart: str) -> bool:
    return f"{module}.".startswith(_expert_paths(layer, counterpart)[0])


def _expert_paths(layer: str, counterpart: str) -> tuple[str, str]:
    """The prefixes of the two experts that hold these layers."""
    ours, theirs = layer.split("."), counterpart.split(".")
    depth = next(index for index, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b) + 1
    return ".".join(ours[:depth]) + ".", ".".join(theirs[:depth]) + "."
