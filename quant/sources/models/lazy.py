"""A Hugging Face model whose parameters stay on disk until they are asked for."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ...execution.weight_store import set_tensor
from .saved_names import Conversion, conversions
from .shards import SavedTensors

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Unread:
    """Stands for a saved tensor in `from_pretrained`, which then does all its work but with shapes alone."""

    def __init__(self, outline: Tensor) -> None:
        self._outline = outline

    def __getattr__(self, name: str) -> object:
        return getattr(self._outline, name)

    def __getitem__(self, everything: object) -> "Unread":
        return self

    def to(self, device: object = None, dtype: torch.dtype | None = None) -> Tensor:
        return self._outline.to(dtype=dtype)


class LazyWeights:
    """Finishes a model that was loaded from `Unread` tensors, and reads its parameters by name."""

    def __init__(self, model: "PreTrainedModel", saved: SavedTensors) -> None:
        self._model, self._saved = model, saved
        tensors = model.state_dict(keep_vars=True)
        self._dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
        made_by = {
            name: conversion
            for conversion in conversions(model, saved.outline)
            for name in conversion.apply(model, saved.outline.__getitem__)
            if name in tensors
        }
        # A tied tensor is saved under one of its names, and is read under all.
        saved_as = {id(tensors[name]): name for name in made_by}
        self._origins: dict[str, tuple[Conversion, str]] = {
            name: (made_by[twin], twin) for name, tensor in tensors.items() if (twin := saved_as.get(id(tensor)))
        }
        self._unsaved: dict[str, Tensor] = {}
        self._tie_copies()
        self._read_buffers()
        self._set_unsaved_aside()

    def read(self, name: str) -> Tensor:
        if name in self._unsaved:
            return self._unsaved[name].clone()
        conversion, made_as = self._origins[name]
        dtype = self._dtypes[name]
        return conversion.apply(self._model, lambda part: self._saved.read(part).to(dtype))[made_as]

    def _tie_copies(self) -> None:
        """`from_pretrained` ties two saved tensors only if they are equal, which it could not see."""
        ties = self._model.all_tied_weights_keys
        for copy, original in list(ties.items()):
            shared = self._model.get_parameter_or_buffer(original)
            if self._model.get_parameter_or_buffer(copy) is shared:
                continue
            if copy in self._origins and original in self._origins and self.read(copy).equal(self.read(original)):
                set_tensor(self._model, copy, shared)
            else:
                del ties[copy]

    def _read_buffers(self) -> None:
        for name, buffer in list(self._model.named_buffers(remove_duplicate=False)):
            if buffer.is_meta:
                set_tensor(self._model, name, self.read(name))

    def _set_unsaved_aside(self) -> None:
        """What the files lack got initial values. Those are kept here, so that no parameter is an exception."""
        hollow: dict[int, nn.Parameter] = {}
        for name, parameter in list(self._model.named_parameters(remove_duplicate=False)):
            if not parameter.is_meta:
                self._unsaved[name] = parameter.detach()
                on_meta = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
                set_tensor(self._model, name, hollow.setdefault(id(parameter), on_meta))
