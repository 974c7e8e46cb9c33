"""Puts our blocks where the base has each row."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...formats.ggml.types import mxfp4_blocks
from ...formats.layout import Layout, bands
from ...formats.number_format import Scales
from ...formats.tensor import QuantizedTensor, round_to_nearest
from .base_file import BaseTensor
from .container import bytes_of
from .matching import Piece
from .tensor_types import Choice


def filled(
    tensor: BaseTensor, choice: Choice, pieces: list[Piece], weight_of: Callable[[str], QuantizedTensor]
) -> tuple[NDArray[np.uint8], bool]:
    """The tensor's bytes, and whether any rows had no blocks of ours and were rounded from the base's values."""
    if (weight := choice.weight) is None:
        return tensor.raw(), False
    content = np.empty((tensor.height, bytes_of(tensor, choice.type) // tensor.height), np.uint8)
    is_missing = np.ones(tensor.height, bool)
    for piece in pieces:
        ours = weight_of(piece.parameter)
        if (ours.spec.format, ours.layout) != (weight.format, piece.layout):
            continue
        for band in bands(ours.codes[: len(piece.rows)]):
            rows, places = piece.rows[band], piece.places[band]
            scales = {name: each[rows] for name, each in ours.scales.items()}
            scales, is_lost = _scaled(scales, torch.from_numpy(piece.factors[band, None]), weight.bits)
            codes = ours.codes.index_select(0, torch.as_tensor(rows))  # torch 2.6 has no [] for 8-bit floats
            content[places] = _blocks(replace(ours, codes=codes, scales=scales))
            is_missing[places] = is_lost.numpy()
    if not is_missing.any():
        return content, False
    start = 0
    for values in tensor.bands():
        if len(places := np.flatnonzero(is_missing[start : start + len(values)])):
            layout = Layout((len(places), tensor.width), (1,))
            content[start + places] = _blocks(round_to_nearest(values[places], weight, layout))
        start += len(values)
    return content, True


def _scaled(scales: Scales, factors: Tensor, bits: int) -> tuple[Scales, Tensor]:
    """Only the float16 scales change. Also returns the rows where those are too coarse for the codes to stay."""
    exact = {name: each.float() * factors for name, each in scales.items() if each.dtype == torch.float16}
    is_lost = torch.zeros(len(factors), dtype=torch.bool)
    for each in exact.values():
        is_lost |= ~((each.half() - each).norm(dim=1) <= each.norm(dim=1) * 2.0**-bits)
    return scales | {name: each.half() for name, each in exact.items()}, is_lost


def _blocks(tensor: QuantizedTensor) -> NDArray[np.uint8]:
    is_mxfp4 = tensor.spec.format == "mxfp4"
    return (mxfp4_blocks(tensor.codes, tensor.scales) if is_mxfp4 else tensor.pack()["blocks"]).numpy()
