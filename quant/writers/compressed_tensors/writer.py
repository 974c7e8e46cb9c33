"""Writes the folder, with one layer in memory at a time."""

import json
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from analyzer import QuantplanError

from ...plans.plan import LayerPlan, Plan
from ...rounding.rounded import QuantizedModel
from ...rounding.side_by_side import SideBySide
from ...rounding.working_copy import WorkingCopy
from ...runtime.quantization import PreparedLayer
from ...sources.models.hub import unloaded_tensors
from ...sources.models.saved_layout import SavedLayout, is_from_transformers
from ...sources.models.saved_names import Conversion
from ...sources.models.shards import Shards
from ...targets.vllm import Vllm
from ..safetensors_file import safetensors_size, write_safetensors
from ..side_files import SideFiles
from ..writer import DECODED, FileCheck, FloatModel, Usage, Writer
from .config import quantization_config, write_config
from .limits import refuse_what_is_not_held
from .tensors import decoded_input, decoded_rows, module_tensors, outline
from .transformers_loading import TransformersLoading

if TYPE_CHECKING:
    from transformers import PreTrainedModel

SHARD_BYTES = 5 * 10**9

_WEIGHTS = "model*.safetensors"  # others are copies of the source's
_INDEX = "model.safetensors.index.json"
_METADATA = {"format": "pt"}
_PREPROCESSORS = ("tokenizer", "vocab", "tekken", "preprocessor", "processor")


@dataclass(frozen=True)
class TensorSet:
    """Tensors that are made together: those of one quantized layer, or those that one conversion gives."""

    source: str | Conversion | None  # None for a tensor that the model does not load, which is carried over
    outline: dict[str, Tensor]  # on the meta device, by saved name


