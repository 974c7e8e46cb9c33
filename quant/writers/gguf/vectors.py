"""Finds the base's norms, biases and other small tensors in the model, by their values.

The converter may store what the model computes from one, such as a norm's `1 + weight`. The graph shows those steps.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from analyzer import Graph, Node, Value
from analyzer.ir import ops

from ..writer import FloatModel
from .base_file import FLOAT_TYPES, BaseFile, BaseTensor
from .matching import Piece, Rows

Change = Callable[[Tensor], Tensor]

_MAX_ELEMENTS = 2**20
_LEAST_TOLERANCE = 1e-5
_NORM_OF_HEADS = re.compile(r"(_[qkv]|ssm)_norm")  # the others are of the residual stream, which is never reordered
_BLOCK = re.compile(r"(.*?\.)?[0-9]+\.")


@dataclass(frozen=True)
class VectorPiece:
    """Elements of a base tensor that one parameter or buffer holds, with both flattened."""

    parameter: str
    rows: Rows | slice  # in the parameter
    places: Rows | slice  # in the base tensor
    undo: tuple[Change, ...] = ()  # from the base's values to the parameter's


class Vectors(NamedTuple):
    pieces: dict[str, list[VectorPiece]]  # of each of the base's other tensors that was found
    changed: list[str]  # the norms and biases that the model has with other values
    only_in_base: list[BaseTensor]  # those that it has nothing like
    only_in_model: list[str]  # those of a block that the base has nothing like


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


def block_of(parameter: str) -> str | None:
    """Its name up to the first number, such as `model.layers.7.`."""
    found = _BLOCK.match(parameter)
    return found[0] if found else None


def tensors_read(graph: Graph, model: FloatModel) -> dict[str, Value]:
    """What the model reads of all that a checkpoint holds, in the order in which it does."""
    saved = model.module.state_dict(keep_vars=True)
    values = (value for node in graph for value in node.inputs if value.origin in ("parameter", "buffer"))
    return {value.name: value for value in values if value.name in saved and value.numel and not value.is_integer}


def match_vectors(base: BaseFile, matrices: Mapping[str, list[Piece]], model: FloatModel, graph: Graph) -> Vectors:
    """A tensor in a block is sought in the model's block that has the same matrices."""
    placed = {piece.parameter for pieces in matrices.values() for piece in pieces}
    free = {
        name: list(_forms(value, _Form(name, stored.flatten().float(), _tolerance(stored.dtype))))
        for name, value in tensors_read(graph, model).items()
        if name not in placed and value.numel <= _MAX_ELEMENTS
        for stored in [model.read(name).detach().cpu()]
    }
    blocks: dict[object, set[str | None]] = defaultdict(set)
    for tensor in base.tensors:
        blocks[tensor.block] |= {block_of(piece.parameter) for piece in matrices.get(tensor.name, ()) if tensor.block}
    known = set().union(*blocks.values()) - {None}

    def near(tensor: BaseTensor) -> list[_Form]:
        wanted, size = blocks[tensor.block], prod(tensor.shape)
        names = [name for name, forms in free.items() if len(forms[0].values) == size]
        names = [name for name in names if (block_of(name) in wanted if wanted else block_of(name) not in known)]
        return [form for name in names for form in free[name]]

    small = (
        each for each in base.in_block_order() if each.type in FLOAT_TYPES and 0 < prod(each.shape) <= _MAX_ELEMENTS
    )
    others = [each for each in small if not (matrices.get(each.name) or base.is_draft(each))]
    found, changed = {}, []
    for tensor in others:  # biases first, so that none is taken for another tensor that is all zeros
        if pieces := _by_its_matrix(tensor, matrices, free):
            found[tensor.name] = pieces
            if not all(_agrees(tensor, piece, free[piece.parameter][0]) for piece in pieces):
                changed.append(tensor.name)
    for piece in (piece for pieces in found.values() for piece in pieces):
        free.pop(piece.parameter, None)
    of_heads = [each for each in others if "norm" not in each.name or _NORM_OF_HEADS.search(each.name)]
    for tensors, may_be_reordered in ((others, False), (of_heads, True)):
        for tensor in tensors:
            if tensor.name not in found and (equal := _first_equal(tensor, near(tensor), may_be_reordered)):
                found[tensor.name] = [equal]
                del free[equal.parameter]

    unfound = [each for each in others if each.name not in found]
    telling = [each for each in unfound if _is_telling(each.name)]
    changed += [each.name for each in telling if "norm" in each.name and near(each)]
    only_in_base = [each for each in telling if not near(each) and each.flat().unique().numel() > 1]
    settled = {block_of(piece.parameter) for pieces in found.values() for piece in pieces}.intersection(known)
    settled.difference_update(*(blocks[each.block] for each in unfound))
    varied = (name for name, forms in free.items() if _is_telling(name) and forms[0].values.unique().numel() > 1)
    return Vectors(found, changed, only_in_base, [name for name in varied if block_of(name) in settled])


def _is_telling(name: str) -> bool:
    """Norms and biases. The converter may work other small tensors into a form that the graph does not show."""
    return "norm" in name or name.endswith(".bias")


def _by_its_matrix(
    tensor: BaseTensor, matrices: Mapping[str, list[Piece]], free: Mapping[str, list[_Form]]
) -> list[VectorPiece]:
    """A bias is cut, joined and reordered as the rows of its matrix are."""
    pieces = []
    for piece in matrices.get(tensor.name.removesuffix("bias") + "weight", []):
        is_stack = not piece.parameter.endswith("weight")
        bias = f"{piece.parameter}_bias" if is_stack else piece.parameter.removesuffix("weight") + "bias"
        fits = piece.places.max() < prod(tensor.shape)
        if fits and not piece.is_scaled and bias in free and len(free[bias][0].values) == piece.layout.height:
            pieces.append(VectorPiece(bias, piece.rows, piece.places))
    return pieces


def _agrees(tensor: BaseTensor, piece: VectorPiece, form: _Form) -> bool:
    return form.equals(form.values[piece.rows], tensor.flat()[piece.places], _tolerance(FLOAT_TYPES[tensor.type]))


def _first_equal(tensor: BaseTensor, forms: list[_Form], may_be_reordered: bool) -> VectorPiece | None:
    """The converter may put heads in another order."""

    def order(values: Tensor) -> Rows | slice:
        return values.argsort(stable=True).numpy() if may_be_reordered else slice(None)

    values, tolerance = tensor.flat(), _tolerance(FLOAT_TYPES[tensor.type])
    places = order(values)
    for form in forms:
        if form.equals(form.values[rows := order(form.values)], values[places], tolerance):
            return VectorPiece(form.parameter, rows, places, form.undo)
    return None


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
