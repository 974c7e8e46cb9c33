"""A model's results as plain tensors."""

import sys
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from analyzer import QuantplanError
from analyzer.capture.inputs import tensors_in

Outputs = dict[str, Tensor]


def outputs_of(result: object) -> Outputs:
    """A model's results by name, logits first. A transformers cache is state, and is left out."""
    return dict(_walk(result, "", ()))


def paired(result: object, float_result: object) -> tuple[Outputs, Outputs]:
    return widened(*named_alike(result, float_result))


def named_alike(result: object, float_result: object) -> tuple[Outputs, Outputs]:
    """Both results under the float model's names. A runtime's may have no names, but the same order."""
    found, expected = outputs_of(result), outputs_of(float_result)
    is_by_position = isinstance(result, list | tuple) and found.keys() != expected.keys()
    if is_by_position or not found.keys() <= expected.keys():
        if len(found) != len(expected):
            raise QuantplanError(
                f"The float model has {len(expected)} outputs and the quantized one {len(found)}. "
                "Compare a model with its own quantized copy."
            )
        found = dict(zip(expected, found.values(), strict=True))
    return found, {name: tensor for name, tensor in expected.items() if name in found}


def widened(found: Outputs, expected: Outputs) -> tuple[Outputs, Outputs]:
    """The expected ones and their counterparts, in float32 and on one device."""
    expected = {name: _widened(tensor) for name, tensor in expected.items()}
    return {name: _widened(found[name]).to(tensor.device) for name, tensor in expected.items()}, expected


def leaf(name: str) -> str:
    """`boxes`, of `output.0.boxes`."""
    return name.rpartition(".")[2]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().float() if tensor.is_floating_point() else tensor


def _walk(item: object, name: str, parents: tuple[int, ...]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(item, Tensor):
        yield name or "output", torch.view_as_real(item.resolve_conj()) if item.is_complex() else item
    elif id(item) not in parents:
        for part_name, part in _parts(item, name):
            yield from _walk(part, part_name, (*parents, id(item)))


def _parts(item: object, name: str) -> list[tuple[str, object]]:
    if isinstance(item, list | tuple):
        return [(f"{name or 'output'}.{index}", part) for index, part in enumerate(item)]
    caches = sys.modules.get("transformers.cache_utils")
    if caches and isinstance(item, caches.Cache):
        return []
    if not isinstance(item, Mapping):
        tensors = tensors_in(item)
        if not (tensors and getattr(item, "__dict__", None)):
            return _parts(tensors, name)
        item = vars(item)
    keys = sorted(item, key=lambda key: key != "logits")
    return [(f"{name}.{key}" if name else str(key), item[key]) for key in keys]
