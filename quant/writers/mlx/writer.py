"""Writes the folder, and reads it back."""

import json
import shlex
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from torch import Tensor

from analyzer import QuantplanError

from ...evaluation import Evaluation
from ...formats.layout import Layout
from ...plans.plan import Plan
from ...plans.specs import WeightSpec
from ...rounding.rounded import QuantizedModel
from ...rounding.side_by_side import SideBySide
from ...rounding.working_copy import WorkingCopy
from ...runtime.layer_reads import layer_place
from ...runtime.quantization import PreparedLayer
from ...sources.models.saved_layout import SavedLayout
from ...sources.models.shards import Shards
from ...targets.mlx import Mlx
from ...targets.weights_only import in_float
from ..hub_folder import HubFolderWriter, TensorSet
from ..writer import FileCheck, FloatModel, Usage
from . import runtime
from .check import check_folder
from .config import model_settings, with_quantization
from .modules import usual_modules
from .tensors import Module, Weight

_UNTRIED = "mlx-lm is not installed, so it is not known to take this model. Install quantplan[mlx] to have that tried."


class MlxWriter(HubFolderWriter):
    format_name = "MLX"
    library = "mlx"

    def __init__(self, path: Path, original: FloatModel) -> None:
        super().__init__(path, original)
        if not self.model.can_generate() or self.model.config.is_encoder_decoder:
            raise QuantplanError(
                f"mlx-lm runs language models that are a decoder alone, and {type(self.model).__name__} is none. "
                "Choose another --format."
            )
        self._settings, self._has_mlx = model_settings(self.model, original.source), runtime.is_installed()
        self.layout = self._layout_that_loads()
        self._saved_once = {self.state[name]: name for name in self.in_float}  # a tied weight has several names
        self._layouts: dict[str, Layout] = {}  # of each parameter, as the model reads it
        self._modules: dict[str, list[Module]] = {}  # by weight

    def check_model(self, model: WorkingCopy) -> None:
        super().check_model(model)
        for layer in model.facts.layers.values():
            self._layouts |= layer_place(layer, model.facts).weights

    def check(self, plan: Plan) -> None:
        Mlx().check(plan)
        if not any(layer.quantized for layer in plan.layers.values()):
            raise QuantplanError("The plan quantizes no layer, and mlx-lm loads the float model as it is. Use that.")

    def fitted(self, plan: Plan) -> Plan:
        """Finds the modules of mlx-lm for each quantized layer. One that has none stays in float."""
        weights = {name: self._weight(name) for name, layer in plan.layers.items() if layer.quantized}
        # mlx-lm stacks experts that are modules of their own with their scales, where it takes them at all.
        are_listed = {
            name for name in weights if plan.layers[name].kind == "linear" and "expert" in plan.layers[name].roles
        }
        asked = {weights[name].name: weights[name] for name in weights if self._has_mlx and name not in are_listed}
        self._modules |= {
            each.name: usual_modules(each, self.model) for each in weights.values() if each.name not in asked
        }
        if asked:
            try:
                self._modules |= runtime.modules_of(self._settings, self._outline_under(self.layout), [*asked.values()])
            except runtime.CannotLoad as error:
                raise self._not_taken(error) from error
        why = "mlx-lm drops or changes this weight as it loads it"
        lost = {name: in_float(plan.layers[name], why) for name in weights if weights[name].name not in self._modules}
        self.check(fitted := plan.model_copy(update={"layers": plan.layers | lost}))
        return fitted

    def own_tensors(self, plan: Plan) -> dict[str, TensorSet]:
        return {
            weight.name: TensorSet(weight.outline(spec, self._modules[weight.name]), partial(self._tensors, layer))
            for layer, weight, spec in self._quantized(plan)
        }

    def write(self, model: QuantizedModel, path: Path) -> list[str]:
        self.write_tensors(model, path)
        specs = {
            each.path: spec for _, weight, spec in self._quantized(model.plan) for each in self._modules[weight.name]
        }
        settings = with_quantization(self._settings, specs)
        (path / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
        return [*([] if self._has_mlx else [_UNTRIED]), *self.write_side_files(path)]

    def measure(self, model: QuantizedModel, path: Path, trial: SideBySide) -> FileCheck:
        return check_folder(path, self.model, trial, partial(self._decoded, model.plan, path))

    def usage(self, files: Sequence[str], plan: Plan) -> list[Usage]:
        return [Usage("mlx-lm", "sh", shlex.join(["mlx_lm.generate", "--model", files[0], "--prompt", "Hello"]))]

    def _layout_that_loads(self) -> SavedLayout:
        """transformers takes a checkpoint with or without its base model's prefix. mlx-lm takes the published one."""
        layouts = [SavedLayout(self.model, unstacks=False, has_prefix=has_prefix) for has_prefix in (True, False)]
        published = Shards(self.original.source.weight_files).outline
        layouts.sort(key=lambda layout: len(self._outline_under(layout).keys() - published.keys()) if published else 0)
        if not self._has_mlx:
            return layouts[0]
        errors = []
        for layout in layouts:
            try:
                runtime.check_loads(self._settings, self._outline_under(layout))
                return layout
            except runtime.CannotLoad as error:
                errors.append(error)
        raise self._not_taken(errors[0]) from errors[0]

    def _outline_under(self, layout: SavedLayout) -> dict[str, Tensor]:
        saved = (layout.outline(conversion) for conversion in layout.without_copies().values())
        return {name: tensor for each in saved for name, tensor in each.items()}

    def _not_taken(self, error: runtime.CannotLoad) -> QuantplanError:
        return QuantplanError(
            f"{runtime.name_and_version()} cannot load a {type(self.model).__name__} like this one ({error}). "
            "Upgrade it, or choose another --format."
        )

    def _weight(self, layer: str) -> Weight:
        name = self.weight_of(layer)
        return Weight(self._saved_once[self.state[name]], self._layouts[name], self.layout)

    def _quantized(self, plan: Plan) -> Iterator[tuple[str, Weight, WeightSpec]]:
        for name, layer in plan.layers.items():
            if layer.quantized and layer.weight:
                yield name, self._weight(name), layer.weight

    def _tensors(self, layer: str, model: QuantizedModel) -> Iterator[tuple[str, Tensor]]:
        weight = self._weight(layer)
        return weight.tensors(model.only_weight(layer), self._modules[weight.name])

    def _decoded(self, plan: Plan, path: Path, trial: SideBySide) -> Evaluation:
        files, float_of = self.read_back(plan, path)
        codes = self.layout.reader(
            files, [name for _, weight, _ in self._quantized(plan) for name in self.in_float[weight.name].outline]
        )

        def weight_of(layer: PreparedLayer, name: str) -> Tensor:
            weight = self._weight(layer.name)
            return weight.decoded(layer.weights[name].spec, self._modules[weight.name], codes(weight.name), files.read)

        return trial.decoding(weight_of, float_of)
