"""Which layers of a block are aimed at the float model, and at which tensor the two models are compared for each."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from math import ceil
from typing import Any, Literal, NamedTuple

from torch import Tensor

from analyzer.passes.blocks import Block

from ..execution.driver import Driver
from ..execution.interceptor import Call
from ..runtime.quantization import PreparedLayer
from .statistics import in_passes, source_of, width_of

MAX_DEPTHS = 8  # that are aimed in one block. Each costs a pass over it.

Point = Literal["input", "output", "sum"]  # the last is the residual stream, once the output has been added to it


class Sighting(NamedTuple):
    """One call of a layer that is aimed."""

    source: str
    data: Tensor
    channel_axis: int
    call: Call
    compared: Tensor  # at the source's point


Stage = dict[str, Point]  # sources of which none feeds another


def stages_by_block(layers: Collection[PreparedLayer], driver: Driver) -> dict[Block, list[Stage]]:
    """In the order in which they run. They follow from the graph alone, so that no plan depends on another."""
    readers: dict[Block, dict[str, list[PreparedLayer]]] = defaultdict(lambda: defaultdict(list))
    for layer in layers:
        readers[driver.last_reader(layer.place.weights)][source_of(layer)].append(layer)
    # A layer's result stands for its source only if no other reads that. A head's may not be computed.
    counts = Counter(map(source_of, layers))
    alone = {layer for layer in layers if counts[source_of(layer)] == 1}
    alone -= {final for final in list(layers)[-1:] if not final.place.writes_stream}
    stages = {}
    for block, sources in readers.items():
        firsts = [own[0] for own in sources.values() if all(_can_aim(each, driver) for each in own)]
        stages[block] = _stages(firsts, alone)
    return stages


def _can_aim(layer: PreparedLayer, driver: Driver) -> bool:
    """Its rows must be the same in both models, and a change to its weight must not reach its own input."""
    place = layer.place
    is_in_one_block = driver.first_reader(place.weights) is driver.last_reader(place.weights)
    return bool(width_of(layer)) and place.has_fixed_rows and not place.is_tied and is_in_one_block


def _stages(layers: Sequence[PreparedLayer], alone: Collection[PreparedLayer]) -> list[Stage]:
    """`layers` has one of each source."""
    points: Stage = {source_of(layer): _point(layer) if layer in alone else "input" for layer in layers}
    by_depth: dict[int, dict[str, int]] = defaultdict(dict)
    for layer in layers:
        by_depth[layer.place.depth][source_of(layer)] = width_of(layer)
    depths = sorted(by_depth, reverse=True)[:: ceil(len(by_depth) / MAX_DEPTHS) or 1]
    groups = (group for depth in reversed(depths) for group in in_passes(by_depth[depth]))
    return [{source: points[source] for source in group} for group in groups]


def _point(layer: PreparedLayer) -> Point:
    """The input and the output give one result, so the narrower is taken."""
    if not layer.place.has_plain_output:
        return "input"
    if layer.place.writes_stream:
        return "sum"
    [layout] = layer.place.weights.values()
    return "output" if layout.height < layout.width * layer.place.groups else "input"


class Watch:
    """Over one run of a block. It shows each source's first call to `on_sight`."""

    def __init__(self, points: Mapping[str, Point], on_sight: Callable[[Sighting], None]) -> None:
        self._due, self._on_sight = dict(points), on_sight
        self._unsummed: list[Sighting] = []

    @property
    def is_done(self) -> bool:
        return not (self._due or self._unsummed)

    def call(self, layer: PreparedLayer, data: Tensor, channel_axis: int, call: Call, run: Callable[[], Any]) -> Any:
        if self._due.get(source := source_of(layer)) == "input":
            del self._due[source]
            self._on_sight(Sighting(source, data, channel_axis, call, data))
        result = run()
        if point := self._due.pop(source, None):
            hear = self._on_sight if point == "output" else self._unsummed.append
            hear(Sighting(source, data, channel_axis, call, result))
        return result

    def before_add(self, call: Call) -> None:
        operands = call.tensors[:2]
        if self._unsummed and [each.numel() for each in operands] == [self._unsummed[-1].compared.numel()] * 2:
            sighting = self._unsummed.pop()
            total = operands[0].float() + operands[1].float()
            self._on_sight(sighting._replace(compared=total.reshape(sighting.compared.shape)))
