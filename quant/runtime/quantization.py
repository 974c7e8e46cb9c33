"""All of a prepared model's quantizers, by layer, and the plan that they follow."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from math import nan
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from analyzer import Facts, Opaque, QuantplanError
from analyzer.capture.inputs import Arguments
from analyzer.capture.isolation import unwrap
from analyzer.errors import listed
from analyzer.ir.search import search

from ..execution.weight_store import holder_of
from ..formats.catalogue import GGML_FORMATS
from ..formats.layout import Layout
from ..plans.plan import UNBOUNDED, Bounds, LayerPlan, Plan
from ..plans.specs import InputSpec, WeightSpec
from ..targets import TARGETS
from .labels import Labels
from .layer_place import LayerPlace, layer_place
from .observers import Observer
from .quantizers import ActivationQuantizer, Quantizer, WeightQuantizer
from .training import watch

_KEPT_BATCHES = 32


@dataclass(eq=False)
class Tap:
    """A tensor that can be observed and quantized. Taps on one tensor have the same `point`."""

    name: str
    point: str
    quantizer: ActivationQuantizer | None = None


@dataclass(eq=False)
class PreparedLayer:
    name: str
    place: LayerPlace
    input: Tap
    weights: dict[str, WeightQuantizer] = field(default_factory=dict)  # by parameter; empty in float

    @property
    def balancer(self) -> ActivationQuantizer | None:
        """Its input's quantizer, if that moves part of the range into the weight."""
        quantizer = self.input.quantizer
        return quantizer if quantizer and quantizer.balance is not None else None


class StoredWeight(NamedTuple):
    """One quantized copy of a parameter. Tied layers with one setting share it."""

    name: str  # in a checkpoint
    parameter: str
    layers: list[PreparedLayer]


