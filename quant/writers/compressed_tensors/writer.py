"""Writes the folder, and reads it back."""

import shlex
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ...plans.plan import LayerPlan, Plan
from ...rounding.rounded import QuantizedModel
from ...rounding.side_by_side import SideBySide
from ...runtime.quantizers import ActivationQuantizer
from ...sources.models.hub import unloaded_tensors
from ...sources.models.saved_layout import SavedLayout
from ...targets.vllm import Vllm
from ..hub_folder import HubFolderWriter, TensorSet
from ..saved_version import SavedVersion
from ..writer import FileCheck, FloatModel, Usage
from .config import quantization_config, write_config
from .kv_cache import cache_scales, check_cache
from .limits import refuse_what_is_not_held
from .reading import CompressedFolder
from .tensors import module_tensors, outline
from .transformers_loading import TransformersLoading


class CompressedTensorsWriter(HubFolderWriter):
    format_name = "compressed-tensors"
    library = "transformers"

    def __init__(self, path: Path, original: FloatModel) -> None:
        super().__init__(path, original)
        self.layout = SavedLayout(self.model)
        self._carried = unloaded_tensors(original.source)

    def check(self, plan: Plan) -> None:
        refuse_what_is_not_held(self._as_saved(plan))
        check_cache(plan, self.model)
        self._loading(plan).refuse_wrong_results()

    def own_tensors(self, plan: Plan) -> dict[str, TensorSet]:
        found = {}
        for name, layer in self._loading(plan).plan.layers.items():
            if layer.quantized:
                weight, modules = self.weight_of(name), self._modules(name)
                parts = outline(layer, layer.size.channels // len(modules), self.state[weight].dtype)
                tensors = {part: each.tensor for part, each in parts.items()}
                saved = {f"{module}.{part}": each for module in modules for part, each in tensors.items()}
                found[weight] = TensorSet(saved, partial(self._layer_tensors, name, layer))
        for product, name in cache_scales(plan, self.layout).items():
            found[product] = TensorSet({name: torch.empty(1, device="meta")}, partial(_cache_scale, product, name))
        for name, tensor in self._carried.outline.items():
            found[f"carried {name}"] = TensorSet({name: tensor}, partial(self._carry, name))
        return found

    def write(self, model: QuantizedModel, path: Path) -> list[str]:
        model.quantization.check_calibrated()
        self.write_tensors(model, path)
        loading = self._loading(model.plan)
        carried = {name: tensor.dim() for name, tensor in self._carried.outline.items()}
        write_config(path, self.model, loading.dtype, quantization_config(loading, carried))
        return [*Vllm().warnings(model.plan), *loading.warnings(), *self.write_side_files(path)]

    def measure(self, path: Path, trial: SideBySide) -> FileCheck:
        quantization = trial.blockwise.quantization
        layers = {name: self._modules(name) for name in quantization.layers if self.weight_of(name) in self.state}
        folder = CompressedFolder(path, self.model, layers)
        inputs = {quantization.layers[name].input: folder.input_of(modules[0]) for name, modules in layers.items()}
        for product, name in cache_scales(quantization.plan, self.layout, planned=False).items():
            inputs[quantization.products[product][1]] = folder.cache_quantizer(name)
        version = SavedVersion(path, self.model, self.layout, folder)
        return version.judged(trial, inputs={tap: each for tap, each in inputs.items() if each})

    def usage(self, files: Sequence[str], plan: Plan) -> list[Usage]:
        name = type(self.model).__name__
        name = name if type(self.model).__module__.startswith("transformers.") else "AutoModel"
        load = f"from transformers import {name}\n\nmodel = {name}.from_pretrained({files[0]!r})"
        serve = Usage("vLLM", "sh", shlex.join(["vllm", "serve", files[0]]))
        return [serve] if self._loading(plan).fault else [serve, Usage("transformers", "python", load)]

    def _loading(self, plan: Plan) -> TransformersLoading:
        embeds_or_scores = "modules.json" in self.side_files.paths or not self.model.can_generate()
        return TransformersLoading(self.model, plan, self.layout, embeds_or_scores).as_written()

    def _as_saved(self, plan: Plan) -> Plan:
        """A plan that was written by hand, or for other files, does not know how this model is saved."""
        layers = dict(plan.layers)
        for name, layer in plan.layers.items():
            if layer.quantized and (weight := self.weight_of(name)) in self.state:
                names, is_reshaped = self.layout.weight(weight)
                layers[name] = layer.model_copy(update={"saved_as": names, "saved_reshaped": is_reshaped})
        return plan.model_copy(update={"layers": layers})

    def _modules(self, layer: str) -> list[str]:
        """The modules that a layer is saved as. They share its rows evenly, in this order."""
        weight = self.weight_of(layer)
        names = self.layout.weight(weight).names
        if "*" not in names[0]:
            return names
        return [name.replace("*", str(expert)) for expert in range(len(self.state[weight])) for name in names]

    def _layer_tensors(self, name: str, layer: LayerPlan, model: QuantizedModel) -> Iterator[tuple[str, Tensor]]:
        weight = model.only_weight(name)
        modules, dtype = self._modules(name), self.state[self.weight_of(name)].dtype
        height = weight.layout.height // len(modules)
        for index, module in enumerate(modules):
            rows = slice(index * height, (index + 1) * height)
            for part, tensor in module_tensors(layer, weight, rows, model.input(name), dtype).items():
                yield f"{module}.{part}", tensor

    def _carry(self, name: str, model: QuantizedModel) -> Iterator[tuple[str, Tensor]]:
        yield name, self._carried.read(name)


def _cache_scale(product: str, name: str, model: QuantizedModel) -> Iterator[tuple[str, Tensor]]:
    yield name, _cache_quantizer(model, product).scale.detach().reshape(1)


def _cache_quantizer(model: QuantizedModel, product: str) -> ActivationQuantizer:
    _, right = model.quantization.products[product]
    assert right.quantizer
    return right.quantizer
