"""The base: the model as llama.cpp's converter wrote it. Its tensors are read in bands of rows, and never kept."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import inf, prod
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValue, GGUFValueType
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from analyzer import QuantplanError
from analyzer.errors import brief

from ...formats.ggml.types import mxfp4_rows

FLOAT_TYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}

_PLAIN_TYPES = {*FLOAT_TYPES, Type.F64, Type.I8, Type.I16, Type.I32, Type.I64}
_LEAST_WIDTH = 32  # that a block has, and at which signs tell rows apart
_BLOCK = re.compile(r"(.*)blk\.([0-9]+)\.(.*)")
_ELEMENTS_AT_ONCE = 2**21
_FAULTS = (ValueError, KeyError, IndexError, OverflowError, RecursionError)  # of the reader
_LONGEST_ARRAY = 2**22  # several times the largest vocabulary


class UnfitBase(QuantplanError):
    """The message goes on from "The base", with what is wrong. The cure depends on who made it."""


@dataclass(frozen=True)
class BaseTensor:
    path: Path
    name: str
    type: Type
    shape: tuple[int, ...]  # in torch's order
    offset: int
    nbytes: int

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def height(self) -> int:
        return prod(self.shape[:-1])

    @property
    def has_values(self) -> bool:
        return self.type in (*FLOAT_TYPES, Type.MXFP4) and self.nbytes > 0

    @property
    def is_weight(self) -> bool:
        """A matrix, or a stack of them, by GGUF's naming. The converter works out others, such as a layer's decay."""
        is_matrix = self.has_values and len(self.shape) > 1 and self.width >= _LEAST_WIDTH
        return is_matrix and self.name.endswith(".weight") and "norm" not in self.name

    @property
    def is_further_step(self) -> bool:
        """Of a module that sentence-transformers runs after the model."""
        return self.name.startswith("dense_")

    @property
    def block(self) -> tuple[str, int] | None:
        """The stack that it is in, such as an encoder's, and its number there."""
        found = _BLOCK.fullmatch(self.name)
        return (found[1], int(found[2])) if found else None

    def raw(self) -> NDArray[np.uint8]:
        return np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)

    def bands(self) -> Iterator[Tensor]:
        """Its rows, a few at a time. The `gguf` package decodes those that are quantized."""
        step, row_bytes = max(1, _ELEMENTS_AT_ONCE // self.width), self.nbytes // self.height
        for start in range(0, self.height, step):
            count = min(step, self.height - start)
            raw = np.fromfile(self.path, np.uint8, count * row_bytes, offset=self.offset + start * row_bytes)
            if self.type in FLOAT_TYPES:
                yield torch.from_numpy(raw).view(FLOAT_TYPES[self.type]).view(count, self.width)
            elif self.type == Type.MXFP4:  # the package drops the sign of a zero, by which rows are found
                yield mxfp4_rows(torch.from_numpy(raw).view(count, -1))
            else:
                yield torch.from_numpy(gguf.dequantize(raw.reshape(count, row_bytes), self.type)).view(count, -1)

    def flat(self) -> Tensor:
        return torch.cat(list(self.bands())).float().flatten()


@dataclass(frozen=True)
class BaseFile:
    path: Path
    metadata: dict[str, GGUFValue]
    tensors: list[BaseTensor]
    alignment: int

    @cached_property
    def precision(self) -> torch.dtype:
        """What the converter rounded the weights to. Tensors that llama.cpp needs in float32 were spared."""
        types = {tensor.type for tensor in self.tensors}
        return next((FLOAT_TYPES[each] for each in (Type.F16, Type.BF16) if each in types), torch.float32)

    def in_block_order(self) -> list[BaseTensor]:
        """What is in no block comes first, apart from the last norm and the head."""

        def place(tensor: BaseTensor) -> float:
            return tensor.block[1] if tensor.block else inf if tensor.name.startswith("output") else -1

        return sorted(self.tensors, key=lambda tensor: (self.is_draft(tensor), place(tensor)))

    def own_weights(self) -> list[BaseTensor]:
        """Those that the model itself should have."""
        return [each for each in self.tensors if each.is_weight and not (self.is_draft(each) or each.is_further_step)]

    def is_draft(self, tensor: BaseTensor) -> bool:
        """Whether it is in a block that guesses further tokens (MTP). transformers does not load those."""
        blocks, drafts = (self._count(key) for key in ("block_count", "nextn_predict_layers"))
        return bool(drafts and tensor.block and tensor.block[1] >= blocks - drafts)

    def _count(self, key: str) -> int:
        architecture = self.metadata[gguf.Keys.General.ARCHITECTURE].value
        found = self.metadata.get(f"{os.fsdecode(architecture)}.{key}")
        return found.value if found and isinstance(found.value, int) else 0


class _Reader(gguf.GGUFReader):
    """The package's reader takes a read past the end for an empty one, and can then loop for ever."""

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: object = None) -> NDArray[Any]:
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if int(raw_type) == GGUFValueType.ARRAY and self._get(orig_offs + 4, np.uint64)[0] > _LONGEST_ARRAY:
            raise ValueError("an array is far too long")
        return super()._get_field_parts(orig_offs, raw_type)


