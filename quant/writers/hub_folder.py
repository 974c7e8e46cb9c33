"""What the writers share whose folder is laid out as a Hugging Face checkpoint. One layer is in memory at a time."""

import json
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from analyzer import QuantplanError

from ..plans.plan import Plan
from ..rounding.rounded import QuantizedModel
from ..rounding.working_copy import WorkingCopy
from ..sources.models.saved_layout import SavedLayout, is_from_transformers
from ..sources.models.saved_names import Conversion
from .safetensors_file import safetensors_size, write_outlined
from .side_files import SideFiles
from .splitting import in_parts
from .writer import FloatModel, Writer

if TYPE_CHECKING:
    from transformers import PreTrainedModel

SHARD_BYTES = 5 * 10**9

_INDEX = "model.safetensors.index.json"
_METADATA = {"format": "pt"}
_PREPROCESSORS = ("tokenizer", "vocab", "tekken", "preprocessor", "processor")


class TensorSet(NamedTuple):
    """Tensors that are made together, by saved name."""

    outline: Mapping[str, Tensor]  # on the meta device
    make: Callable[[QuantizedModel], Iterable[tuple[str, Tensor]]]


class HubFolderWriter(Writer):
    format_name: str
    layout: SavedLayout

    def __init__(self, path: Path, original: FloatModel) -> None:
        super().__init__(path, original)
        if not is_from_transformers(original.module):
            raise QuantplanError(
                f"{self.format_name} is for models of transformers, and {type(original.module).__name__} is none. "
                "Choose another --format."
            )
        self.model: PreTrainedModel = original.module
        self.state = self.model.state_dict(keep_vars=True)
        self.side_files: SideFiles = SideFiles(original.source.repositories, self.model)

    @abstractmethod
    def own_tensors(self, plan: Plan) -> dict[str, TensorSet]:
        """What takes the place of the model's tensors of these names, or is added to them."""

    def check_model(self, model: WorkingCopy) -> None:
        if model.rewrites_weights:
            raise QuantplanError(
                f"{type(self.model).__name__} rewrites its own weights as it runs, and would do so again after "
                f"loading, so it cannot be {self.format_name}. Choose another --format."
            )

    def size(self, plan: Plan) -> int:
        """Of the safetensors files, exactly."""
        return sum(safetensors_size(joined(shard), _METADATA) for shard in self._shards(plan).values())

    @classmethod
    def written_size(cls, path: Path) -> int:
        return sum(file.stat().st_size for file in weight_files(path))

    def weight_of(self, layer: str) -> str:
        return layer if layer in self.state else f"{layer}.weight"

    def write_tensors(self, model: QuantizedModel, path: Path) -> None:
        shards = self._shards(model.plan)
        for filename, shard in shards.items():
            tensors = (named for each in shard for named in each.make(model))
            write_outlined(path / filename, joined(shard), tensors, _METADATA)
        if len(shards) > 1:
            (path / _INDEX).write_text(json.dumps(_index(shards), indent=2) + "\n")

    def write_side_files(self, path: Path) -> list[str]:
        """Returns warnings."""
        if self.model.can_generate():
            self.model.generation_config.to_json_file(path / "generation_config.json")
        notes = self.side_files.copy(path)
        if not any(name.startswith(_PREPROCESSORS) for name in self.side_files.paths):
            notes.append(f"The model came with no tokenizer. Save yours in {self.path} before you use it.")
        return notes

    @cached_property
    def in_float(self) -> dict[str, TensorSet]:
        """The whole model."""
        return {
            name: TensorSet(self.layout.outline(conversion), partial(self._converted, conversion))
            for name, conversion in self.layout.without_copies().items()
        }

    def _converted(self, conversion: Conversion, model: QuantizedModel) -> Iterable[tuple[str, Tensor]]:
        return self.layout.tensors(conversion, model.read).items()

    def _shards(self, plan: Plan) -> dict[str, list[TensorSet]]:
        entries = (self.in_float | self.own_tensors(plan)).values()
        shards = in_parts(entries, lambda entry: sum(each.nbytes for each in entry.outline.values()), SHARD_BYTES)
        if len(shards) == 1:
            return {"model.safetensors": shards[0]}
        return {f"model-{number:05}-of-{len(shards):05}.safetensors": each for number, each in enumerate(shards, 1)}


def weight_files(folder: Path) -> list[Path]:
    """Other files of that type are copies of the source's."""
    return sorted(folder.glob("model*.safetensors"))


def joined(sets: Iterable[TensorSet]) -> dict[str, Tensor]:
    return {name: tensor for entry in sets for name, tensor in entry.outline.items()}


def _index(shards: dict[str, list[TensorSet]]) -> dict[str, object]:
    outlines = {filename: joined(shard) for filename, shard in shards.items()}
    return {
        "metadata": {"total_size": sum(tensor.nbytes for each in outlines.values() for tensor in each.values())},
        "weight_map": {name: filename for filename, each in outlines.items() for name in each},
    }
