"""Follows integer layers through the graph, and finds what can stay in integers from one to the next.

The rules are all here. While the model runs, each op is only looked up in the table of steps that they give.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from analyzer import Facts, Node, Value
from analyzer.ir import ops
from analyzer.passes.ranges.interval import Interval, hull

from ..plans.plan import UNBOUNDED, Bounds, Plan
from ..plans.specs import InputSpec, IntegerOp, WeightSpec

# Activations that multiply by a gate, each with the input below which its result is zero, or under 0.003.
GATED = {"hardswish": -3.0, "silu": -8.0}

# The graph and the running model spell some ops differently, so both go by the family.
_FAMILIES = {
    **dict.fromkeys(ops.names("relu relu6 hardtanh clamp clamp_min"), "clamp"),
    **dict.fromkeys(ops.names("max_pool1d max_pool2d max_pool3d"), "max_pool"),
    **dict.fromkeys(ops.names("adaptive_avg_pool2d mean"), "global_pool"),
    **dict.fromkeys(ops.names("interpolate upsample_nearest2d"), "upsample"),
    **dict.fromkeys((ops.SPLITS - {"unbind"}) | ops.names("slice narrow index"), "split"),
    **dict.fromkeys(ops.DROPOUTS | ops.names("clone contiguous detach"), "copy"),
    **dict.fromkeys(ops.RESHAPES | ops.PERMUTES, "reshape"),
    "imul": "mul",
}
_KEEP_GRID = ("max_pool", "upsample", "split", "copy", "reshape")  # each element of the result is one of the operand's

Key = tuple[str, tuple[str, ...]]


@dataclass
class Result:
    """A tensor that an integer kernel would write."""

    op: str  # "layer", "gate", "shortcut", or the family of the op that makes it from other results
    layer: str  # the one that writes it, or the first one behind it
    elements: int
    operands: tuple[str, ...] = ()
    bounds: Bounds = UNBOUNDED  # beyond which nothing is lost, as with a clamp that follows
    after_norm: bool = False  # a BatchNorm follows, which the kernel takes in
    readers: list[str] = field(default_factory=list)  # the layers that read nothing else
    leaves_run: bool = False  # something reads it that is neither a layer nor a step


class Step(NamedTuple):
    result: str
    rounds: bool = True  # or else it only hands the name on
    gate: str | None = None  # the result that its float operand becomes first
    ends_run: bool = False  # the op's own result is in float


@dataclass
class IntegerRuns:
    results: dict[str, Result] = field(default_factory=dict)  # in execution order
    steps: dict[Key, Step] = field(default_factory=dict)

    def possible(self, layers: Collection[str]) -> set[str]:
        """The results that can be integers if these layers are on integer kernels."""
        possible: set[str] = set()
        for name, result in self.results.items():
            if result.layer in layers and possible.issuperset(result.operands):
                possible.add(name)
        return possible

    def written(self, layers: Collection[str]) -> set[str]:
        """Those for which it pays on a CPU: a layer's own, a sum, and whatever is on the way to another such layer."""
        possible = self.possible(layers)
        kept = {name for name in possible if self.results[name].op in ("layer", "add")}
        return self.behind(kept | (possible & self.read_by(layers)))

    def read_by(self, layers: Collection[str]) -> set[str]:
        return {name for name, result in self.results.items() if any(reader in layers for reader in result.readers)}

    def behind(self, names: Iterable[str]) -> set[str]:
        """These results and those that they are made from, back to the layers."""
        found = set(names)
        for name, result in reversed(self.results.items()):
            if name in found:
                found.update(result.operands)
        return found

    def spec_of(self, name: str, plan: Plan, bits: int = 8) -> InputSpec:
        """A head's confident scores are rare, and a gate is bounded anyway, so neither is clipped."""
        result = self.results[name]
        layer, signed = plan.layers[result.layer], result.bounds[0] < 0
        assert layer.input
        observer = "minmax" if result.op == "gate" or "last" in layer.roles else layer.input.observer
        return InputSpec(bits=bits, observer=observer, signed=signed, asymmetric=signed)


def integer_convolutions(plan: Plan) -> list[str]:
    layers = plan.quantized_layers
    return [name for name, layer in layers.items() if _writes_integers(layer.kind, layer.weight, layer.input)]


def _writes_integers(kind: str, weight: WeightSpec | None, given: InputSpec | None) -> bool:
    """Whether a layer with these settings is one integer convolution."""
    if not (kind == "conv" and weight and given and (given.number_type, given.mode) == ("int8", "static")):
        return False
    return weight.format == "int" and weight.granularity != "group" and not weight.asymmetric


def key_of(op: str, operands: Iterable[str | None]) -> Key:
    """`operands` has each one's result, or None if it is in float."""
    family = _FAMILIES.get(op, op)
    return family, tuple(sorted(name or "" for name in operands if name or family == "mul"))


def output_of(layer: str) -> str:
    return f"{layer}/output"


def before_norm(result: str) -> str:
    return f"{result}/before norm"


