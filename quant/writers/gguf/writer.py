"""Gives each of the base's tensors its type from the plan, and fills it with our blocks."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from torch import Tensor

from analyzer import QuantplanError

from ...files import replacing
from ...formats.ggml.types import mxfp4_blocks
from ...formats.layout import Layout
from ...formats.tensor import QuantizedTensor, round_to_nearest
from ...planning.name_patterns import named
from ...planning.plan import Plan
from ...planning.specs import WeightSpec
from ...targets.llama_cpp import LlamaCpp
from ..writer import FloatModel, QuantizedModel, Writer
from .base_file import HOW_TO_MAKE_ONE, BaseTensor, check_is_gguf, read_base
from .container import Container, bytes_of
from .matching import is_weight, match

_SAFE = WeightSpec(format="q8_0")

_UNMATCHED = "These tensors of the base match none of the model's, so they are Q8_0 with plain rounding"
_UNMATCHED_IN_FLOAT = "These tensors of the base match none of the model's, and stay in float"
_NEEDS_FLOAT32 = "The converter left these tensors in float32, as llama.cpp needs them, so they stay so"
_MIXED = "These tensors hold several layers whose settings differ, so each has the most precise of them"
_ROUNDED_AGAIN = "These tensors cannot take all of our codes as they are, so plain rounding fills them in"
_ABSENT = "No tensor of the base matches these layers, so their settings are not used"


class _Choice(NamedTuple):
    weight: WeightSpec | None  # None if the tensor stays as the base has it
    note: str = ""


class _Blocks(NamedTuple):
    """A layer's weight in ggml's bytes, row by row."""

    format: str
    layout: Layout
    rows: Tensor


class GgufWriter(Writer):
    def __init__(self, path: Path, original: FloatModel, base: Path | None = None) -> None:
        super().__init__(path, original, base)
        assert base
        if path.exists() and path.samefile(base):
            raise QuantplanError(f"{path} is the base itself. Write to another file.")
        self.base = read_base(base)
        self.pieces = match(self.base, original)
        self.container = Container(self.base)

    @classmethod
    def check_setup(cls, base: Path | None) -> None:
        if base is None:
            raise QuantplanError(
                "A GGUF file takes its metadata and tokenizer from a base file. "
                f"{HOW_TO_MAKE_ONE}, and give it as --base F16.gguf."
            )
        check_is_gguf(base)

    def check(self, plan: Plan) -> None:
        target, cure = LlamaCpp(), "Make the plan with the recipe `gguf`, or one that extends it."
        if plan.transforms:
            raise QuantplanError(f"A GGUF file cannot follow the transform {plan.transforms[0].name}. {cure}")
        if products := [name for name, product in plan.matmuls.items() if product.quantized]:
            raise QuantplanError(f"A GGUF file holds no quantizers for products, such as {products[0]}. {cure}")
        for name, layer in plan.layers.items():
            if layer.quantized and (reason := target.refusal(layer)):
                raise QuantplanError(f"Cannot write {name} to a GGUF file: {reason}. {cure}")
        for names in target.fused(plan):
            if len({plan.layers[name].stored_form for name in names}) > 1:
                raise QuantplanError(f"A GGUF file keeps {named(names)} in one tensor. Give them one setting.")

    def size(self, plan: Plan) -> int:
        return self.container.size(self._types(self._choices(plan)))

    def write(self, model: QuantizedModel) -> list[str]:
        self.check(model.plan)
        choices, layers = self._choices(model.plan), self._quantized_layers(model.plan)
        notes: dict[str, list[str]] = defaultdict(list)
        blocks_of = lru_cache(maxsize=1)(partial(_layer_blocks, model))  # one layer may fill several tensors in a row

        def contents() -> Iterator[NDArray[np.uint8]]:
            for tensor in self.base.tensors:
                weight, note = choices[tensor.name]
                content, is_ours = self._filled(tensor, weight, layers, blocks_of) if weight else (tensor.raw(), True)
                if note or not is_ours:
                    notes[note or _ROUNDED_AGAIN].append(tensor.name)
                yield content

        with replacing(self.path) as scratch:
            self.container.write(scratch, self._types(choices), contents())
        found = {piece.parameter for pieces in self.pieces.values() for piece in pieces}
        notes[_ABSENT] = [layer for parameter, layer in layers.items() if parameter not in found]
        return [f"{note}: {named(names, len(names))}." for note, names in notes.items() if names]

    def _quantized_layers(self, plan: Plan) -> dict[str, str]:
        """By parameter. A tied one goes by its first name, and its layers have one setting."""
        first_names: dict[int, str] = {}
        layers: dict[str, str] = {}
        for name, parameter in self.original.module.named_parameters(remove_duplicate=False):
            first = first_names.setdefault(id(parameter), name)
            for layer in (name, name.removesuffix(".weight")):
                if layer in plan.layers and plan.layers[layer].quantized:
                    layers.setdefault(first, layer)
        return layers

    def _choices(self, plan: Plan) -> dict[str, _Choice]:
        weights = {parameter: plan.layers[layer].weight for parameter, layer in self._quantized_layers(plan).items()}
        return {
            tensor.name: self._choose(
                tensor, {weights.get(each.parameter) for each in self.pieces.get(tensor.name, ())}
            )
            for tensor in self.base.tensors
        }

    def _choose(self, tensor: BaseTensor, planned: set[WeightSpec | None]) -> _Choice:
        """`planned` has the settings of the layers that the tensor holds."""
        if not tensor.is_matrix or planned == {None}:
            return _Choice(None)
        if not planned:
            is_safe = is_weight(tensor) and tensor.type != Type.F32 and tensor.width % _SAFE.width_step == 0
            return _Choice(_SAFE, _UNMATCHED) if is_safe else _Choice(None, _UNMATCHED_IN_FLOAT)
        if tensor.type == Type.F32 and self.base.precision != torch.float32:
            return _Choice(None, _NEEDS_FLOAT32)
        if None in planned:
            return _Choice(None, _MIXED)
        finest = max(filter(None, planned), key=lambda weight: (weight.stored_bytes(2**8, 1), weight.format))
        if tensor.width % finest.width_step:  # the base holds the layer transposed
            return self._choose(tensor, set())
        return _Choice(finest, _MIXED if any(each and each.format != finest.format for each in planned) else "")

    def _types(self, choices: dict[str, _Choice]) -> dict[str, Type]:
        weights = ((tensor, choices[tensor.name].weight) for tensor in self.base.tensors)
        return {tensor.name: _type_of(weight) if weight else tensor.type for tensor, weight in weights}

    def _filled(
        self, tensor: BaseTensor, weight: WeightSpec, layers: dict[str, str], blocks_of: Callable[[str], _Blocks]
    ) -> tuple[NDArray[np.uint8], bool]:
        """The tensor's blocks, and whether they are all ours. Any other rows are rounded from the base's values."""
        content = np.empty((tensor.height, bytes_of(tensor, _type_of(weight)) // tensor.height), np.uint8)
        is_missing = np.ones(tensor.height, bool)
        for piece in self.pieces[tensor.name]:
            ours = blocks_of(layers[piece.parameter])
            if (ours.format, ours.layout) == (weight.format, piece.layout):
                content[piece.places], is_missing[piece.places] = ours.rows.numpy()[piece.rows], False
        start = 0
        for band in tensor.bands() if is_missing.any() else ():
            if len(places := np.flatnonzero(is_missing[start : start + len(band)])):
                rounded = round_to_nearest(band[places], weight, Layout((len(places), tensor.width), (1,)))
                content[start + places] = _blocks(rounded).rows.numpy()
            start += len(band)
        return content, not is_missing.any()


def _type_of(weight: WeightSpec) -> Type:
    return Type[weight.format.upper()]


def _layer_blocks(model: QuantizedModel, layer: str) -> _Blocks:
    (tensor,) = model.weights(layer).values()
    return _blocks(tensor.to("cpu"))


def _blocks(tensor: QuantizedTensor) -> _Blocks:
    name = tensor.spec.format
    rows = mxfp4_blocks(tensor.codes, tensor.scales) if name == "mxfp4" else tensor.pack()["blocks"]
    return _Blocks(name, tensor.layout, rows)
