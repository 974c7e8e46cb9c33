"""Which sizes an exported file's inputs may have."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from analyzer.errors import raise_if_out_of_memory

from ...evaluation.numbers import energy, squared_gap
from .signature import Signature

_LEAST_TRACED = 2  # torch assumes this much of most axes
_MAX_ERROR = 1e-3  # between two float runs of one computation
_WORDS = ("batch", "sequence", "width")
_IMAGE_WORDS = ("batch", "channels", "height", "width")

Function = Callable[[list[Tensor]], tuple[Tensor, ...]]
Place = tuple[int, int]  # an input's position, and one of its axes


class Limit(NamedTuple):
    label: str
    relation: str
    size: int

    def __str__(self) -> str:
        return f"{self.label} {self.relation} {self.size}"


def name_axes(model: ir.Model, signature: Signature, ranges: Mapping[Any, Any]) -> list[Limit]:
    """Names the free axes, and fixes those that the model's code fixed. Returns the limits of the rest.

    `ranges` has the sizes for which the code takes the example's path. torch's own file says nothing of them.
    """
    graph, known = model.graph, {str(symbol): each for symbol, each in ranges.items()}
    sizes: dict[str, str | int] = {symbol: int(each.lower) for symbol, each in known.items() if each.is_singleton()}
    limits = []
    for name, value in zip(signature.inputs, graph.inputs, strict=True):
        for axis, size in enumerate(value.shape or ()):
            symbol = str(size)
            if symbol.isdigit():  # torch 2.6 spells a fixed size as a symbol
                sizes[symbol] = int(symbol)
            elif symbol not in sizes:
                word = signature.declared.get(name, {}).get(axis) or _word(signature, name, axis)
                # Only axes that the exporter proved equal share a name.
                sizes[symbol] = label = f"{name}_{word}" if word in sizes.values() else word
                if (bounds := known.get(symbol)) and bounds.lower > _LEAST_TRACED:
                    limits.append(Limit(label, ">=", int(bounds.lower)))
                if bounds and bounds.upper.is_Integer:
                    limits.append(Limit(label, "<=", int(bounds.upper)))
    results = [output for node in graph for output in node.outputs]
    for value in (*graph.inputs, *results):
        if value.shape is not None:
            value.shape = ir.Shape(
                [each if isinstance(each, int) else sizes.get(str(each), each) for each in value.shape]
            )
    if any(node.op_type in ("LSTM", "GRU", "RNN") for node in graph):
        # The exporter gives their results the example's length. The runtime can work the shapes out itself.
        for value in results:
            value.shape = value.shape and ir.Shape([None if isinstance(size, int) else size for size in value.shape])
    return limits


def _word(signature: Signature, name: str, axis: int) -> str:
    if name in signature.lone_images:
        return _IMAGE_WORDS[axis + 1]
    rank = signature.inputs[name].dim()
    if rank <= 4:
        return (_IMAGE_WORDS if rank == 4 else _WORDS)[axis]
    return f"axis_{axis}" if axis else "batch"


def fixed_sizes(model: ir.Model) -> dict[Place, int]:
    shapes = enumerate(value.shape or () for value in model.graph.inputs)
    return {(at, axis): size for at, shape in shapes for axis, size in enumerate(shape) if isinstance(size, int)}


def wrong_sizes(model: ir.Model, tensors: list[Tensor], function: Function, traced: Function) -> Iterator[str]:
    """Sizes at which the code takes another path than the traced one. torch notices neither `> 1` nor a parity."""
    for label, places in _like_axes(model, tensors).items():
        at, axis = places[0]
        for size in (1, tensors[at].shape[axis] + 1):
            inputs = _with_size(tensors, places, size)
            expected = attempt(function, inputs)
            if expected is not None and not agree(attempt(traced, inputs), expected):
                yield f"{label} = {size}"


def real_limits(model: ir.Model, tensors: list[Tensor], function: Function, limits: list[Limit]) -> list[Limit]:
    """Without the least sizes that the model needs anyway, as a convolution needs room for its kernel."""
    axes = _like_axes(model, tensors)

    def is_models_own(limit: Limit) -> bool:
        is_least = limit.relation == ">=" and limit.label in axes
        return is_least and attempt(function, _with_size(tensors, axes[limit.label], limit.size - 1)) is None

    return [limit for limit in limits if not is_models_own(limit)]


def _like_axes(model: ir.Model, tensors: list[Tensor]) -> dict[str, list[Place]]:
    """The free axes, by name. Those of one position and size change together, as a mask does with its tokens."""
    labels: dict[tuple[int, int], str] = {}
    places: dict[str, list[Place]] = defaultdict(list)
    for at, (value, tensor) in enumerate(zip(model.graph.inputs, tensors, strict=True)):
        for axis, size in enumerate(value.shape or ()):
            if not isinstance(size, int):
                places[labels.setdefault((axis, tensor.shape[axis]), str(size))].append((at, axis))
    return dict(places)


def _with_size(tensors: list[Tensor], places: list[Place], size: int) -> list[Tensor]:
    changed = list(tensors)
    for at, axis in places:
        changed[at] = resized(changed[at], axis, size)
    return changed


def resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Cut short, or continued from its start."""
    return tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])


def attempt(function: Function, tensors: list[Tensor]) -> tuple[Tensor, ...] | None:
    """None if the code refuses these sizes."""
    try:
        return function([tensor.clone() for tensor in tensors])
    except (RuntimeError, ValueError, AssertionError, IndexError) as error:
        raise_if_out_of_memory(error)
        return None


def agree(found: tuple[Tensor, ...] | None, expected: tuple[Tensor, ...]) -> bool:
    if found is None or [each.shape for each in found] != [each.shape for each in expected]:
        return False
    pairs = ((one.float().nan_to_num(), other.float().nan_to_num()) for one, other in zip(found, expected, strict=True))
    return all(squared_gap(one, other) <= _MAX_ERROR**2 * energy(other) for one, other in pairs)