def check_is_gguf(path: Path) -> None:
    try:
        with open(path, "rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise QuantplanError(f"Cannot read the base {path}: {error.strerror}. Check the path.") from error
    if magic != b"GGUF":
        raise QuantplanError(f"The base {path} is not a GGUF file. Leave out --base, and one is made.")


def read_base(path: Path) -> BaseFile:
    """Refuses a file that is no whole, unquantized model."""
    try:
        reader = _Reader(path)
        metadata = {key: _value(field) for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    except _FAULTS as error:
        raise UnfitBase(f"is damaged or cut short ({brief(error)})") from error
    base = BaseFile(path, metadata, _tensors(path, reader), int(reader.alignment))
    _check(base)
    return base


def tensors_in_file(path: Path) -> dict[str, BaseTensor]:
    try:
        return {tensor.name: tensor for tensor in _tensors(path, _Reader(path))}
    except _FAULTS as error:
        raise QuantplanError(f"{path} is no whole GGUF file ({brief(error)}). Copy or download it again.") from error


def _tensors(path: Path, reader: _Reader) -> list[BaseTensor]:
    return [
        BaseTensor(path, each.name, each.tensor_type, tuple(each.shape.tolist()[::-1]), each.data_offset, each.n_bytes)
        for each in reader.tensors
    ]


def _value(field: gguf.ReaderField) -> GGUFValue:
    """Strings stay bytes, since a token need not be valid UTF-8."""
    kind, *inner = field.types
    if len(inner) > 1:
        raise ValueError(f"{field.name} is an array of arrays")
    parts = (field.parts[index] for index in field.data)
    items = [part.tobytes() if field.types[-1] == GGUFValueType.STRING else part.item() for part in parts]
    return GGUFValue(items if kind == GGUFValueType.ARRAY else items[0], kind, *inner)


def _check(base: BaseFile) -> None:
    parts = base.metadata.get(gguf.Keys.Split.LLM_KV_SPLIT_COUNT)
    if parts and parts.value not in (0, 1):
        raise UnfitBase("is one part of several, which `llama-gguf-split --merge` joins")
    if packed := [each for each in base.tensors if each.type not in (*_PLAIN_TYPES, Type.MXFP4)]:
        raise UnfitBase(f"is already quantized: {packed[0].name} is {packed[0].type.name}, not F32, F16 or BF16")
    architecture = base.metadata.get(gguf.Keys.General.ARCHITECTURE)
    if not (architecture and isinstance(architecture.value, bytes) and any(each.has_values for each in base.tensors)):
        raise UnfitBase("holds no model")
    for tensor in base.tensors:
        if tensor.has_values and not all(band.isfinite().all() for band in tensor.bands()):
            raise UnfitBase(f"is damaged, or its weights are too large for F16: {tensor.name} holds NaN or infinity")