def find_runs(facts: Facts, allowed: Collection[IntegerOp], kinds: Collection[str] = ("conv",)) -> IntegerRuns:
    """They start at layers of these kinds.

    Two ops with one key look alike while the model runs. So if either must be in float, both are.
    """
    first = _Finder(facts, allowed, set())
    runs = first.find(kinds)
    doubtful = first.refused & runs.steps.keys()
    return _Finder(facts, allowed, doubtful).find(kinds) if doubtful else runs


def sole_user(facts: Facts, value: Value, families: Collection[str]) -> Node | None:
    sole = value.users[0] if len(value.users) == 1 and value not in facts.graph.outputs else None
    return sole if sole and key_of(sole.op, ())[0] in families and sole.inputs[0] is value else None


class _Finder:
    def __init__(self, facts: Facts, allowed: Collection[IntegerOp], refused: set[Key]) -> None:
        self.refused = refused
        self.facts, self.allowed, self.runs = facts, allowed, IntegerRuns()
        self.held: dict[Value, str] = {}
        self.inside: set[Node] = set()
        self.counts: dict[str, int] = {}

    def find(self, kinds: Collection[str]) -> IntegerRuns:
        layers = self.facts.layers
        writers = {call.node: name for name in layers if layers[name].kind in kinds for call in layers[name].calls}
        for node in self.facts.graph.nodes:
            if node in writers and not node.declared:
                self._layer(node, writers[node])
            elif node not in self.inside and any(value in self.held for value in node.inputs):
                self._between(node)
        for name, layer in layers.items():
            sources = {self.held.get(call.data) for call in layer.calls}
            if len(sources) == 1 and (source := sources.pop()):
                self.runs.results[source].readers.append(name)
        for value, name in self.held.items():
            others = [user for user in value.users if user not in self.inside and not self.facts.flow.is_layer(user)]
            self.runs.results[name].leaves_run |= bool(others) or value in self.facts.graph.outputs
        return self.runs

    def _layer(self, node: Node, layer: str) -> None:
        name, value = output_of(layer), node.output
        result = Result("layer", layer, value.numel)
        if norm := sole_user(self.facts, value, ("batch_norm",)):
            result.after_norm, value = True, norm.output
            self._step(norm, [before_norm(name)], Step(name))
        self._add(name, result, value, Interval())

    def _between(self, node: Node) -> None:
        operands = [self.held.get(value) for value in node.inputs]
        family, names = key = key_of(node.op, operands)
        if family not in self.allowed or key in self.refused:
            return
        if not self._has_kernel(node, family, operands):
            self.refused.add(key)
            return
        known = tuple(filter(None, names))
        if family in _KEEP_GRID:
            # A pool's results are observed too, so that the range serves what the pool keeps.
            self._step(node, operands, Step(known[0], rounds=family == "max_pool"))
            self.held |= dict.fromkeys(node.outputs, known[0])
            return
        earlier = self.runs.steps.get(key)
        name = earlier.result if earlier else self._name(node, "sum" if family == "add" else family)
        layer, gate = self.runs.results[known[0]].layer, None
        if family in GATED or None in operands:
            gate, size = f"{name}/gate", node.inputs[operands.index(None) if None in operands else 0].numel
            self.runs.results[gate] = Result("gate", layer, size, bounds=(0.0, 1.0))
        self._step(node, operands, Step(name, gate=gate))
        result = Result(family, layer, node.output.numel, (*known, gate) if gate else known)
        self._add(name, result, node.output, Interval() if family == "add" else self.facts.ranges[node.output])

    def _has_kernel(self, node: Node, family: str, operands: list[str | None]) -> bool:
        if family == "mul" and len(operands) == 2 and None in operands:
            gate = node.inputs[operands.index(None)]
            proved = self.facts.ranges[gate]
            return gate in self.facts.flow.depth and proved.low >= 0 and proved.high <= 1
        if None in operands or (family in ("add", "mul") and len(operands) != 2):
            return False
        if node.op == "index":  # it is a slice only while the model runs
            return False
        if family == "global_pool":
            shape = node.inputs[0].shape or ()
            return len(shape) == 4 and node.output.shape == (*shape[:2], 1, 1)
        return True

    def _add(self, name: str, result: Result, value: Value, covered: Interval) -> None:
        if (clamp := sole_user(self.facts, value, ("clamp",))) and len(clamp.inputs) == 1:
            value, covered = clamp.output, self.facts.ranges[clamp.output]
            self._step(clamp, [name], Step(name, rounds=False))
        elif gated := sole_user(self.facts, value, [op for op in GATED if op in self.allowed]):
            covered = Interval(max(covered.low, GATED[gated.op]), inf)
        if earlier := self.runs.results.get(name):  # another call of the same layer
            covered = hull([covered, Interval(*earlier.bounds)])
            result.after_norm &= earlier.after_norm
            result.elements += earlier.elements
        result.bounds = covered.low, covered.high
        self.runs.results[name], self.held[value] = result, name

    def _step(self, node: Node, operands: Iterable[str | None], step: Step) -> None:
        self.runs.steps[key_of(node.op, operands)] = step
        self.inside.add(node)

    def _name(self, node: Node, word: str) -> str:
        number = self.counts[word] = self.counts.get(word, -1) + 1
        return f"{node.scope}/{word}_{number}"
