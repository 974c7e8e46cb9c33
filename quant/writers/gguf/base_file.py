"""The base: the model as llama.cpp's converter wrote it. Its tensors are read in bands of rows, and never kept."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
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

HOW_TO_MAKE_ONE = (
    "Make one with llama.cpp's `python convert_hf_to_gguf.py MODEL_FOLDER --outtype f16 --outfile F16.gguf`"
)
FLOAT_TYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}

_PLAIN_TYPES = {*FLOAT_TYPES, Type.F64, Type.I8, Type.I16, Type.I32, Type.I64}
_ELEMENTS_AT_ONCE = 2**21
_LONGEST_ARRAY = 2**22  # several times the largest vocabulary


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
    def is_matrix(self) -> bool:
        """Or a stack of them."""
        return len(self.shape) > 1 and self.type in FLOAT_TYPES and self.nbytes > 0

    @property
    def is_weight(self) -> bool:
        """By GGUF's naming. Other matrices, such as a state-space layer's decay, are worked out by the converter."""
        return self.is_matrix and self.name.endswith(".weight") and "norm" not in self.name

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

    @property
    def precision(self) -> torch.dtype:
        """What the converter rounded the weights to. Tensors that llama.cpp needs in float32 were spared."""
        types = {tensor.type for tensor in self.tensors}
        return next((FLOAT_TYPES[each] for each in (Type.F16, Type.BF16) if each in types), torch.float32)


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
        raise QuantplanError(f"The base {path} is not a GGUF file. {HOW_TO_MAKE_ONE}.")


def read_base(path: Path) -> BaseFile:
    """Refuses a file that is no whole, unquantized model."""
    try:
        reader = _Reader(path)
        metadata = {key: _value(field) for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
        raise QuantplanError(f"The base {path} is damaged or cut short ({brief(error)}). {HOW_TO_MAKE_ONE}.") from error
    base = BaseFile(path, metadata, _tensors(path, reader), int(reader.alignment))
    _check(base)
    return base


def tensors_in_file(path: Path) -> dict[str, BaseTensor]:
    """Of a file that we wrote."""
    return {tensor.name: tensor for tensor in _tensors(path, _Reader(path))}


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
        raise QuantplanError(f"The base {base.path} is one part of several. Join them with `llama-gguf-split --merge`.")
    if packed := [tensor for tensor in base.tensors if tensor.type not in _PLAIN_TYPES]:
        raise QuantplanError(
            f"The base {base.path} is already quantized: {packed[0].name} is {packed[0].type.name}. "
            f"It must be in F32, F16 or BF16. {HOW_TO_MAKE_ONE}."
        )
    if gguf.Keys.General.ARCHITECTURE not in base.metadata or not any(each.is_matrix for each in base.tensors):
        raise QuantplanError(f"The base {base.path} holds no model. {HOW_TO_MAKE_ONE}.")
    for tensor in base.tensors:
        if tensor.type in FLOAT_TYPES and tensor.nbytes and not all(band.isfinite().all() for band in tensor.bands()):
            raise QuantplanError(
                f"The base {base.path} is damaged: {tensor.name} holds NaN or infinity. "
                f"{HOW_TO_MAKE_ONE}, or with bf16 if the weights are too large for f16."
            )
