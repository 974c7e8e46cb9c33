"""Fills the base's tensors with our blocks, one at a time."""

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

from ...evaluation import Evaluation
from ...files import PathLike
from ...formats.ggml.types import mxfp4_blocks
from ...formats.layout import Layout
from ...formats.tensor import QuantizedTensor, round_to_nearest
from ...plans.name_patterns import named
from ...plans.plan import Plan
from ...rounding.rounded import QuantizedModel
from ...rounding.side_by_side import SideBySide
from ...rounding.working_copy import WorkingCopy
from ...targets.llama_cpp import LlamaCpp
from ..writer import FileCheck, FloatModel, Writer
from .base_file import HOW_TO_MAKE_ONE, BaseTensor, check_is_gguf, read_base
from .check import check_file
from .container import Container, bytes_of
from .decoding import FileTensors
from .matching import match
from .tensor_types import Choice, choose
from .vectors import match_vectors, tensors_read

_ROUNDED_AGAIN = "These tensors cannot take all of our codes as they are, so plain rounding fills them in"
_ABSENT = "No tensor of the base matches these layers, so their settings are not used"


class _Blocks(NamedTuple):
    """A layer's weight in ggml's bytes, row by row."""

    format: str
    layout: Layout
    rows: Tensor


class GgufWriter(Writer):
    def __init__(self, path: Path, original: FloatModel, base: PathLike | None = None) -> None:
        super().__init__(path, original)
        self.check_setup(base=base)
        assert base
        self.base = read_base(Path(base))
        self.pieces = match(self.base, original)
        self.container = Container(self.base)

    @classmethod
    def check_setup(cls, **options: object) -> None:
        if not (base := options.get("base")):
            raise QuantplanError(
                "A GGUF file takes its metadata and tokenizer from a base file. "
                f"{HOW_TO_MAKE_ONE}, and give it as --base F16.gguf."
            )
        check_is_gguf(Path(str(base)))

    def check_model(self, model: WorkingCopy) -> None:
        self._vectors = match_vectors(self.base, self.pieces, self.original, model.facts.graph)
        self._tensors_read = list(tensors_read(model.facts.graph, self.original))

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
        return self.container.size(_types(self._choices(plan)))

    def write(self, model: QuantizedModel, path: Path) -> list[str]:
        self.check(model.plan)
        choices, layers = self._choices(model.plan), self._quantized_layers(model.plan)
        notes: dict[str, list[str]] = defaultdict(list)
        blocks_of = lru_cache(maxsize=1)(partial(_layer_blocks, model))  # one layer may fill several tensors in a row

        def contents() -> Iterator[NDArray[np.uint8]]:
            for tensor in self.base.tensors:
                choice = choices[tensor.name]
                content, was_filled_in = self._filled(tensor, choice, layers, blocks_of)
                if choice.note or was_filled_in:
                    notes[choice.note or _ROUNDED_AGAIN].append(tensor.name)
                yield content

        self.container.write(path, _types(choices), contents())
        found = {piece.parameter for pieces in self.pieces.values() for piece in pieces}
        notes[_ABSENT] = [layer for parameter, layer in layers.items() if parameter not in found]
        return [f"{note}: {named(names, len(names))}." for note, names in notes.items() if names]

    def measure(self, model: QuantizedModel, path: Path, trial: SideBySide) -> FileCheck:
        def decoded() -> tuple[Evaluation, list[str]]:
            file = FileTensors(path, self.pieces, self._vectors, self.original)
            in_float = set(self._tensors_read) - self._quantized_layers(model.plan).keys()
            evaluation = trial.decoding(file.weight, lambda name: file.tensor(name) if name in in_float else None)
            return evaluation, [name for name in self._tensors_read if not file.is_whole(name)]

        return check_file(path, self.base.path, self.original.module, trial, decoded)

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

    def _choices(self, plan: Plan) -> dict[str, Choice]:
        weights = {parameter: plan.layers[layer].weight for parameter, layer in self._quantized_layers(plan).items()}
        is_float32, choices = self.base.precision == torch.float32, {}
        for tensor in self.base.tensors:
            planned = {weights.get(piece.parameter) for piece in self.pieces.get(tensor.name, ())}
            choices[tensor.name] = choose(tensor, planned, is_float32)
        return choices

    def _filled(
        self, tensor: BaseTensor, choice: Choice, layers: dict[str, str], blocks_of: Callable[[str], _Blocks]
    ) -> tuple[NDArray[np.uint8], bool]:
        """The tensor's bytes, and whether any rows had no blocks of ours and were rounded from the base's values."""
        if (weight := choice.weight) is None:
            return tensor.raw(), False
        content = np.empty((tensor.height, bytes_of(tensor, choice.type) // tensor.height), np.uint8)
        is_missing = np.ones(tensor.height, bool)
        for piece in self.pieces[tensor.name]:
            ours = blocks_of(layers[piece.parameter])
            if (ours.format, ours.layout) == (weight.format, piece.layout):
                content[piece.places], is_missing[piece.places] = ours.rows.numpy()[piece.rows], False
        if not is_missing.any():
            return content, False
        start = 0
        for band in tensor.bands():
            if len(places := np.flatnonzero(is_missing[start : start + len(band)])):
                rounded = round_to_nearest(band[places], weight, Layout((len(places), tensor.width), (1,)))
                content[start + places] = _blocks(rounded).rows.numpy()
            start += len(band)
        return content, True


def _types(choices: dict[str, Choice]) -> dict[str, Type]:
    return {name: choice.type for name, choice in choices.items()}


def _layer_blocks(model: QuantizedModel, layer: str) -> _Blocks:
    return _blocks(model.only_weight(layer).to("cpu"))


def _blocks(tensor: QuantizedTensor) -> _Blocks:
    name = tensor.spec.format
    rows = mxfp4_blocks(tensor.codes, tensor.scales) if name == "mxfp4" else tensor.pack()["blocks"]
    return _Blocks(name, tensor.layout, rows)
