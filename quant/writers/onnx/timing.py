"""Times models against each other, in CPU time."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

Model = TypeVar("Model")

_TICKS = 8  # of the clock in one measurement, at least. On Windows a tick is 16 ms.
_ENOUGH_SECONDS = 5
_LEAST_ROUNDS = 5


def timed_rounds(models: Sequence[Model], calls: Sequence[Callable[[Model], object]], runs: int) -> list[list[float]]:
    """Each round has every model's seconds on one input. Slow models get fewer rounds."""
    least, rounds = _TICKS * _tick(), []
    for run in range(runs):
        rounds.append([_seconds(model, calls[run % len(calls)], least) for model in models])
        if len(rounds) >= _LEAST_ROUNDS and sum(map(sum, rounds)) > _ENOUGH_SECONDS:
            break
    return rounds


def relative_times(models: Sequence[Model], calls: Sequence[Callable[[Model], object]], runs: int) -> list[float]:
    """Each model's time as a share of the first one's: the median over the rounds."""
    return shares(timed_rounds(models, calls, runs))


def shares(rounds: list[list[float]]) -> list[float]:
    return [statistics.median(each[index] / each[0] for each in rounds) for index in range(len(rounds[0]))]


def _seconds(model: Model, call: Callable[[Model], object], least: float) -> float:
    call(model)  # its weights are in the cache, as they are when it runs alone
    start, count = _next_tick(), 0
    while True:
        call(model)
        count += 1
        if (elapsed := time.process_time() - start) >= least:
            return elapsed / count


def _next_tick() -> float:
    """Waits for the clock to move, and returns its time."""
    before = time.process_time()
    while (now := time.process_time()) == before:
        pass
    return now


def _tick() -> float:
    start = _next_tick()
    return _next_tick() - start
