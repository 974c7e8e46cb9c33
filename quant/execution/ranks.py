"""Shares work among the ranks of `torch.distributed`. Without a process group there is one rank.

Only whole results are exchanged, never partial sums of floats, so any number of ranks gives the same bits.
"""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar, cast

import torch
from torch import distributed

from analyzer import QuantplanError

Item = TypeVar("Item")


def rank() -> int:
    return distributed.get_rank() if _in_group() else 0


def ranks() -> int:
    return distributed.get_world_size() if _in_group() else 1


def share(items: Iterable[Item]) -> Iterator[Item]:
    """This rank's part. Every rank must hold the same items."""
    return islice(items, rank(), None, ranks())


def gathered(work: Callable[[], Item]) -> list[Item]:
    """Runs `work` on every rank, and gives each all the results. Bad input on one rank stops them all."""
    if ranks() == 1:
        return [work()]
    own: Item | QuantplanError
    try:
        own = work()
    except QuantplanError as fault:
        own = fault
    sent, received = io.BytesIO(), [b""] * ranks()
    torch.save(own, sent)  # plain pickling loses 8-bit floats
    distributed.all_gather_object(received, sent.getvalue())
    results = [torch.load(io.BytesIO(each), weights_only=False) for each in received]  # of our own ranks
    for result in results:
        if isinstance(result, QuantplanError):
            raise result
    return results


def by_first_rank(work: Callable[[], Item]) -> Item:
    """The others wait for its result."""
    return cast(Item, gathered(lambda: work() if rank() == 0 else None)[0])


@contextmanager
def launched_group() -> Iterator[None]:
    """Joins the process group that `torchrun` has set up, if it has."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or _in_group():
        yield
        return
    distributed.init_process_group("gloo")  # results travel as CPU objects, whatever device made them
    try:
        yield
    finally:
        distributed.destroy_process_group()


def _in_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()
