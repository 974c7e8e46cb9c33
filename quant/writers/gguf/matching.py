"""Finds where each row of the base's matrices lies in the model, by its values.

The converter renames, permutes, transposes, splits, stacks and scales tensors, but an output channel nearly always
stays one row. ggml quantizes row by row, so each row's blocks can simply be moved to where the base has that row.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...formats.layout import Layout, bands
from ..writer import FloatModel
from .base_file import BaseFile, BaseTensor
from .digests import Digest, Floats, Keys, digest, factors_between, pair

Rows = NDArray[np.intp]

_MOST = 0.5  # fewer equal rows than this share are a coincidence, such as rows of zeros
_ROWS_THAT_TELL_COLUMNS_APART = 512


@dataclass(frozen=True)
class Piece:
    """Rows of a base tensor that one parameter holds."""

    parameter: str
    layout: Layout  # how the parameter must be seen for them to be its rows
    rows: Rows  # in the parameter
    places: Rows  # in the base tensor
    factors: Floats  # by which the converter has multiplied each row
    is_copy: bool  # an earlier tensor of the base has these rows too

    @property
    def is_scaled(self) -> bool:
        return bool((self.factors != 1).any())


class Matrices(NamedTuple):
    pieces: dict[str, list[Piece]]  # of each of the base's matrices; none for one that was not found
    changed: list[str]  # those that the model has with other values
    spare: int  # how many of the model's weights are in rows that the base lacks


@dataclass(eq=False)
class _Source:
    """A parameter, seen by rows or by columns."""

    parameter: str
    layout: Layout
    digest: Digest
    is_free: NDArray[np.bool_] = field(init=False)  # for each row, whether no base tensor has taken it yet

    def __post_init__(self) -> None:
        self.is_free = np.ones(self.layout.height, bool)


class _Index:
    """Which sources have a given row."""

    def __init__(self, sources: list[_Source]) -> None:
        distinct = [np.unique(source.digest.keys) for source in sources]
        keys = np.concatenate([np.empty(0, np.int64), *distinct])
        order = np.argsort(keys)
        self.sources, self.keys = sources, keys[order]
        self.owners = np.repeat(np.arange(len(sources), dtype=np.int32), [len(each) for each in distinct])[order]

    def holders(self, keys: Keys) -> list[_Source]:
        """Those with the most of these rows first, and of equals the earliest in the model."""
        distinct = np.unique(keys)
        first, last = (np.searchsorted(self.keys, distinct, side) for side in ("left", "right"))
        counts = np.zeros(len(self.sources), np.intp)
        while (left := first < last).any():
            first, last = first[left], last[left]
            counts += np.bincount(self.owners[first], minlength=len(counts))
            first = first + 1
        return [self.sources[index] for index in np.argsort(-counts, kind="stable") if counts[index]]


def match(base: BaseFile, model: FloatModel) -> Matrices:
    matrices = [tensor for tensor in base.in_block_order() if tensor.is_weight]
    sources = list(_sources(model, base, {tensor.width for tensor in matrices}))
    index, pieces, changed = _Index(sources), {}, []
    digests = {tensor: digest(tensor.bands(), base.precision) for tensor in matrices}
    for tensor, found in digests.items():
        pieces[tensor.name] = _take(found, index) or _take_reordered(tensor, found, sources, model, base.precision)

    used = {(piece.parameter, piece.layout.summed_axes) for found in pieces.values() for piece in found}
    placed = {parameter for parameter, _ in used}
    unused = [source for source in sources if source.parameter not in placed]
    leftovers = {
        source.parameter: int(source.is_free.sum()) * source.layout.width
        for source in sources
        if source.is_free.any() and (source.parameter, source.layout.summed_axes) in used
    }
    for tensor, found in digests.items():
        if own := pieces[tensor.name]:  # rows that only the base has are padding, unless the model has some left too
            is_whole = sum(len(piece.rows) for piece in own) == tensor.height
            is_changed = not is_whole and any(piece.parameter in leftovers for piece in own)
        else:
            alike = _alike(tensor, unused)
            is_changed = bool(alike) and all(each.digest.negatives != found.negatives for each in alike)
        if is_changed and not base.is_draft(tensor):
            changed.append(tensor.name)
    leftovers |= {source.parameter: source.layout.height * source.layout.width for source in unused}
    return Matrices(pieces, changed, sum(leftovers.values()))


def _sources(model: FloatModel, base: BaseFile, widths: set[int]) -> Iterator[_Source]:
    for name, parameter in model.module.named_parameters():
        shape = tuple(parameter.shape)
        if len(shape) < 2 or not parameter.numel():
            continue
        layouts = [Layout(shape, (axis,)) for axis in (len(shape) - 1, len(shape) - 2) if shape[axis] in widths]
        weight = model.read(name).detach() if layouts else parameter
        for layout in layouts:
            yield _Source(name, layout, _digest_of(layout.rows(weight), base.precision))


def _digest_of(rows: Tensor, precision: torch.dtype) -> Digest:
    return digest((rows[band] for band in bands(rows)), precision)


def _take(wanted: Digest, index: _Index) -> list[Piece]:
    """Rows that are still free go first, so that twin layers pair in order. A copy, as of a tied head, takes any."""
    holders = index.holders(wanted.keys)
    for is_copy in (False, True):
        taken, missing = [], np.arange(len(wanted.keys))
        for source in holders:
            offered = np.flatnonzero(source.is_free | is_copy)
            found = pair(wanted.keys[missing], source.digest.keys[offered])
            rows, places = offered[found[found >= 0]], missing[found >= 0]
            factors = factors_between(source.digest.marks[rows], wanted.marks[places], source.layout.width)
            if (fits := ~np.isnan(factors)).any():
                piece = Piece(source.parameter, source.layout, rows[fits], places[fits], factors[fits], is_copy)
                taken.append((source, piece))
                missing = np.setdiff1d(missing, piece.places, assume_unique=True)
            if not len(missing):
                break
        if len(missing) < _MOST * len(wanted.keys):
            for source, piece in taken:
                source.is_free[piece.rows] = False
            return [piece for _, piece in taken]
    return []


def _take_reordered(
    tensor: BaseTensor, wanted: Digest, sources: list[_Source], model: FloatModel, precision: torch.dtype
) -> list[Piece]:
    """Of a matrix that has the rows of a parameter in their order, but its columns in another."""
    for source in _alike(tensor, sources):
        if source.is_free.all() and source.digest.negatives == wanted.negatives:
            weight, theirs = model.read(source.parameter).detach(), next(tensor.bands())[:_ROWS_THAT_TELL_COLUMNS_APART]
            ours = source.layout.rows(weight)[: len(theirs)]
            columns = pair(_digest_of(theirs.T, precision).keys, _digest_of(ours.T, precision).keys)
            if (columns >= 0).all():
                layout = replace(source.layout, runs=_in_runs(columns))
                reordered = _Source(source.parameter, layout, _digest_of(layout.rows(weight), precision))
                if pieces := _take(wanted, _Index([reordered])):
                    source.is_free = reordered.is_free
                    return pieces
    return []


def _in_runs(columns: Rows) -> tuple[int, ...]:
    """The same order, told by the longest equal runs of neighbours."""
    starts = np.flatnonzero(np.diff(columns, prepend=-2) != 1)
    length = np.gcd.reduce([*starts, *columns[starts], len(columns)])
    return tuple((columns[::length] // length).tolist()) if length < len(columns) else ()


def _alike(tensor: BaseTensor, sources: list[_Source]) -> list[_Source]:
    return [each for each in sources if (each.layout.height, each.layout.width) == (tensor.height, tensor.width)]
