"""Writes the folder, and reads it back."""

import json
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from torch import Tensor

from analyzer import QuantplanError
from analyzer.errors import listed

from ...evaluation import Evaluation
from ...formats.layout import Layout
from ...plans.name_patterns import named
from ...plans.plan import Plan
from ...plans.specs import WeightSpec
from ...rounding.rounded import QuantizedModel
from ...rounding.side_by_side import SideBySide
from ...rounding.working_copy import WorkingCopy
from ...runtime.layer_place import layer_place
from ...sources.data.tokens import are_text_alone, tokens_of
from ...sources.models.saved_layout import SavedLayout
from ...sources.models.shards import Shards
from ...sources.models.source import is_decoder_alone
from ...targets.mlx import Mlx
from ...targets.weights_only import in_float
from ..hub_folder import HubFolderWriter, TensorSet, joined
from ..saved_version import SavedVersion
from ..writer import FileCheck, FloatModel, Usage
from . import runtime
from .check import check_folder
from .config import model_settings, with_quantization
from .departures import departures
from .modules import usual_modules
from .reading import CannotDecode, MlxFolder
from .tensors import Module, Weight

_LOST = "mlx-lm drops or changes their weights as it loads them"
_UNTRIED = (
    "mlx-lm is not installed, so it is not known to load this folder, or to compute what transformers does. "
    "Install quantplan[mlx] to have that tried."
)


class MlxWriter(HubFolderWriter):
    format_name = "MLX"
    library = "mlx"

    def __init__(self, path: Path, original: FloatModel) -> None:
        super().__init__(path, original)
        if not is_decoder_alone(self.model):
            raise QuantplanError(
                f"mlx-lm runs language models that are a decoder alone, and {type(self.model).__name__} is none. "
                "Choose another --format."
            )
        self._settings, self._has_mlx = model_settings(self.model, original.source), runtime.is_installed()
        with self._refusing():
            self.layout, self._departures = self._layout_that_loads(), list(departures(self._settings))
        self._saved_once = {self.state[name]: name for name in self.in_float}  # a tied weight has several names
        self._layouts: dict[str, Layout] = {}  # of each parameter, as the model reads it
        self._modules: dict[str, list[Module]] = {}  # by weight

    def check_model(self, model: WorkingCopy) -> None:
        super().check_model(model)
        for layer in model.facts.layers.values():
            self._layouts |= layer_place(layer, model.facts).weights

    def check(self, plan: Plan) -> None:
        Mlx().check(plan)

    def fitted(self, plan: Plan) -> Plan:
        """Finds the modules of mlx-lm for each quantized layer. One that has none stays in float."""
        weights = {name: weight for name, weight, _ in self._quantized(plan)}
        self._find_modules(weights, plan)
        lost = {name: in_float(plan.layers[name], _LOST) for name in weights if weights[name].name not in self._modules}
        if len(lost) == len(weights):
            raise QuantplanError("The plan quantizes no layer that MLX can take. Choose another recipe or --format.")
        warnings = [f"These layers stay in float, as {_LOST}: {named(lost)}."] if lost else []
        return plan.model_copy(update={"layers": plan.layers | lost, "warnings": plan.warnings + warnings})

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
        settings = with_quantization(self._settings, specs) if specs else self._settings
        (path / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
        notes = [each.warning for each in self._departures] + [_UNTRIED] * (not self._has_mlx)
        return [*notes, *self.write_side_files(path)]

    def measure(self, path: Path, trial: SideBySide) -> FileCheck:
        return check_folder(path, self.model, trial, partial(self._decoded, path))

    def usage(self, files: Sequence[str], plan: Plan) -> list[Usage]:
        return [Usage("mlx-lm", "sh", shlex.join(["mlx_lm.generate", "--model", files[0], "--prompt", "Hello"]))]

    def _find_modules(self, weights: dict[str, Weight], plan: Plan) -> None:
        asked = {}
        for name, weight in weights.items():
            # Of experts that are modules of their own, it stacks the scales too, where it takes them at all.
            is_listed = plan.layers[name].kind == "linear" and "expert" in plan.layers[name].roles
            if self._has_mlx and not is_listed:
                asked[weight.name] = weight
            else:
                self._modules[weight.name] = usual_modules(weight, self.model)
        if asked := {name: weight for name, weight in asked.items() if name not in self._modules}:
            with self._refusing():
                self._modules |= runtime.modules_of(self._settings, joined(self.in_float.values()), [*asked.values()])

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
        raise errors[0]

    def _outline_under(self, layout: SavedLayout) -> dict[str, Tensor]:
        saved = (layout.outline(conversion) for conversion in layout.without_copies().values())
        return {name: tensor for each in saved for name, tensor in each.items()}

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except runtime.CannotLoad as error:
            raise QuantplanError(
                f"{runtime.name_and_version()} cannot load a {type(self.model).__name__} like this one, even in float "
                f"({error}). Add any setting that it names to config.json, upgrade it, or choose another --format."
            ) from error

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

    def _decoded(self, path: Path, trial: SideBySide) -> Evaluation:
        """In doubt where mlx-lm is known to compute something else on this data."""
        folder, plan = MlxFolder(path), trial.blockwise.quantization.plan
        version = SavedVersion(path, self.model, self.layout, folder.floats)
        coded = {name: self._weight(name) for name in plan.layers if self.weight_of(name) in version.missing}
        self._find_modules(coded, plan)
        decoders = {name: folder.decoder(weight, self._modules.get(weight.name, [])) for name, weight in coded.items()}
        version.add({self.weight_of(name): decode for name, decode in decoders.items() if decode})
        if version.missing:
            raise CannotDecode(f"it holds {listed(version.missing, 1)} in a form that only mlx-lm reads")
        evaluation = version.judged(trial).evaluation
        texts = (tokens_of(self.model, batch) for batch in trial.batches if are_text_alone(self.model, [batch]))
        longest = max((tokens.shape[-1] for tokens in texts), default=1)
        return evaluation.in_doubt() if any(each.after < longest for each in self._departures) else evaluation
