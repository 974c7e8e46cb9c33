"""Takes the float model through its blocks, and holds another version of it to the result."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from analyzer.capture.inputs import Arguments
from analyzer.passes.blocks import Block

from ..evaluation import Comparison, Evaluation, MetricChoice
from ..execution.driver import Driver
from ..execution.lanes import Lane
from ..runtime.quantization import Quantization, Tap
from ..runtime.quantizers import ActivationQuantizer
from ..runtime.runners import Decoding, Find, FindWeight, Float, Reading, Runner, running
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
        """Against the model under its plan, with these quantized weights, and these tensors in place of its others."""
        return self._with_runner(partial(Decoding, find=find_weight), find_float)

    def reading(
        self, find_weight: FindWeight, find_float: FindFloat, inputs: Mapping[Tap, ActivationQuantizer] | None = None
    ) -> Evaluation:
        """Against a file that has every layer's weight, and rounds these inputs. No plan has a say in it."""
        quantization = self.blockwise.quantization
        quantization.configure(quantization.plan.in_float())
        for tap, quantizer in (inputs or {}).items():
            tap.quantizer = quantizer
        weights = set(map(quantization.parameter_of, quantization.holders))
        others = {name for name, each in _tensors_of(quantization.model).items() if each not in weights}
        return self._with_runner(
            partial(Reading, find=find_weight), lambda name: find_float(name) if name in others else None
        )

    def _with_runner(self, runner: Callable[[Quantization], Runner], find_float: FindFloat) -> Evaluation:
        quantization = self.blockwise.quantization
        own = _tensors_of(quantization.model)

        def steps(driver: Driver) -> Callable[[Block], Step]:
            lane, buffers = Lane(), _differing(dict(quantization.model.named_buffers()), find_float)

            def step_of(block: Block) -> Step:
                needed = set(map(quantization.model.get_parameter, driver.parameters_of(block)))
                others = buffers | _differing({name: each for name, each in own.items() if each in needed}, find_float)
                return partial(_run, driver, block, lane, runner(quantization), others)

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


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(chain(model.named_parameters(), model.named_buffers()))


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
