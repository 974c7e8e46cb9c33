"""Finds where each row of the base's matrices lies in the model, by its values.

The converter renames, permutes, transposes, splits and stacks tensors, but an output channel nearly always stays one
row. ggml quantizes row by row, so each row's blocks can simply be moved to where the base has that row.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf, prod

import numpy as np
from numpy.typing import NDArray

from analyzer import QuantplanError
from analyzer.errors import listed

from ...formats.layout import Layout, bands
from ..writer import FloatModel
from .base_file import HOW_TO_MAKE_ONE, BaseFile, BaseTensor
from .digests import Digest, Keys, digest, pair

Rows = NDArray[np.intp]

_MOST = 0.5  # fewer equal rows than this share are a coincidence, such as rows of zeros


@dataclass(frozen=True)
class Piece:
    """Rows of a base tensor that one parameter holds."""

    parameter: str
    layout: Layout  # how the parameter must be seen for them to be its rows
    rows: Rows  # in the parameter
    places: Rows  # in the base tensor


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


def match(base: BaseFile, model: FloatModel) -> dict[str, list[Piece]]:
    """The pieces of each of the base's matrices; none for one that was not found. Refuses another model's base."""
    matrices = sorted((tensor for tensor in base.tensors if tensor.is_matrix), key=in_block_order)
    sources = list(_sources(model, base, {tensor.width for tensor in matrices}))
    index = _Index(sources)
    digests = {tensor.name: digest(tensor.bands(), base.precision) for tensor in matrices}
    pieces = {name: _take(found.keys, index) for name, found in digests.items()}

    sizes = {tensor.name: prod(tensor.shape) for tensor in matrices}
    if sum(size for name, size in sizes.items() if pieces[name]) < _MOST * sum(sizes.values()):
        raise another_model(base, "most of its weights are not this model's")
    used = {piece.parameter for found in pieces.values() for piece in found}
    unused = [source for source in sources if source.parameter not in used]
    leftovers = {(source.parameter, source.layout) for source in sources if source.is_free.any()}
    changed = [
        tensor.name
        for tensor in matrices
        if _has_changed_rows(tensor, pieces[tensor.name], leftovers)
        or (not pieces[tensor.name] and _was_trained(tensor, digests[tensor.name], unused))
    ]
    if changed:
        raise another_model(base, f"the weights differ in {listed(changed, 3)}")
    return pieces


def _sources(model: FloatModel, base: BaseFile, widths: set[int]) -> Iterator[_Source]:
    for name, parameter in model.module.named_parameters():
        shape = tuple(parameter.shape)
        if len(shape) < 2 or not parameter.numel():
            continue
        layouts = [Layout(shape, (axis,)) for axis in (len(shape) - 1, len(shape) - 2) if shape[axis] in widths]
        weight = model.read(name).detach() if layouts else parameter
        for layout in layouts:
            rows = layout.rows(weight)
            yield _Source(name, layout, digest((rows[band] for band in bands(rows)), base.precision))


def _take(keys: Keys, index: _Index) -> list[Piece]:
    """Rows that are still free go first, so that twin layers pair in order. A copy, as of a tied head, takes any."""
    holders = index.holders(keys)
    for only_free in (True, False):
        taken, missing = [], np.arange(len(keys))
        for source in holders:
            offered = np.flatnonzero(source.is_free | (not only_free))
            found = pair(keys[missing], source.digest.keys[offered])
            if (found >= 0).any():
                taken.append((source, offered[found[found >= 0]], missing[found >= 0]))
                missing = missing[found < 0]
            if not len(missing):
                break
        if len(missing) < _MOST * len(keys):
            for source, rows, _ in taken:
                source.is_free[rows] = False
            return [Piece(source.parameter, source.layout, rows, places) for source, rows, places in taken]
    return []


def _has_changed_rows(tensor: BaseTensor, pieces: list[Piece], leftovers: set[tuple[str, Layout]]) -> bool:
    """Rows that only the base has are padding, unless the model has rows left over too."""
    is_whole = sum(len(piece.rows) for piece in pieces) == tensor.height
    return not is_whole and any((piece.parameter, piece.layout) in leftovers for piece in pieces)


def _was_trained(tensor: BaseTensor, found: Digest, unused: list[_Source]) -> bool:
    """Whether a matrix that was not found has counterparts of its shape, but is no scaled or reordered copy of one."""
    if not tensor.is_weight:
        return False
    alike = [each for each in unused if (each.layout.height, each.layout.width) == (tensor.height, tensor.width)]
    return bool(alike) and all(each.digest.negatives != found.negatives for each in alike)


def in_block_order(tensor: BaseTensor) -> list[float]:
    """What is in no block comes first, apart from the last norm."""
    numbers = [float(number) for number in re.findall("[0-9]+", tensor.name)]
    return [inf] if tensor.name.startswith("output_norm") else numbers


def another_model(base: BaseFile, cause: str) -> QuantplanError:
    return QuantplanError(
        f"The base {base.path} is another model or fine-tune, or is damaged: {cause}. "
        f"{HOW_TO_MAKE_ONE}, from the very weights that you quantize."
    )