class Quantization(nn.Module):
    """It lives inside the prepared model, so scales move, train and are copied with it."""

    model: nn.Module

    def __init__(self, model: nn.Module, plan: Plan, facts: Facts, opaque: tuple[Opaque, ...] = ()) -> None:
        super().__init__()
        self.__dict__["model"] = model  # not a child: it is the other way round
        self.opaque, self.target = opaque, TARGETS[plan.target]
        self.observers: dict[str, Observer] = {}  # by point, from the last calibration
        self.samples: list[Arguments] = []  # of the calibration data, if the target's files need more ranges
        self.gains: dict[str, Tensor] = {}  # by parameter: how much the plan's transforms have scaled each row
        self.runs = self.target.runs(facts, plan)
        self.outputs = {name: Tap(name, name) for name in self.runs.results}

        points = {name: group[0] for group in plan.shared_inputs for name in group}
        if self.target.rounds_outputs:
            points |= {reader: name for name, result in self.runs.results.items() for reader in result.readers}
        self.layers = {
            name: PreparedLayer(name, layer_place(layer, facts), Tap(name, points.get(name, name)))
            for name, layer in facts.layers.items()
        }
        self.products = {
            name: (Tap(f"{name} (left)", f"{name}/left"), Tap(f"{name} (right)", f"{name}/right"))
            for name in facts.products
        }
        self.sites: dict[tuple[str, str, int], list[str]] = {}  # fused attention has two products
        for name, product in facts.products.items():
            self.sites.setdefault((product.module, product.op, product.ordinal), []).append(name)

        ends = set(search(facts.graph.outputs, "backward", target=facts.flow.is_layer, first_match=True))
        # Their results reach the model's outputs through no other layer.
        self.final_layers = {
            name for name, each in facts.layers.items() if any(call.node in ends for call in each.calls)
        }

        # These outlive a run, since a model may cache what it made from a weight.
        self.from_weights: Labels[list[PreparedLayer]] = Labels()
        self.on_grids: Labels[str] = Labels()  # the name of the result that an integer kernel would have written

        self._first_names = {slot.name: value.name for value, slots in facts.graph.parameters.items() for slot in slots}
        self.holders = {name: holder_of(model, name) for each in self.layers.values() for name in each.place.weights}
        self.configure(plan)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        watch(self)  # a copy of a prepared model may be the one that is trained

    def parameter_of(self, name: str) -> Tensor:
        """The float weight. It may be replaced, so it is looked up each time."""
        return getattr(*self.holders[name])  # type: ignore[no-any-return]

    def taps(self) -> Iterator[Tap]:
        """Those that the plan speaks of."""
        yield from (layer.input for layer in self.layers.values())
        yield from (tap for pair in self.products.values() for tap in pair)

    def stored_weights(self) -> dict[WeightQuantizer, StoredWeight]:
        """Each goes by the first parameter that has it."""
        stored: dict[WeightQuantizer, StoredWeight] = {}
        taken = set()
        for layer in self.layers.values():
            for parameter, quantizer in layer.weights.items():
                if quantizer not in stored:
                    name = f"{parameter}@{layer.name}" if parameter in taken else parameter  # it makes two layers
                    stored[quantizer] = StoredWeight(name, parameter, [])
                    taken.add(parameter)
                stored[quantizer].layers.append(layer)
        return stored

    def stored_activations(self) -> dict[ActivationQuantizer, Tap]:
        """Each with the first tap that has it."""
        taps: dict[ActivationQuantizer, Tap] = {}
        for tap in (*self.taps(), *self.outputs.values()):
            if tap.quantizer:
                taps.setdefault(tap.quantizer, tap)
        return taps

    def carry(self, old: Tensor, new: Tensor) -> None:
        """A copy of a tensor is known as the tensor was."""
        for labels in (self.from_weights, self.on_grids):
            labels.carry(old, new)

    def keep_samples(self, batches: Iterable[Arguments]) -> None:
        self.samples = list(islice(batches, _KEPT_BATCHES)) if self.target.pairs_every_operator else []

    def check_calibrated(self) -> None:
        if names := [tap.name for tap in self.taps() if tap.quantizer and not tap.quantizer.is_ready]:
            raise QuantplanError(
                f"These quantizers are not calibrated: {listed(names)}. Call `quant.calibrate(prepared, batches)` "
                "with data that reaches them (--data), or make them dynamic or skip them in the plan."
            )

    def configure(self, plan: Plan) -> None:
        """Follow another plan for the same model and transforms, with new and empty quantizers."""
        self.plan = plan
        made = _Quantizers(next(self.model.parameters(), torch.empty(0)).device)
        for name, layer in self.layers.items():
            wanted = plan.layers.get(name)
            self._set_layer(layer, wanted if wanted and wanted.quantized else None, made)
        for name, taps in self.products.items():
            product = plan.matmuls.get(name)
            for tap, side in zip(taps, ("left", "right"), strict=True):
                operand = getattr(product, side) if product and product.quantized else None
                tap.quantizer = operand and made.activation(tap, operand.input, operand.input_range)
        self._set_outputs(made)
        used: list[Quantizer] = [*self.stored_weights(), *self.stored_activations()]
        self.quantizers = nn.ModuleList(used)
        self.stored_names = {quantizer: stored.name for quantizer, stored in self.stored_weights().items()}

    def _set_layer(self, layer: PreparedLayer, wanted: LayerPlan | None, made: "_Quantizers") -> None:
        place = layer.place
        weight = wanted.weight if wanted else None
        spec = wanted.input if wanted and place.kind != "embedding" else None
        if spec and spec.balance and not (weight and place.can_balance and spec.mode == "dynamic"):
            spec = spec.model_copy(update={"balance": 0.0})
        layer.input.quantizer = made.activation(layer.input, spec, wanted.input_range if wanted else UNBOUNDED)
        if layer.input.quantizer and spec and spec.balance:
            [layout] = place.weights.values()
            layer.input.quantizer.balance = torch.full((layout.width,), nan, device=made.device)
        layer.weights = {}
        for name, layout in place.weights.items():
            if wanted and weight:
                if weight.format in GGML_FORMATS and not layer.balancer:
                    layout = replace(layout, runs=tuple(wanted.in_base.column_order))
                _check_width(layer.name, weight, layout)
                layer.weights[name] = made.weight(self._first_names[name], weight, layout, layer.balancer)

    def _set_outputs(self, made: "_Quantizers") -> None:
        self.followed = self.target.rounded_results(self.runs, self.plan)
        for name, result in self.runs.results.items():
            tap, spec = self.outputs[name], self.followed.get(name)
            # Where a layer rounds the same tensor in the same way, one quantizer serves both, also in training.
            inputs = (self.layers[reader].input.quantizer for reader in result.readers if result.op == "shortcut")
            shared = next((each for each in inputs if each and each.spec == spec), None)
            tap.quantizer = shared or made.activation(tap, spec, result.bounds)
            if tap.quantizer and not self.target.rounds_outputs:
                tap.quantizer.log_gain = None  # only the exported model has it, so there is nothing to learn from


class _Quantizers:
    """Makes each quantizer once, so that tied weights and shared inputs with one setting share it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._weights: dict[object, WeightQuantizer] = {}
        self._activations: dict[object, ActivationQuantizer] = {}

    def weight(self, name: str, spec: WeightSpec, layout: Layout, balancer: Quantizer | None) -> WeightQuantizer:
        if (key := (name, spec, layout, balancer)) not in self._weights:
            self._weights[key] = WeightQuantizer(spec, layout)
        return self._weights[key]

    def activation(self, tap: Tap, spec: InputSpec | None, bounds: Bounds) -> ActivationQuantizer | None:
        if spec is None:
            return None
        if (key := (tap.point, spec, bounds)) not in self._activations:
            self._activations[key] = ActivationQuantizer(spec, bounds, self.device)
        return self._activations[key]


def _check_width(name: str, spec: WeightSpec, layout: Layout) -> None:
    if spec.blocks and layout.width % spec.blocks.size:
        raise QuantplanError(
            f"{name} is {layout.width} wide, and {spec.format} needs a multiple of {spec.blocks.size}. "
            "Give it another format in the plan."
        )
    if layout.runs and layout.width % len(layout.runs):
        raise QuantplanError(f"The column_order of {name} does not fit its width of {layout.width}. Remove it.")


def find_quantization(model: nn.Module) -> Quantization | None:
    return next((module for module in unwrap(model).modules() if isinstance(module, Quantization)), None)


def quantization_of(prepared: nn.Module) -> Quantization:
    found = find_quantization(prepared) if isinstance(prepared, nn.Module) else None
    if found is None:
        raise QuantplanError("This model is not prepared. Pass the one that `quant.prepare` returns.")
    return found
