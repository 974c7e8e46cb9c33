"""Predicts which convolutions are faster in float on ONNX Runtime, counting the conversions around them.

Costs are nanoseconds on one x86 core with AVX2, fitted to the runtime's profile of single kernels. Only their ratios
matter. That processor has no 8-bit dot product, so on one that has, the choice errs towards float.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from analyzer import Facts
from analyzer.passes.layers import Layer

from .integer_runs import IntegerRuns, output_of


class Cost(NamedTuple):
    in_float: float
    in_8_bits: float


_PER_PRODUCT = Cost(0.027, 0.0135)
_PER_DEPTHWISE_PRODUCT = Cost(0.08, 0.07)
_PER_WEIGHT = Cost(0.2, 0.05)  # reading it from memory
_PER_PATCH = Cost(12, 45)  # gathering one, for groups and for channels that the direct kernels do not take
_RESCALING = 0.25  # of each 32-bit sum to 8 bits
_RAGGED_DEPTHWISE = 0.8  # for each output, unless the channels fill whole vectors
_VECTOR, _QUAD = 16, 4
_PER_ELEMENT = {
    "add": Cost(0.1, 0.15),
    "mul": Cost(0.4, 0.35),
    "hardswish": Cost(0.7, 0.55),
    "silu": Cost(0.85, 0.9),
    "leaky_relu": Cost(0.1, 0.55),
    "cat": Cost(0.3, 0.5),
    "global_pool": Cost(0.15, 0.1),
}
_CONVERSION = 0.8  # of an element: to or from 8 bits, and between the two kernels' layouts
_PER_CONVERSION = 4000  # starting its three nodes
_WORTHWHILE = 100_000  # a smaller gain does not repay the larger file

_UNIT = 100  # the solver takes 32-bit whole numbers
_NEVER = 2**29
_INTEGER, _FLOAT = "<8 bits>", "<float>"


def faster_in_float(facts: Facts, runs: IntegerRuns, layers: Collection[str], pinned: Collection[str]) -> list[str]:
    """Of `layers`, which are planned for integer kernels. Those that are `pinned` stay there.

    Each result is in float or in 8 bits, and neighbours that differ pay a conversion. The best choice is a minimum cut.
    """
    written = runs.written(layers)
    costs: Counter[tuple[str, str]] = Counter()  # paid if the first is in 8 bits and the second in float
    sources = {output_of(reader): name for name, result in runs.results.items() for reader in result.readers}
    users: dict[str, list[str]] = defaultdict(list)
    for name, result in runs.results.items():
        if result.op == "layer":
            own, elements = _convolution(facts.layers[result.layer]), _inputs(facts.layers[result.layer])
            operands = [sources[name]] if name in sources else []
        else:
            own = Cost(*(each * result.elements for each in _PER_ELEMENT.get(result.op, (0, 0))))
            operands, elements = [each for each in result.operands if runs.results[each].op != "gate"], 0
        for operand in operands:
            users[operand].append(name)
        costs[_INTEGER, name] += _NEVER if result.op == "layer" and result.layer in pinned else _units(own.in_float)
        costs[name, _FLOAT] += _units(own.in_8_bits) if name in written else _NEVER
        if elements and not operands:
            costs[name, _FLOAT] += _conversion(elements)
    for name, result in runs.results.items():
        leaves = result.leaves_run or any(output_of(reader) not in runs.results for reader in result.readers)
        readers = [*users[name], _FLOAT] if leaves else users[name]
        for reader in readers:
            share = _conversion(result.elements) // len(readers)  # they convert it once for all
            costs[name, reader] += share
            if reader != _FLOAT:
                costs[reader, name] += share if runs.results[reader].op == "layer" else _NEVER

    def total(integer: set[str]) -> int:
        return sum(cost for (one, other), cost in costs.items() if one in integer and other not in integer)

    best = _cheapest_side(costs)
    if total({_INTEGER, *written}) - total(best) < _units(_WORTHWHILE):
        return []
    return [name for name in layers if output_of(name) in written - best]


def _convolution(layer: Layer) -> Cost:
    outputs = sum(call.node.output.numel for call in layer.calls)
    shape = next(iter(layer.weights.values())).shape or (1, 1)
    channels, per_group = shape[:2]
    if per_group == 1 and layer.groups == channels > 1:
        cost = Cost(*(each * layer.macs for each in _PER_DEPTHWISE_PRODUCT))
        rescaling = _RESCALING + (_RAGGED_DEPTHWISE if channels % _VECTOR else 0)
    else:
        is_gathered = (layer.groups > 1 or per_group % _QUAD) and layer.params > channels * per_group
        patches = outputs // channels * layer.groups if is_gathered else 0
        parts = zip(_PER_PRODUCT, _PER_WEIGHT, _PER_PATCH, strict=True)
        cost = Cost(
            *(product * layer.macs + weight * layer.params + patch * patches for product, weight, patch in parts)
        )
        rescaling = _RESCALING
    return Cost(cost.in_float, cost.in_8_bits + rescaling * outputs)


def _inputs(layer: Layer) -> int:
    return sum(call.data.numel for call in layer.calls)


def _conversion(elements: int) -> int:
    return _units(_PER_CONVERSION + _CONVERSION * elements)


def _units(nanoseconds: float) -> int:
    return round(nanoseconds / _UNIT)


def _cheapest_side(costs: Counter[tuple[str, str]]) -> set[str]:
    """What is in 8 bits under a minimum cut. A tie goes to 8 bits, which are smaller."""
    import numpy as np
    from scipy.sparse import csgraph, csr_array

    names = list(dict.fromkeys([_INTEGER, _FLOAT, *(name for pair in costs for name in pair)]))
    number = {name: index for index, name in enumerate(names)}
    rows, columns = np.array([[number[pair[end]] for pair in costs] for end in (0, 1)], np.int32)  # as csgraph needs
    amounts = [min(cost, _NEVER) for cost in costs.values()]
    capacity = csr_array((amounts, (rows, columns)), shape=(len(names), len(names)), dtype="int32")
    spare = (capacity - csgraph.maximum_flow(capacity, 0, 1).flow) > 0
    in_float = csgraph.breadth_first_order(spare.T, 1, return_predecessors=False)
    return set(names) - {names[index] for index in in_float}
