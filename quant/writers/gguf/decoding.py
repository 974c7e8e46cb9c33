"""Reads a GGUF file's tensors back into the model's, by the way that matching found between them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from analyzer import QuantplanError

from ...runtime.quantization import PreparedLayer
from ..writer import FloatModel
from .base_file import BaseFile, BaseTensor, tensors_in_file
from .matching import Piece
from .vectors import VectorPiece


class FileTensors:
    """What was not matched keeps the model's own values, and `is_whole` tells of that."""

    def __init__(
        self,
        parts: Sequence[Path],
        base: BaseFile,
        matrices: Mapping[str, list[Piece]],
        vectors: Mapping[str, list[VectorPiece]],
        model: FloatModel,
    ) -> None:
        tensors = {name: tensor for path in parts for name, tensor in tensors_in_file(path).items()}
        for each in base.tensors:
            if each.name in matrices and (each.name not in tensors or tensors[each.name].shape != each.shape):
                raise QuantplanError(
                    f"{parts[0]} was not made from this model: it has no {each.name} of the shape {list(each.shape)}. "
                    "Give the model that it was made from."
                )
        self._model = model
        self._state = model.module.state_dict(keep_vars=True)
        self._matrices: dict[Tensor, list[tuple[BaseTensor, Piece]]] = defaultdict(list)
        self._vectors: dict[Tensor, list[tuple[BaseTensor, VectorPiece]]] = defaultdict(list)
        for name, tensor in tensors.items():
            for piece in matrices.get(name, []):
                self._matrices[self._state[piece.parameter]].append((tensor, piece))
            for part in vectors.get(name, []):
                self._vectors[self._state[part.parameter]].append((tensor, part))

    def is_whole(self, name: str) -> bool:
        """Whether the file gives every element of this parameter or buffer."""
        own = self._state[name]
        if matrices := self._matrices.get(own):
            layout = matrices[0][1].layout
            rows = np.concatenate([piece.rows for _, piece in matrices if piece.layout == layout])
            return len(np.unique(rows)) == layout.height
        is_found = np.zeros(own.numel() if own in self._vectors else 1, bool)
        for _, piece in self._vectors.get(own, []):
            is_found[piece.rows] = True
        return bool(is_found.all())

    def weight(self, layer: PreparedLayer, name: str) -> Tensor:
        return self.tensor(name, is_looked_up=layer.place.kind == "embedding")

    def tensor(self, name: str, is_looked_up: bool = False) -> Tensor:
        own = self._state[name]
        if self.is_whole(name):
            values = torch.empty(own.shape)
        else:
            values = self._model.read(name).to("cpu", torch.float32, copy=True).contiguous()
        # A tied weight may be in the file twice. The copy that llama.cpp uses for this purpose comes last.
        copies = sorted(self._matrices.get(own, []), key=lambda each: ("embd" in each[0].name) == is_looked_up)
        for tensor, piece in copies:
            values = piece.layout.stored(_filled(piece.layout.rows(values), tensor, piece)).contiguous()
        for tensor, part in self._vectors.get(own, []):
            found = tensor.flat()[part.places]
            for undo in part.undo:
                found = undo(found)
            values.view(-1)[part.rows] = found
        return values


def _filled(rows: Tensor, tensor: BaseTensor, piece: Piece) -> Tensor:
    start = 0
    for band in tensor.bands():
        is_here = (start <= piece.places) & (piece.places < start + len(band))
        factors = torch.from_numpy(piece.factors[is_here, None])
        rows[piece.rows[is_here]] = band[piece.places[is_here] - start].float() / factors
        start += len(band)
    return rows
