"""Takes one block through the data, and gives the statistics of its layers' inputs."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from analyzer.passes.blocks import Block

from ..calibration.observing import Observing
from ..execution.driver import Driver
from ..execution.interceptor import Call
from ..execution.lanes import Lane
from ..runtime.quantization import PreparedLayer, Quantization
from ..runtime.runners import running
from .gptq import Feedback
from .statistics import Moments, in_passes, source_of, width_of


class Gathering:
    """`wanted` has the sources whose statistics are needed, in this block or a later one."""

    def __init__(self, quantization: Quantization, driver: Driver, wanted: set[str]) -> None:
        self._driver, self._wanted, self._lane = driver, wanted, Lane()
        self.observing = Observing(quantization, driver, self._add)
        self._moments: dict[str, Moments] = {}
        self._postponed: set[str] = set()  # until another pass over the block

    def run(self, block: Block, due: Mapping[str, PreparedLayer]) -> Iterator[tuple[str, Feedback | None]]:
        """`due` has a layer for each source that is complete after this block. Each is let go when the next comes."""
        widths = {source: width_of(layer) if source in self._wanted else 0 for source, layer in due.items()}
        groups = list(in_passes(widths))
        for group in groups:
            self._postponed, self.observing.is_on = widths.keys() - set(group), group is groups[0]
            with running(self.observing):
                for position, batch in self._driver.each_batch(block):
                    self._driver.run(block, self._lane, position, batch, keep=group is groups[-1])
            for source in group:
                yield source, self._moments.pop(source).feedback() if source in self._moments else None

    def _add(self, layer: PreparedLayer, data: Tensor, channel_axis: int, call: Call) -> None:
        source = source_of(layer)
        if width_of(layer) and source in self._wanted and source not in self._postponed:
            if source not in self._moments:
                self._moments[source] = Moments(layer.name, width_of(layer))
            self._moments[source].add(layer.name, data, channel_axis, call)
