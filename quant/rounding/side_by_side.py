"""Takes the float model through its blocks, and holds another version of it to the result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from analyzer.capture.inputs import Arguments
from analyzer.passes.blocks import Block

from ..evaluation import Comparison, Evaluation, MetricChoice
from ..execution.driver import Driver
from ..execution.lanes import Lane
from ..runtime.runners import Decoding, Find, Float, Runner, running
from .blockwise import Blockwise

FindFloat = Callable[[str], Tensor | None]  # a parameter or buffer by name, if the version has one of its own
Step = Callable[[int, Arguments], object]  # runs one block on the batch at a position

_ELEMENTS_AT_ONCE = 2**22


class SideBySide:
    """It keeps what the float model feeds its last block, so a later version costs only that block again."""

    def __init__(self, blockwise: Blockwise, batches: Sequence[Arguments], metric: MetricChoice) -> None:
        self.blockwise, self.batches, self.metric = blockwise, batches, metric
        self._float_blocks: Sequence[Block] = ()  # those that the float lane has been through
        self._float_lane = Lane()

    def decoding(self, find_weight: Find, find_float: FindFloat = lambda name: None) -> Evaluation:
        """Against the model with these quantized weights, and these tensors in place of its others."""
        quantization = self.blockwise.quantization
        own = dict(chain(quantization.model.named_parameters(), quantization.model.named_buffers()))

        def steps(driver: Driver) -> Callable[[Block], Step]:
            lane, buffers = Lane(), _differing(dict(quantization.model.named_buffers()), find_float)

            def step_of(block: Block) -> Step:
                needed = set(map(quantization.model.get_parameter, driver.parameters_of(block)))
                others = buffers | _differing({name: each for name, each in own.items() if each in needed}, find_float)
                return partial(_run, driver, block, lane, Decoding(quantization, find_weight), others)

            return step_of

        return self._compare(steps)

    def running(self, run: Callable[[Arguments], object]) -> Evaluation:
        """Against something that takes a whole batch, such as a runtime."""

        def steps(driver: Driver) -> Callable[[Block], Step]:
            return lambda block: lambda position, batch: run(batch) if block is driver.blocks[-1] else None

        return self._compare(steps)

    def _compare(self, steps: Callable[[Driver], Callable[[Block], Step]]) -> Evaluation:
        def work(driver: Driver) -> Evaluation:
            is_known = driver.is_proved and driver.blocks is self._float_blocks  # the proof needs a run in float
            lane, step_of = self._float_lane if is_known else Lane(), steps(driver)
            with Comparison(self.metric) as comparison, driver.through("Comparing with the float model") as blocks:
                for block in blocks:
                    in_float = partial(_run, driver, block, lane, Float(self.blockwise.quantization), {})
                    other = step_of(block)
                    for numbered in driver.each_batch(block):
                        if block is driver.blocks[-1]:
                            comparison.add(partial(other, *numbered), partial(in_float, *numbered))
                            continue
                        if not is_known:
                            in_float(*numbered)
                        other(*numbered)
                    del other  # its weights go before the next block's come
                self._float_blocks, self._float_lane = driver.blocks, lane
                return comparison.result()

        return self.blockwise.drive(self.batches, work)


def _run(
    driver: Driver,
    block: Block,
    lane: Lane,
    runner: Runner,
    others: dict[Tensor, Tensor],
    position: int,
    batch: Arguments,
) -> object:
    with driver.forgetting(block), _swapped(others), running(runner):
        return driver.run(block, lane, position, batch)


def _differing(tensors: dict[str, Tensor], find: FindFloat) -> dict[Tensor, Tensor]:
    """The version's own values for those that it has changed. A second copy of the rest would only take memory."""
    found = ((tensor, find(name)) for name, tensor in tensors.items())
    return {own: other.to(own) for own, other in found if other is not None and not _are_equal(own, other)}


def _are_equal(own: Tensor, other: Tensor) -> bool:
    pieces = (each.flatten().split(_ELEMENTS_AT_ONCE) for each in (own, other))
    return all(torch.equal(mine, theirs.to(mine)) for mine, theirs in zip(*pieces, strict=True))


@contextmanager
def _swapped(others: dict[Tensor, Tensor]) -> Iterator[None]:
    before = {tensor: tensor.data for tensor in others}
    try:
        for tensor, values in others.items():
            tensor.data = values
        yield
    finally:
        for tensor, values in before.items():
            tensor.data = values
