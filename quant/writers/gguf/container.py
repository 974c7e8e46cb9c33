"""Writes a GGUF file one tensor at a time, and knows its size beforehand."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cached_property
from math import prod
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from ...outputs.scratch import scratch_folder
from .base_file import BaseFile, BaseTensor

Types = Mapping[str, Type]  # by tensor name


class Container:
    """The base's metadata and tensors, in the base's order, with other types."""

    def __init__(self, base: BaseFile) -> None:
        self.base = base

    def size(self, types: Types) -> int:
        return self._header_bytes + sum(self._padded(bytes_of(each, types[each.name])) for each in self.base.tensors)

    def write(self, path: Path, types: Types, contents: Iterable[NDArray[np.uint8]]) -> None:
        with self._started(path, types) as writer:
            for content in contents:
                writer.write_tensor_data(content)

    @cached_property
    def _header_bytes(self) -> int:
        """It does not depend on the types."""
        with scratch_folder() as folder:
            path = Path(folder, "header.gguf")
            self.write(path, {tensor.name: tensor.type for tensor in self.base.tensors}, ())
            return self._padded(path.stat().st_size)

    @contextmanager
    def _started(self, path: Path, types: Types) -> Iterator[gguf.GGUFWriter]:
        with closing(gguf.GGUFWriter(path, arch="")) as writer:
            writer.data_alignment = self.base.alignment
            writer.kv_data[0] = {key: each for key, each in self.base.metadata.items() if each.value != []}
            for key, number in (
                (gguf.Keys.General.FILE_TYPE, self._file_type(types)),
                (gguf.Keys.General.QUANTIZATION_VERSION, gguf.GGML_QUANT_VERSION),
            ):
                writer.kv_data[0][key] = gguf.GGUFValue(number, gguf.GGUFValueType.UINT32)
            for tensor in self.base.tensors:
                kind = types[tensor.name]
                writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), bytes_of(tensor, kind), kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            yield writer

    def _file_type(self, types: Types) -> gguf.LlamaFileType:
        """The label that programs show: the preset that is named after the commonest type."""
        weights: Counter[Type] = Counter()
        for tensor in self.base.tensors:
            weights[types[tensor.name]] += prod(tensor.shape)
        name = weights.most_common(1)[0][0].name
        labels = gguf.LlamaFileType.__members__
        spellings = (f"MOSTLY_{name}", f"MOSTLY_{name}_M", f"MOSTLY_{name}_MOE")
        return next((labels[each] for each in spellings if each in labels), gguf.LlamaFileType.ALL_F32)

    def _padded(self, count: int) -> int:
        return gguf.GGUFWriter.ggml_pad(count, self.base.alignment)


def bytes_of(tensor: BaseTensor, kind: Type) -> int:
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return prod(tensor.shape) // block_size * block_bytes
