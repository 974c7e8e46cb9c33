"""Runs a whole model many times over, with no more of its weights in memory than there is room for."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from analyzer import QuantplanError

from .copies import copy_model
from .interceptor import Call, Interceptor, Op
from .weight_store import HollowStore, Read, reader_of

MAX_BYTES_HELD = 2**30  # in main memory

_SHARE_OF_GPU_HELD = 0.7
_STACKS_IN_TURN = 3  # an expert reads its own part of each of its block's stacks, and then the next expert does


@contextmanager
def on_demand(model: nn.Module, read: Read | None, device: torch.device) -> Iterator[nn.Module]:
    """A copy of the model on that device. Each weight that it has no room for is read whenever an op needs it."""
    twin = copy_model(model, share_weights=True)
    store = HollowStore(twin, reader_of(model, read), device)
    room = _SHARE_OF_GPU_HELD * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else MAX_BYTES_HELD
    held, absent = [], {}
    for name, parameter in sorted(twin.named_parameters(), key=lambda each: each[1].nbytes):
        room -= parameter.nbytes
        if room >= 0:
            held.append(name)
        else:
            absent[id(parameter)] = name
    with store.loaded(held), _Reading(store, absent) if absent else nullcontext():
        for parameter in map(twin.get_parameter, held):
            parameter.data = parameter.data.clone()  # it may be the original's memory, and a model may write to it
        yield twin


class _Reading(Interceptor):
    def __init__(self, store: HollowStore, names: dict[int, str]) -> None:
        super().__init__()
        self._names, self._read, self._read_stack = names, store.placed, lru_cache(_STACKS_IN_TURN)(store.placed)

    def opens(self, composite: str) -> bool:
        return False

    def intercept(self, op: Op, call: Call) -> Any:
        weights = {
            position: (self._read_stack if tensor.dim() == 3 else self._read)(self._names[id(tensor)])
            for position, tensor in enumerate(call.tensors)
            if id(tensor) in self._names
        }
        if op.in_place and 0 in weights:
            raise QuantplanError("it writes to its own weights, and they do not all fit in memory")
        return call.replacing(weights)() if weights else call()
