"""Keeps the products that one pass over a block has computed, for the next pass."""

from typing import Any

from torch import Tensor

from ..execution.interceptor import Call

MAX_BYTES = 2**29  # what finds no room is computed again, which gives the same bits


class Recall:
    """Of one block. It must be given only calls whose weights and inputs will not change."""

    def __init__(self) -> None:
        self._results: dict[object, Tensor] = {}
        self._room = MAX_BYTES

    def result_of(self, call: Call, place: object, keep: bool) -> Any:
        """`place` tells the call from all others. The model gets a copy, since it may write to it."""
        tensors = call.tensors
        key = place, call.func, *(each.shape for each in tensors)
        if key in self._results:
            return self._results[key].clone()
        result = call()
        is_new = isinstance(result, Tensor) and not any(result is each for each in tensors)
        if keep and is_new and result.nbytes <= self._room:
            self._results[key] = result.clone()
            self._room -= result.nbytes
        return result
