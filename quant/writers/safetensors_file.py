"""Writes a safetensors file with one tensor in memory at a time, which the library's own writer cannot do."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..formats.packing import bytes_of

Tensors = Callable[[], Iterator[tuple[str, Tensor]]]  # called twice: for the header, and for the data

CHECKSUM = "checksum"

_TYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8", torch.bool: "BOOL",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16",
}  # fmt: skip
_ALIGNMENT = 8


def write_safetensors(path: Path, tensors: Tensors, metadata: Mapping[str, str]) -> None:
    """With a checksum."""
    outline, sums = {}, []
    for name, tensor in tensors():
        outline[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        sums.append(tensor_checksum(name, tensor))
    write_outlined(path, outline, tensors(), {**metadata, CHECKSUM: file_checksum(sums, metadata)})


def write_outlined(
    path: Path, outline: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]], metadata: Mapping[str, str]
) -> None:
    """For tensors whose shapes and types are known beforehand."""
    header, starts = _header(outline, metadata)
    with open(path, "wb") as file:
        file.write(header)
        for name, tensor in tensors:
            file.seek(len(header) + starts[name])
            file.write(bytes_of(tensor.to(outline[name].dtype)))


def safetensors_size(outline: Mapping[str, Tensor], metadata: Mapping[str, str]) -> int:
    """The bytes of a file that holds tensors of these shapes and types, in this order."""
    return len(_header(outline, metadata)[0]) + sum(tensor.nbytes for tensor in outline.values())


def _header(outline: Mapping[str, Tensor], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """With where each tensor starts after it."""
    entries, starts, end = {}, {}, 0
    for name in sorted(outline, key=lambda name: -outline[name].element_size()):  # so that each is aligned
        tensor, starts[name], end = outline[name], end, end + outline[name].nbytes
        entries[name] = {"dtype": _TYPES[tensor.dtype], "shape": [*tensor.shape], "data_offsets": [starts[name], end]}
    text = json.dumps({"__metadata__": dict(metadata), **entries}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    return len(text).to_bytes(8, "little") + text, starts


def tensor_checksum(name: str, tensor: Tensor) -> int:
    return zlib.crc32(bytes_of(tensor), zlib.crc32(f"{name} {_TYPES[tensor.dtype]} {list(tensor.shape)}".encode()))


def file_checksum(sums: Iterable[int], metadata: Mapping[str, str]) -> str:
    others = sorted((key, value) for key, value in metadata.items() if key != CHECKSUM)
    return f"{zlib.crc32(json.dumps([sorted(sums), others]).encode()):08x}"
