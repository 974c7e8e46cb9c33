"""All of a prepared model's quantizers, by layer, and the plan that they follow."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import nan
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from analyzer import Facts, QuantplanError
from analyzer.capture.isolation import unwrap
from analyzer.passes.blind_spots import listed

from ..planning.plan import UNBOUNDED, Bounds, Plan
from ..planning.specs import InputSpec, WeightSpec
from .observers import Observer
from .places import LayerPlace, find_results, layer_place
from .quantizers import TINY, ActivationQuantizer, Quantizer, WeightQuantizer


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


class Quantization(nn.Module):
    """It lives inside the prepared model, so scales move, train and are copied with it."""

    model: nn.Module

    def __init__(self, model: nn.Module, plan: Plan, facts: Facts) -> None:
        super().__init__()
        self.__dict__["model"] = model  # not a child: it is the other way round
        self.quantizers = nn.ModuleList()
        self.observers: dict[str, Observer] = defaultdict(Observer)  # by point
        self.results = find_results(facts)
        self.outputs = {name: Tap(name, name) for name in self.results}
        self.sums = {result.operands: self.outputs[name] for name, result in self.results.items() if result.operands}

        points = {name: group[0] for group in plan.shared_inputs for name in group}
        if plan.target == "onnxruntime":
            points |= {reader: name for name, result in self.results.items() for reader in result.readers}
        self.layers = {
            name: PreparedLayer(name, layer_place(layer, facts), Tap(name, points.get(name, name)))
            for name, layer in facts.layers.items()
        }
        self.products = {
            name: (Tap(f"{name} (left)", f"{name}/left"), Tap(f"{name} (right)", f"{name}/right"))
            for name in facts.products
        }
        self.sites: dict[tuple[str, str, int], list[str]] = defaultdict(list)  # fused attention has two products
        for name, product in facts.products.items():
            self.sites[product.module, product.op, product.ordinal].append(name)
        self._first_names = {slot.name: value.name for value, slots in facts.graph.parameters.items() for slot in slots}
        self._made: dict[Any, Any] = {}
        self.configure(plan)

    def parameter_of(self, name: str) -> Tensor:
        """The float weight. Transforms may replace it, so it is looked up each time."""
        return attrgetter(name)(self.model)  # type: ignore[no-any-return]

    def taps(self) -> Iterator[Tap]:
        """Those that the plan speaks of."""
        yield from (layer.input for layer in self.layers.values())
        yield from (tap for pair in self.products.values() for tap in pair)

    def uncalibrated(self) -> list[str]:
        return [tap.name for tap in self.taps() if tap.quantizer and not tap.quantizer.is_ready]

    def check_calibrated(self) -> None:
        if names := self.uncalibrated():
            raise QuantplanError(
                f"These quantizers are not calibrated: {listed(names)}. Call `quant.calibrate(prepared, batches)` "
                "with data that reaches them (--data), or make them dynamic or skip them in the plan."
            )

    def configure(self, plan: Plan) -> None:
        """Follow another plan for the same model and transforms, with no further pass over the data.

        A setting that was used before gets its old quantizer back, with any codes that were chosen for it.
        """
        self.plan = plan
        for name, layer in self.layers.items():
            wanted = plan.layers.get(name)
            if wanted and wanted.quantized:
                self._set_layer(layer, wanted.weight, wanted.input, wanted.input_range)
            else:
                self._set_layer(layer, None, None, UNBOUNDED)
        for name, taps in self.products.items():
            product = plan.matmuls.get(name)
            for tap, side in zip(taps, ("left", "right"), strict=True):
                operand = getattr(product, side) if product and product.quantized else None
                tap.quantizer = operand and self._activation(tap, operand.input, operand.input_range)
        self._set_outputs()
        used: list[Quantizer | None] = [each for layer in self.layers.values() for each in layer.weights.values()]
        used += [tap.quantizer for tap in (*self.taps(), *self.outputs.values())]
        self.quantizers = nn.ModuleList(each for each in dict.fromkeys(used) if each)
        self._fit([each for each in self.quantizers if isinstance(each, ActivationQuantizer) and not each.is_ready])

    def fit(self) -> None:
        """Sets every scale anew, from the weights as they are and from what the observers hold."""
        current = set(self.quantizers)
        self._made = {key: each for key, each in self._made.items() if each in current}
        for name, quantizer in {(n, q) for layer in self.layers.values() for n, q in layer.weights.items()}:
            quantizer.fit(self.parameter_of(name))
        self._fit([each for each in self.quantizers if isinstance(each, ActivationQuantizer)])

    def _fit(self, quantizers: list[ActivationQuantizer]) -> None:
        points = {tap.quantizer: tap.point for tap in (*self.taps(), *self.outputs.values())}
        for quantizer in quantizers:
            observer = self.observers[points[quantizer]]
            if quantizer.spec.mode == "static" and observer.has_data:
                quantizer.fit(observer)
            elif quantizer.balance is not None and observer.channel_peaks is not None:
                self._balance(quantizer, observer.channel_peaks.to(quantizer.base.device))

    def _balance(self, quantizer: ActivationQuantizer, peaks: Tensor) -> None:
        readers = [layer for layer in self.layers.values() if layer.input.quantizer is quantizer]
        weights = [(self.parameter_of(name), each) for layer in readers for name, each in layer.weights.items()]
        columns = torch.stack([each.layout.rows(weight.detach()).abs().amax(0).float() for weight, each in weights])
        peaks = peaks.clamp(min=float(peaks.median()) / 4 + TINY)  # a channel that was quiet may not stay so
        columns = columns.amax(0).clamp(min=float(columns.max()) / 1e4 + TINY)
        quantizer.balance = peaks**quantizer.spec.balance / columns ** (1 - quantizer.spec.balance)
        for weight, each in weights:
            each.balance = quantizer.balance.clone()
            each.fit(weight)

    def _set_layer(
        self, layer: PreparedLayer, weight: WeightSpec | None, spec: InputSpec | None, bounds: Bounds
    ) -> None:
        place = layer.place
        can_balance = (
            weight and place.kind == "linear" and not place.computed and place.whole_rows and _is_matrix(place)
        )
        if spec and spec.balance and not (can_balance and spec.mode == "dynamic"):
            spec = spec.model_copy(update={"balance": 0.0})
        layer.input.quantizer = self._activation(layer.input, None if place.kind == "embedding" else spec, bounds)
        balanced = layer.input.quantizer if spec and spec.balance else None
        layer.weights = {}
        for name, layout in place.weights.items() if weight else ():
            parameter = self.parameter_of(name)
            key = (self._first_names[name], layout, weight, balanced)  # so tied weights share one
            if key not in self._made:
                assert weight
                self._made[key] = made = WeightQuantizer(weight, layout, parameter)
                if not made.base.isfinite().all():
                    raise QuantplanError(f"The weight {name} holds NaN or infinity. Check the checkpoint.")
                if balanced:
                    made.balance = balanced.balance = torch.full((made.width,), nan, device=parameter.device)
            layer.weights[name] = self._made[key]

    def _activation(self, tap: Tap, spec: InputSpec | None, bounds: Bounds) -> ActivationQuantizer | None:
        if spec is None:
            return None
        key = (tap.point, spec, bounds)
        if key not in self._made:
            self._made[key] = ActivationQuantizer(spec, bounds, next(self.model.parameters()).device)
        return self._made[key]  # type: ignore[no-any-return]

    def _set_outputs(self) -> None:
        for name, result in self.results.items():
            layer = self.layers[result.layer]
            given = layer.input.quantizer and layer.input.quantizer.spec
            is_integer = all(self.outputs[operand].quantizer for operand in result.operands)
            is_integer &= bool(layer.weights) and all(map(_suits_kernel, layer.weights.values()))
            spec = None
            if is_integer and given and (given.number_type, given.mode) == ("int8", "static"):
                signed = result.bounds[0] < 0
                spec = InputSpec(observer=given.observer, signed=signed, asymmetric=signed)
            self.outputs[name].quantizer = self._activation(self.outputs[name], spec, result.bounds)
            if (quantizer := self.outputs[name].quantizer) and self.plan.target != "onnxruntime":
                quantizer.log_gain = None  # only the exported model has it, so there is nothing to learn from


def _is_matrix(place: LayerPlace) -> bool:
    return all(len(layout.shape) == 2 for layout in place.weights.values()) and place.channel_axis < 0


def _suits_kernel(quantizer: WeightQuantizer) -> bool:
    return quantizer.spec.format == "int" and quantizer.spec.granularity != "group"


def find_quantization(model: nn.Module) -> Quantization | None:
    return next((module for module in unwrap(model).modules() if isinstance(module, Quantization)), None)


def quantization_of(prepared: nn.Module) -> Quantization:
    found = find_quantization(prepared) if isinstance(prepared, nn.Module) else None
    if found is None:
        raise QuantplanError("This model is not prepared. Pass the one that `quant.prepare` returns.")
    return found
