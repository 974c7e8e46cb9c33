"""Writes a GGUF file one tensor at a time, and knows its size beforehand."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import cached_property
from math import prod
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValue, GGUFValueType
from numpy.typing import NDArray

from ...outputs.declarations import part_name, signature
from ...outputs.scratch import scratch_folder
from ..splitting import in_parts
from .base_file import BaseFile, BaseTensor

Types = Mapping[str, Type]  # by tensor name
Metadata = dict[str, GGUFValue]
Content = Callable[[BaseTensor], NDArray[np.uint8]]

MAX_FILE_BYTES = 50 * 10**9  # the hub's limit

_PART_HEADER_BYTES = 320  # at most, beside the padding and its tensors' descriptions


class Container:
    """The base's metadata and tensors, in the base's order, with other types."""

    def __init__(self, base: BaseFile) -> None:
        self.base = base

    def size(self, types: Types) -> int:
        """Exactly, for a single file."""
        size, parts = self._header_bytes + self._bytes(self.base.tensors, types), len(self._parts(types))
        return size + (parts * self._part_header_bytes if parts > 1 else 0)

    def write(self, path: Path, types: Types, content: Content) -> None:
        """A file over the limit is split as `llama-gguf-split` does it: only the first part describes the model."""
        parts = self._parts(types)
        if len(parts) == 1:
            return self._write(path, self._metadata(types), parts[0], types, map(content, parts[0]))
        for number, tensors in enumerate(parts):
            name = part_name(path, number + 1, len(parts))
            whole = self._metadata(types) if number == 0 else self._alignment()
            split = {
                gguf.Keys.Split.LLM_KV_SPLIT_NO: GGUFValue(number, GGUFValueType.UINT16),
                gguf.Keys.Split.LLM_KV_SPLIT_COUNT: GGUFValue(len(parts), GGUFValueType.UINT16),
                gguf.Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT: GGUFValue(len(self.base.tensors), GGUFValueType.INT32),
            }
            self._write(path.with_name(name), _signed(name, whole | split), tensors, types, map(content, tensors))
        return None

    def copy(self, path: Path) -> None:
        """The base as it is, but known as ours."""
        metadata, tensors = _signed(path.name, self._metadata(self._own_types)), self.base.tensors
        self._write(path, metadata, tensors, self._own_types, (tensor.raw() for tensor in tensors))

    @property
    def may_be_split(self) -> bool:
        return len(self._parts(self._own_types)) > 1

    @cached_property
    def _own_types(self) -> Types:
        return {tensor.name: tensor.type for tensor in self.base.tensors}

    def _parts(self, types: Types) -> list[list[BaseTensor]]:
        if self._header_bytes + self._bytes(self.base.tensors, types) <= MAX_FILE_BYTES:
            return [self.base.tensors]
        room = MAX_FILE_BYTES - self._header_bytes - self._part_header_bytes
        return in_parts(self.base.tensors, lambda tensor: self._bytes([tensor], types), room)

    def _bytes(self, tensors: list[BaseTensor], types: Types) -> int:
        return sum(self._padded(bytes_of(each, types[each.name])) for each in tensors)

    @property
    def _part_header_bytes(self) -> int:
        return _PART_HEADER_BYTES + self.base.alignment

    @cached_property
    def _header_bytes(self) -> int:
        """It does not depend on the types."""
        with scratch_folder() as folder:
            path = Path(folder, "header.gguf")
            self._write(path, self._metadata(self._own_types), self.base.tensors, self._own_types, ())
            return self._padded(path.stat().st_size)

    def _write(
        self,
        path: Path,
        metadata: Metadata,
        tensors: list[BaseTensor],
        types: Types,
        contents: Iterable[NDArray[np.uint8]],
    ) -> None:
        with closing(gguf.GGUFWriter(path, arch="")) as writer:
            writer.data_alignment, writer.kv_data[0] = self.base.alignment, metadata
            for tensor in tensors:
                kind = types[tensor.name]
                writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), bytes_of(tensor, kind), kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for content in contents:
                writer.write_tensor_data(content)

    def _metadata(self, types: Types) -> Metadata:
        return {key: each for key, each in self.base.metadata.items() if each.value != []} | {
            gguf.Keys.General.FILE_TYPE: GGUFValue(self._file_type(types), GGUFValueType.UINT32),
            gguf.Keys.General.QUANTIZATION_VERSION: GGUFValue(gguf.GGML_QUANT_VERSION, GGUFValueType.UINT32),
        }

    def _alignment(self) -> Metadata:
        return {key: each for key, each in self.base.metadata.items() if key == gguf.Keys.General.ALIGNMENT}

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


def _signed(name: str, metadata: Metadata) -> Metadata:
    return {"quantplan.signature": GGUFValue(signature(name), GGUFValueType.STRING)} | metadata


def bytes_of(tensor: BaseTensor, kind: Type) -> int:
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return prod(tensor.shape) // block_size * block_bytes
