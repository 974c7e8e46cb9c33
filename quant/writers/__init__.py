"""One writer for each file format. This table imports none of them until it is asked for."""

import os
import re
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from analyzer import QuantplanError
from analyzer.errors import suggest

from ..files import PathLike
from ..outputs.declarations import CHECKPOINT, PLAN
from ..outputs.destination import Destination, Family, FileDestination, FolderDestination
from ..targets import TARGETS

if TYPE_CHECKING:
    from .writer import Writer

# A folder's name often has a dot too, as in Qwen2.5-7B, model.v2 or model.out.
_FILE_SUFFIX = re.compile(r"\.(?!out$)([a-z]{2,}|h5|pt2)", re.IGNORECASE)


class FileFormat(NamedTuple):
    name: str
    implementation: str  # "module.Class", relative to this package
    recipe: str  # the built-in recipe for a model of matrix products
    convolutional_recipe: str | None = None  # for a model of convolutions, if that is another
    mixed_recipe: str | None = None  # for convolutions beside attention
    suffix: str | None = None  # of a single file, if it has that form
    folder_names: tuple[str, ...] = ()  # patterns for what a loader reads in a folder, if it has that form
    options: tuple[str, ...] = ()  # the keywords that its writer takes

    def is_folder(self, output: PathLike) -> bool:
        """A format that has both forms goes by the output's suffix."""
        return bool(self.folder_names) and Path(output).suffix.lower() != self.suffix

    def destination(self, output: PathLike, family: Family | None = None) -> Destination:
        if self.is_folder(output):
            return FolderDestination(output, (*self.folder_names, PLAN))
        return FileDestination(output, family)

    def own_options(self, **options: object) -> dict[str, object]:
        """Those that its writer takes. Any other that is given is refused."""
        for name in (name for name, value in options.items() if value and name not in self.options):
            owner = next(each.name for each in FILE_FORMATS.values() if name in each.options)
            flag = f"--{name.replace('_', '-')}"
            raise QuantplanError(f"{flag} is only for {owner.upper()}. Leave it out, or add --format {owner}.")
        return {name: value for name, value in options.items() if name in self.options}

    @property
    def writer(self) -> "type[Writer]":
        module, _, name = self.implementation.rpartition(".")
        return getattr(import_module(module, __name__), name)  # type: ignore[no-any-return]


_CONFIGS = ("config.json", "generation_config.json")
_CHECKPOINT = ("*.safetensors", "*.safetensors.index.json", *_CONFIGS)

FILE_FORMATS = {
    each.name: each
    for each in (
        FileFormat("quantplan", ".checkpoint.CheckpointWriter", "w8a8", "int8", folder_names=(CHECKPOINT,)),
        FileFormat(
            "onnx",
            ".onnx.writer.OnnxWriter",
            "onnx-transformer",
            "onnx-cnn",
            "onnx-mixed",
            suffix=".onnx",
            folder_names=("*model.onnx", "*model.onnx.data", *_CONFIGS),
            options=("dynamic_axes", "outputs"),
        ),
        FileFormat("gguf", ".gguf.GgufWriter", "gguf", suffix=".gguf", options=("base", "converter")),
        FileFormat(
            "compressed-tensors", ".compressed_tensors.CompressedTensorsWriter", "vllm-w4a16", folder_names=_CHECKPOINT
        ),
        FileFormat("mlx", ".mlx.MlxWriter", "mlx", folder_names=_CHECKPOINT),
    )
}


def file_format(name: str | None, output: PathLike, target: str = "any") -> FileFormat:
    """Without a name, the output's suffix tells. A folder is our own, unless the target loads nothing but folders."""
    suffix = Path(output).suffix
    implied = next((each for each in FILE_FORMATS.values() if each.suffix == suffix.lower()), None)
    if name is not None and name not in FILE_FORMATS:
        raise QuantplanError(f"There is no format {name!r}.{suggest(name, FILE_FORMATS)}")
    if implied and name not in (None, implied.name):
        raise QuantplanError(f"{output} is named like a file of format {implied.name}, not {name}. Change one of them.")
    loaded = FILE_FORMATS[TARGETS[target].file_format]
    kind = implied or (FILE_FORMATS[name] if name else FILE_FORMATS["quantplan"] if loaded.suffix else loaded)
    is_plainly_a_folder = os.path.isdir(output) or os.fspath(output).endswith(("/", os.sep))
    if kind.is_folder(output) and _FILE_SUFFIX.fullmatch(suffix) and not is_plainly_a_folder:
        raise QuantplanError(
            f"quantplan writes no {suffix} files. Give a name that ends in .onnx or .gguf, or a folder. "
            f"For a folder of this very name, end it with a slash."
        )
    return kind
