"""Finds the base's norms, biases and other small tensors in the model, by their values.

The converter may store what the model computes from one, such as a norm's `1 + weight`. The graph shows those steps.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from analyzer import Graph, Node, Value
from analyzer.errors import listed
from analyzer.ir import ops

from ..writer import FloatModel
from .base_file import FLOAT_TYPES, BaseFile, BaseTensor
from .matching import Piece, Rows, another_model, in_block_order

Change = Callable[[Tensor], Tensor]

_MAX_ELEMENTS = 2**20
_LEAST_TOLERANCE = 1e-5


@dataclass(frozen=True)
class VectorPiece:
    """Elements of a base tensor that one parameter or buffer holds, with both flattened."""

    parameter: str
    rows: Rows | slice  # in the parameter
    places: Rows | slice  # in the base tensor
    undo: tuple[Change, ...] = ()  # from the base's values to the parameter's


@dataclass(frozen=True)
class _Form:
    """A parameter, or what the model computes from it alone."""

    parameter: str
    values: Tensor
    tolerance: float
    undo: tuple[Change, ...] = ()

    def equals(self, values: Tensor, other: Tensor, tolerance: float) -> bool:
        margin = max(self.tolerance, tolerance)
        return values.shape == other.shape and torch.allclose(values, other, rtol=margin, atol=margin**2)


def tensors_read(graph: Graph, model: FloatModel) -> dict[str, Value]:
    """What the model reads of all that a checkpoint holds, in the order in which it does."""
    saved = model.module.state_dict(keep_vars=True)
    values = (value for node in graph for value in node.inputs if value.origin in ("parameter", "buffer"))
    return {value.name: value for value in values if value.name in saved and value.numel and not value.is_integer}


def match_vectors(
    base: BaseFile, matrices: Mapping[str, list[Piece]], model: FloatModel, graph: Graph
) -> dict[str, list[VectorPiece]]:
    """The pieces of each of the base's other tensors that was found. Refuses a base whose norms or biases differ."""
    placed = {piece.parameter for pieces in matrices.values() for piece in pieces}
    free = {
        name: list(_forms(value, _Form(name, stored.flatten().float(), _tolerance(stored.dtype))))
        for name, value in tensors_read(graph, model).items()
        if name not in placed and value.numel <= _MAX_ELEMENTS
        for stored in [model.read(name).detach().cpu()]
    }
    small = [each for each in base.tensors if each.type in FLOAT_TYPES and 0 < prod(each.shape) <= _MAX_ELEMENTS]
    others = sorted((each for each in small if not matrices.get(each.name)), key=in_block_order)
    found, differing = {}, []
    for tensor in others:  # biases first, so that none is taken for another tensor that is all zeros
        if pieces := _by_its_matrix(tensor, matrices, free):
            found[tensor.name] = pieces
            if not all(_agrees(tensor, piece, free[piece.parameter][0]) for piece in pieces):
                differing.append(tensor.name)
    for piece in (piece for pieces in found.values() for piece in pieces):
        free.pop(piece.parameter, None)
    for tensor in others:
        if tensor.name not in found and (form := _first_equal(tensor, free, lambda values: values)):
            found[tensor.name] = [VectorPiece(form.parameter, slice(None), slice(None), form.undo)]
            del free[form.parameter]
    sizes = {len(forms[0].values) for forms in free.values()}
    for tensor in others:
        has_counterpart = tensor.name not in found and "norm" in tensor.name and prod(tensor.shape) in sizes
        if has_counterpart and not _first_equal(tensor, free, lambda values: values.sort().values):  # only reordered
            differing.append(tensor.name)
    if differing:
        raise another_model(base, f"the norms or biases differ in {listed(differing, 3)}")
    return found


def _by_its_matrix(
    tensor: BaseTensor, matrices: Mapping[str, list[Piece]], free: Mapping[str, list[_Form]]
) -> list[VectorPiece]:
    """A bias is cut, joined and reordered as the rows of its matrix are."""
    pieces = []
    for piece in matrices.get(tensor.name.removesuffix("bias") + "weight", []):
        bias = piece.parameter.removesuffix("weight") + "bias"
        fits = piece.places.max() < prod(tensor.shape)
        if fits and bias in free and len(free[bias][0].values) == piece.layout.height:
            pieces.append(VectorPiece(bias, piece.rows, piece.places))
    return pieces


def _agrees(tensor: BaseTensor, piece: VectorPiece, form: _Form) -> bool:
    return form.equals(form.values[piece.rows], tensor.flat()[piece.places], _tolerance(FLOAT_TYPES[tensor.type]))


def _first_equal(tensor: BaseTensor, free: Mapping[str, list[_Form]], seen_as: Change) -> _Form | None:
    values, tolerance = seen_as(tensor.flat()), _tolerance(FLOAT_TYPES[tensor.type])
    forms = (form for forms in free.values() for form in forms if len(form.values) == len(values))
    return next((form for form in forms if form.equals(seen_as(form.values), values, tolerance)), None)


def _forms(value: Value, form: _Form) -> Iterator[_Form]:
    yield form
    for node in value.users:
        if len(node.inputs) == 1 and (step := _step(node)):
            do, undo = step
            yield from _forms(node.output, _Form(form.parameter, do(form.values), form.tolerance, (undo, *form.undo)))


def _step(node: Node) -> tuple[Change, Change] | None:
    """What an op does to each element, and the way back."""
    number = node.args.get("other")
    if node.op in ops.COPIES | ops.RESHAPES:
        return torch.clone, torch.clone
    if node.op in ("neg", "exp"):
        return (torch.neg, torch.neg) if node.op == "neg" else (torch.exp, torch.log)
    if node.op == "add" and isinstance(number, int | float):
        return (lambda values: values + number), (lambda values: values - number)
    if node.op == "mul" and isinstance(number, int | float) and number:
        return (lambda values: values * number), (lambda values: values / number)
    return None


def _tolerance(dtype: torch.dtype) -> float:
    return max(torch.finfo(dtype).eps, _LEAST_TOLERANCE)
