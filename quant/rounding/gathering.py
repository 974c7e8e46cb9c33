"""Takes one block of the float model through the data, and gives the statistics of its layers' inputs."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from analyzer.passes.blocks import Block

from ..calibration.observing import Observing
from ..execution.driver import Driver
from ..execution.interceptor import Call
from ..execution.lanes import Lane
from ..runtime.quantization import PreparedLayer, Quantization
from ..runtime.runners import running
from .feedback import Correlations
from .sightings import Watch
from .statistics import CallRows, Moments, in_passes, source_of, width_of


class Gathering:
    """`wanted` has the sources whose statistics are needed, in this block or a later one."""

    def __init__(self, quantization: Quantization, driver: Driver, wanted: set[str]) -> None:
        self._driver, self._wanted, self._lane = driver, wanted, Lane()
        self.observing = _Watched(quantization, driver, self._add)
        self._moments: dict[str, Moments] = {}
        self._latest: dict[str, tuple[weakref.ref[Tensor], set[str]]] = {}  # each source's input, and who has read it
        self._postponed: set[str] = set()  # until another pass over the block

    def run(
        self,
        block: Block,
        due: Mapping[str, PreparedLayer],
        watch: Callable[[int], Watch | None] = lambda position: None,
    ) -> Iterator[tuple[str, Correlations | None]]:
        """`due` has a layer for each source that is complete after this block. Each is let go when the next comes.

        `watch` gives what is to look on at the batch in a position.
        """
        widths = {source: width_of(layer) if source in self._wanted else 0 for source, layer in due.items()}
        groups = list(in_passes(widths))
        for group in groups:
            self._postponed, self.observing.is_on = widths.keys() - set(group), group is groups[0]
            with running(self.observing):
                for position, batch in self._driver.each_batch(block):
                    self.observing.watch = watch(position) if group is groups[0] else None
                    self._driver.run(block, self._lane, position, batch, keep=group is groups[-1])
            for source in group:
                yield source, self._moments.pop(source).correlations() if source in self._moments else None

    def _add(self, layer: PreparedLayer, data: Tensor, channel_axis: int, call: Call) -> None:
        source, width = source_of(layer), width_of(layer)
        if width and source in self._wanted and source not in self._postponed and self._is_new(source, layer, data):
            moments = self._moments.setdefault(source, Moments(layer))
            moments.add(CallRows(call, channel_axis, width, moments.rows).of_input(data))

    def _is_new(self, source: str, layer: PreparedLayer, data: Tensor) -> bool:
        """Layers that share an input add it once. A layer that comes again may find it overwritten."""
        latest, readers = self._latest.get(source, (None, set()))
        if latest and latest() is data and layer.name not in readers:
            readers.add(layer.name)
            return False
        self._latest[source] = weakref.ref(data), {layer.name}
        return True


class _Watched(Observing):
    watch: Watch | None = None

    def call(self, layer: PreparedLayer, data: Tensor, channel_axis: int, call: Call) -> Any:
        observed = partial(super().call, layer, data, channel_axis, call)
        return self.watch.call(layer, data, channel_axis, call, observed) if self.watch else observed()

    def before_add(self, call: Call) -> None:
        if self.watch:
            self.watch.before_add(call)
