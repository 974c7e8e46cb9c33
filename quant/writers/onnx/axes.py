"""The axes of an exported file's inputs, and ways to try other sizes."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from analyzer.errors import raise_if_out_of_memory

from ...evaluation.numbers import energy, squared_gap
from .signature import Signature

_MAX_ERROR = 1e-3  # between two float runs of one computation
_WORDS = ("batch", "sequence", "width")
_IMAGE_WORDS = ("batch", "channels", "height", "width")

Function = Callable[[list[Tensor]], tuple[Tensor, ...]]
Place = tuple[int, int]  # an input's position, and one of its axes


def name_axes(model: ir.Model, signature: Signature, ranges: Mapping[Any, Any]) -> None:
    """Names the free axes, and fixes those to which torch's `ranges` leave one size."""
    graph = model.graph
    sizes: dict[str, str | int] = {
        str(symbol): int(each.lower) for symbol, each in ranges.items() if each.is_singleton()
    }
    for name, value in zip(signature.inputs, graph.inputs, strict=True):
        for axis, size in enumerate(value.shape or ()):
            symbol = str(size)
            if symbol.isdigit():  # torch 2.6 spells a fixed size as a symbol
                sizes[symbol] = int(symbol)
            elif symbol not in sizes:
                word = signature.declared.get(name, {}).get(axis) or _word(signature, name, axis)
                # Only axes that the exporter proved equal share a name.
                sizes[symbol] = f"{name}_{word}" if word in sizes.values() else word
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