class CompressedTensorsWriter(Writer):
    library = "transformers"

    def __init__(self, path: Path, original: FloatModel) -> None:
        super().__init__(path, original)
        if not is_from_transformers(original.module):
            raise QuantplanError(
                f"compressed-tensors is for models of transformers, and {type(original.module).__name__} is none. "
                "Choose another --format."
            )
        self._model: PreTrainedModel = original.module
        self._layout = SavedLayout(self._model)
        self._state = self._model.state_dict(keep_vars=True)
        self._carried = unloaded_tensors(original.source)
        self.side_files: SideFiles = SideFiles(original.source.repositories, self._model)

    def check_model(self, model: WorkingCopy) -> None:
        if model.rewrites_weights:
            raise QuantplanError(
                f"{type(self._model).__name__} rewrites its own weights as it runs, and would do so again after "
                "loading, so it cannot be compressed-tensors. Choose another --format."
            )

    def check(self, plan: Plan) -> None:
        refuse_what_is_not_held(self._as_saved(plan))

    def size(self, plan: Plan) -> int:
        """Of the safetensors files, exactly."""
        shards = self._shards(self._loading(plan).plan).values()
        outlines = ({name: tensor for entry in shard for name, tensor in entry.outline.items()} for shard in shards)
        return sum(safetensors_size(each, _METADATA) for each in outlines)

    def written_size(self, path: Path) -> int:
        return sum(file.stat().st_size for file in path.glob(_WEIGHTS))

    def write(self, model: QuantizedModel, path: Path) -> list[str]:
        model.quantization.check_calibrated()
        loading = self._loading(model.plan)
        shards, notes = self._shards(loading.plan), [*Vllm().warnings(model.plan), *loading.warnings()]
        for filename, entries in shards.items():
            write_safetensors(path / filename, partial(self._tensors, model, loading.plan, entries), _METADATA)
        if len(shards) > 1:
            (path / _INDEX).write_text(json.dumps(_index(shards), indent=2) + "\n")
        carried = {name: tensor.dim() for name, tensor in self._carried.outline.items()}
        write_config(path, self._model, loading.dtype, quantization_config(loading, carried))
        if not any(name.startswith(_PREPROCESSORS) for name in self.side_files.paths):
            notes.append(f"The model came with no tokenizer. Save yours in {self.path} before you serve it.")
        return [*notes, *self.side_files.copy(path)]

    def measure(self, model: QuantizedModel, path: Path, trial: SideBySide) -> FileCheck:
        files, plan = Shards(path.glob(_WEIGHTS)), self._loading(model.plan).plan
        in_float = [(each.source, each.outline) for each in self._entries(plan) if isinstance(each.source, Conversion)]
        read = self._layout.reader(files, [name for _, saved in in_float for name in saved])
        # A tied tensor is saved under one of its names.
        saved_as = {self._state[name]: name for conversion, _ in in_float for name in conversion.patterns}

        def parts_of(module: str) -> Callable[[str], Tensor]:
            return lambda part: files.read(f"{module}.{part}")

        def weight_of(layer: PreparedLayer, name: str) -> Tensor:
            rows = [decoded_rows(plan.layers[layer.name], parts_of(each)) for each in self._modules(layer.name)]
            return layer.place.weights[name].stored(torch.cat(rows) if len(rows) > 1 else rows[0])

        def float_of(name: str) -> Tensor | None:
            return read(saved_as[self._state[name]]) if self._state.get(name) in saved_as else None

        for name, layer in model.quantization.layers.items():
            if layer.weights and (given := layer.input.quantizer):
                layer.input.quantizer = decoded_input(plan.layers[name], given, parts_of(self._modules(name)[0]))
        return FileCheck(trial.decoding(weight_of, float_of), DECODED)

    def usage(self, files: Sequence[str]) -> list[Usage]:
        name = type(self._model).__name__
        name = name if type(self._model).__module__.startswith("transformers.") else "AutoModel"
        load = f"from transformers import {name}\n\nmodel = {name}.from_pretrained({files[0]!r})"
        return [Usage("vLLM", "sh", shlex.join(["vllm", "serve", files[0]])), Usage("transformers", "python", load)]

    def _loading(self, plan: Plan) -> TransformersLoading:
        embeds_or_scores = "modules.json" in self.side_files.paths or not self._model.can_generate()
        return TransformersLoading(self._model, plan, self._layout, embeds_or_scores).as_written()

    def _weight_of(self, layer: str) -> str:
        return layer if layer in self._state else f"{layer}.weight"

    def _as_saved(self, plan: Plan) -> Plan:
        """A plan that was written by hand, or for other files, does not know how this model is saved."""
        layers = dict(plan.layers)
        for name, layer in plan.layers.items():
            if layer.quantized and (weight := self._weight_of(name)) in self._state:
                names, is_reshaped = self._layout.weight(weight)
                layers[name] = layer.model_copy(update={"saved_as": names, "saved_reshaped": is_reshaped})
        return plan.model_copy(update={"layers": layers})

    def _modules(self, layer: str) -> list[str]:
        """The modules that a layer is saved as. They share its rows evenly, in this order."""
        weight = self._weight_of(layer)
        names = self._layout.weight(weight).names
        if "*" not in names[0]:
            return names
        return [name.replace("*", str(expert)) for expert in range(len(self._state[weight])) for name in names]

    @cached_property
    def _in_float(self) -> dict[str, TensorSet]:
        """The whole model."""
        return {
            name: TensorSet(conversion, self._layout.tensors(conversion, lambda each: self._state[each].to("meta")))
            for name, conversion in self._layout.without_copies().items()
        }

    def _entries(self, plan: Plan) -> list[TensorSet]:
        entries = dict(self._in_float)
        for name, layer in plan.layers.items():
            if layer.quantized:
                weight, modules = self._weight_of(name), self._modules(name)
                parts = outline(layer, layer.size.channels // len(modules), self._state[weight].dtype)
                tensors = {part: each.tensor for part, each in parts.items()}
                saved = {f"{module}.{part}": each for module in modules for part, each in tensors.items()}
                entries[weight] = TensorSet(name, saved)
        carried = (TensorSet(None, {name: tensor}) for name, tensor in self._carried.outline.items())
        return [*entries.values(), *carried]

    def _shards(self, plan: Plan) -> dict[str, list[TensorSet]]:
        shards: list[list[TensorSet]] = [[]]
        filled = 0
        for entry in self._entries(plan):
            size = sum(tensor.nbytes for tensor in entry.outline.values())
            if shards[-1] and filled + size > SHARD_BYTES:
                shards.append([])
                filled = 0
            shards[-1].append(entry)
            filled += size
        if len(shards) == 1:
            return {"model.safetensors": shards[0]}
        return {f"model-{number:05}-of-{len(shards):05}.safetensors": each for number, each in enumerate(shards, 1)}

    def _tensors(self, model: QuantizedModel, plan: Plan, entries: list[TensorSet]) -> Iterator[tuple[str, Tensor]]:
        for entry in entries:
            if entry.source is None:
                yield from ((name, self._carried.read(name)) for name in entry.outline)
            elif isinstance(entry.source, Conversion):
                yield from self._layout.tensors(entry.source, model.read).items()
            else:
                yield from self._layer_tensors(model, entry.source, plan.layers[entry.source])

    def _layer_tensors(self, model: QuantizedModel, name: str, layer: LayerPlan) -> Iterator[tuple[str, Tensor]]:
        weight = model.only_weight(name)
        modules, dtype = self._modules(name), self._state[self._weight_of(name)].dtype
        height = weight.layout.height // len(modules)
        for index, module in enumerate(modules):
            rows = slice(index * height, (index + 1) * height)
            for part, tensor in module_tensors(layer, weight, rows, model.input(name), dtype).items():
                yield f"{module}.{part}", tensor


def _index(shards: dict[str, list[TensorSet]]) -> dict[str, object]:
    outlines = [(filename, entry.outline) for filename, entries in shards.items() for entry in entries]
    return {
        "metadata": {"total_size": sum(tensor.nbytes for _, each in outlines for tensor in each.values())},
        "weight_map": {name: filename for filename, each in outlines for name in each},
    }
