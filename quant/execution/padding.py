"""Takes padding out of a batch. What is not there cannot set a range, in any layer of any model."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from math import inf
from typing import Any

import torch
from torch import Tensor, nn

from analyzer.capture.inputs import Arguments


class Unpadded:
    """The batches with their padding taken out, unless the model needs it. `takes` tries the model on a batch."""

    def __init__(self, model: nn.Module, batches: Iterable[Arguments], takes: Callable[[Arguments], bool]) -> None:
        self._model, self._batches, self._takes = model, batches, takes
        self._may_trim: bool | None = None

    def __iter__(self) -> Iterator[Arguments]:
        for batch in self._batches:
            parts = without_padding(batch, self._model)
            if parts and parts[0] is not batch and self._may_trim is None:
                self._may_trim = self._tolerates(batch, parts)
            yield from [batch] if self._may_trim is False else parts

    def _tolerates(self, batch: Arguments, parts: list[Arguments]) -> bool:
        def length(part: Arguments) -> float:
            return min(tensor.shape[1] if tensor.dim() > 1 else inf for _, tensor in part.named_tensors(self._model))

        if self._takes(min(parts, key=length)) or not self._takes(batch):
            return True
        warnings.warn("The model needs its inputs at full length, so padding counts as data.", stacklevel=2)
        return False


def without_padding(batch: Arguments, model: nn.Module) -> list[Arguments]:
    """The batch's rows in groups of one length. Masks are the inputs `*attention_mask` and `*padding_mask`."""
    named = batch.named_tensors(model)
    masks = {}
    for name, tensor in named:
        if tensor.dim() == 2 and name.endswith("attention_mask"):
            masks[name.removesuffix("attention_mask")] = tensor != 0
        elif tensor.dim() == 2 and name.endswith("padding_mask"):
            masks[name.removesuffix("padding_mask").removesuffix("key_")] = tensor == 0
    sizes = {len(mask) for mask in masks.values()}
    if len(sizes) != 1 or all(mask.all() for mask in masks.values()):
        return [batch]
    size = sizes.pop()
    groups: dict[Any, list[int]] = defaultdict(list)
    for row, lengths in enumerate(zip(*(mask.sum(1).tolist() for mask in masks.values()), strict=True)):
        if all(lengths):
            groups[lengths].append(row)
    names = {id(tensor): name for name, tensor in named}

    def trimmed(tensor: Tensor, rows: list[int]) -> Tensor:
        name = names[id(tensor)]
        is_decoders = name.startswith("decoder_") or (name == "labels" and "decoder_input_ids" in names.values())
        fitting = [
            p for p, mask in masks.items() if mask.shape == tensor.shape[:2] and (p == "decoder_") == is_decoders
        ]
        if not fitting:
            return tensor[rows] if tensor.dim() and len(tensor) == size else tensor
        own = max(fitting, key=lambda prefix: (name.startswith(prefix), len(prefix)))
        return torch.stack([tensor[row][masks[own][row]] for row in rows])

    return [batch.map(lambda tensor, rows=rows: trimmed(tensor, rows)) for rows in groups.values()]  # type: ignore[misc]
