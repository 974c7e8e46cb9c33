"""The ranges of weights and activations, by layer."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from analyzer import QuantplanError

from ..plans.plan import UNBOUNDED, Bounds
from .planned_model import PlannedModel


class Spread(NamedTuple):
    low: float
    high: float
    typical: float  # the median over output channels of a channel's largest magnitude


def weight_ranges(planned: PlannedModel) -> dict[str, Spread]:
    """Nothing for a layer without weights, or with an empty one."""
    if planned.model is None:
        return {}
    import torch

    from analyzer.capture.isolation import unwrap

    parameters = dict(unwrap(planned.model).named_parameters(remove_duplicate=False))
    found = {}
    for name, layer in planned.facts.layers.items():
        weights = [parameters[key].detach() for key in layer.weights]
        if all(weight.numel() and not weight.is_meta for weight in weights):
            # Reduced first, so that no weight is copied. Torch cannot reduce 8-bit floats.
            weights = [weight.float() if weight.element_size() == 1 else weight for weight in weights]
            lows = torch.cat([weight.amin(layer.summed_axes).flatten().float() for weight in weights])
            highs = torch.cat([weight.amax(layer.summed_axes).flatten().float() for weight in weights])
            found[name] = Spread(float(lows.min()), float(highs.max()), float(highs.maximum(-lows).median()))
    return found


def activation_ranges(
    planned: PlannedModel, example: Any, batches: Iterable[Any] | None, **reading: Any
) -> dict[str, Bounds]:
    """What each layer's input holds on the batches, or held when a prepared model was calibrated."""
    quantization = planned.quantization
    if batches is not None:
        if quantization or planned.model is None:
            raise QuantplanError("Batches are run on the original model. Give that, or leave them out.")
        from ..rounding import calibrate
        from ..runtime import prepare
        from ..runtime.quantization import quantization_of

        # Ranges are seen in float, so the plan's slower work on weights would be wasted.
        quick = planned.plan.model_copy(deep=True, update={"target": "any"})
        for layer in quick.layers.values():
            layer.weight = layer.weight and layer.weight.model_copy(update={"rounding": "nearest"})
        prepared = prepare(planned.model, quick, example, **reading)
        calibrate(prepared, batches, to_inputs=reading["to_inputs"])
        quantization = quantization_of(prepared)
    if quantization is None:
        return {}
    ranges = {}
    for name, layer in planned.plan.layers.items():
        seen = quantization.observers.get(quantization.layers[name].input.point)
        if seen and seen.has_data:
            # Between integer kernels a tensor is observed before its clamp.
            least, most = layer.input_range if quantization.target.rounds_outputs else UNBOUNDED
            ranges[name] = max(seen.low, least), min(seen.high, most)
    return ranges
