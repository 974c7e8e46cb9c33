"""Rounds the weights of the layers that read one input."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats.grid import Grid
from ..formats.layout import bands
from ..formats.number_format import format_of
from ..formats.tensor import QuantizedTensor, round_to_nearest
from ..runtime.nearest import Nearest
from ..runtime.quantizers import WeightQuantizer
from .feedback import Correlations
from .gptq import compensating_codes

_ELEMENTS_ON_A_CPU, _ELEMENTS_ELSEWHERE = 2**24, 2**26  # in one sweep over the columns


class Unrounded(NamedTuple):
    quantizer: WeightQuantizer
    weight: Tensor
    balance: Tensor | None


class _Band(NamedTuple):
    rows: Tensor
    tensor: QuantizedTensor  # whose codes are yet to be filled in
    place: slice

    @property
    def spread(self) -> Grid:
        tensor = self.tensor
        return tensor.grid.band(self.place).spread(tensor.spec.group_size, tensor.layout.width, tensor.balance)


def wants_statistics(quantizer: WeightQuantizer) -> bool:
    return quantizer.spec.rounding == "gptq"


def round_weights(weights: Sequence[Unrounded], nearest: Nearest, inputs: Correlations | None) -> list[QuantizedTensor]:
    """Those of one format share their sweeps over the columns, which cost as much for a few rows as for many."""
    tensors = []
    alike: dict[object, list[_Band]] = defaultdict(list)
    for quantizer, weight, balance in weights:
        spec, layout = quantizer.spec, quantizer.layout
        if not wants_statistics(quantizer):
            tensors.append(nearest.round(quantizer, weight, balance))
        elif inputs is None:
            scales = nearest.fit(quantizer, weight, balance, torch.ones(1, 1, device=weight.device))
            tensors.append(round_to_nearest(weight, spec, layout, scales, balance))
        else:
            rows, scales = layout.rows(weight), nearest.fit(quantizer, weight, balance, inputs.importance(layout))
            codes = torch.empty(rows.shape, dtype=format_of(spec).code_type, device=rows.device)
            tensors.append(tensor := QuantizedTensor(spec, layout, codes, scales, balance))
            places = bands(rows, _room(rows)) if inputs.groups == 1 else [slice(None)]
            alike[spec, layout.runs] += [_Band(rows[place], tensor, place) for place in places]
    for sweep in (each for same in alike.values() for each in _sweeps(same)):
        assert inputs
        _fill_in(sweep, inputs)
    return tensors


def _fill_in(sweep: list[_Band], inputs: Correlations) -> None:
    first = sweep[0].tensor
    feedback = inputs.feedback(first.layout, first.format.together)
    codes = compensating_codes([(band.rows, band.spread) for band in sweep], first.format, feedback)
    for band, own in zip(sweep, codes, strict=True):
        band.tensor.codes[band.place] = own


def _sweeps(alike: list[_Band]) -> Iterator[list[_Band]]:
    sweep: list[_Band] = []
    for band in alike:
        if sweep and sum(each.rows.numel() for each in (*sweep, band)) > _room(band.rows):
            yield sweep
            sweep = []
        sweep.append(band)
    yield sweep


def _room(rows: Tensor) -> int:
    return _ELEMENTS_ON_A_CPU if rows.device.type == "cpu" else _ELEMENTS_ELSEWHERE
