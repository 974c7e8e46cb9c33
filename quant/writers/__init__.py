"""One writer for each file format. This table imports none of them until it is asked for."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from analyzer import QuantplanError
from analyzer.errors import suggest

from ..files import PathLike

if TYPE_CHECKING:
    from .writer import Writer


class FileFormat(NamedTuple):
    name: str
    implementation: str  # "module.Class", relative to this package
    suffix: str | None  # of an output path that implies the format
    recipe: str  # the built-in recipe for a model of matrix products
    convolutional_recipe: str | None = None  # for a model of convolutions, if that is another
    mixed_recipe: str | None = None  # for convolutions beside attention
    may_be_folder: bool = False  # although it has a suffix

    def is_folder(self, output: PathLike) -> bool:
        """A format that has both files and folders goes by the output's suffix."""
        return self.suffix is None or (self.may_be_folder and Path(output).suffix.lower() != self.suffix)

    @property
    def writer(self) -> "type[Writer]":
        module, _, name = self.implementation.rpartition(".")
        return getattr(import_module(module, __name__), name)  # type: ignore[no-any-return]


FILE_FORMATS = {
    each.name: each
    for each in (
        FileFormat("quantplan", ".checkpoint.CheckpointWriter", None, "w8a8", "int8"),
        FileFormat(
            "onnx", ".onnx.writer.OnnxWriter", ".onnx", "onnx-transformer", "onnx-cnn", "onnx-mixed", may_be_folder=True
        ),
        FileFormat("gguf", ".gguf.GgufWriter", ".gguf", "gguf"),
        FileFormat("compressed-tensors", ".compressed_tensors.CompressedTensorsWriter", None, "vllm-w4a16"),
    )
}


def file_format(name: str | None, output: PathLike) -> FileFormat:
    """Without a name, the output's suffix tells. A folder is our own format."""
    implied = next((each for each in FILE_FORMATS.values() if each.suffix == Path(output).suffix.lower()), None)
    if name is None:
        return implied or FILE_FORMATS["quantplan"]
    if name not in FILE_FORMATS:
        raise QuantplanError(f"There is no format {name!r}.{suggest(name, FILE_FORMATS)}")
    if implied and implied.name != name:
        raise QuantplanError(f"{output} is named like a file of format {implied.name}, not {name}. Change one of them.")
    return FILE_FORMATS[name]
