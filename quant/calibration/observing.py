"""Watches the float model's activations, and sets the input quantizers from what it saw."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..execution.driver import Driver
from ..execution.interceptor import Call
from ..execution.weight_store import Read
from ..runtime.observers import Observer
from ..runtime.quantization import PreparedLayer, Quantization, Tap
from ..runtime.quantizers import ActivationQuantizer
from ..runtime.runners import Float
from ..transforms.smoothing_scales import smoothing_scales
from .experts import ExpertVisits

_SLACK = 0.01  # of a tensor's magnitude, for the rounding of half precision

OnInput = Callable[[PreparedLayer, Tensor, int, Call], None]  # a layer, its input, the input's channel axis, its call


class Balancing(NamedTuple):
    """All that an input's balance depends on, beside the data."""

    readers: tuple[PreparedLayer, ...]
    share: float


def balancing_of(quantization: Quantization, quantizer: ActivationQuantizer | None) -> Balancing | None:
    if quantizer is None or quantizer.balance is None:
        return None
    readers = (layer for layer in quantization.layers.values() if layer.input.quantizer is quantizer)
    return Balancing(tuple(readers), quantizer.spec.balance)


class Observing(Float):
    """Shows each tensor to its observer, and each layer's input to `on_input`. Without that, it observes for tuning."""

    def __init__(self, quantization: Quantization, driver: Driver, on_input: OnInput | None = None) -> None:
        super().__init__(quantization)
        self.observers: dict[str, Observer] = {}  # by point
        self.fired: set[str] = set()  # names of layers and taps
        self.experts = ExpertVisits()
        self.is_on = True  # off for another pass over the same data
        self._driver, self._on_input = driver, on_input
        self._observed: tuple[str, object, Tensor | None] = "", None, None
        self._balances: dict[Balancing, Tensor] = {}
        self._histograms: set[str] = set()  # points
        self._balanced: set[str] = set()
        self.heed_plan()

    def heed_plan(self) -> None:
        """From now on, it also observes what the model's present plan needs."""
        quantization, is_tuning = self.quantization, self._on_input is None
        self.sees_outputs |= not is_tuning and any(tap.quantizer for tap in quantization.outputs.values())
        self._head = None if is_tuning or self.sees_outputs else _lone_head(quantization, self._driver)
        taps = [*quantization.taps(), *quantization.outputs.values()]
        quantized = [(tap.point, tap.quantizer) for tap in taps if tap.quantizer]
        self._histograms |= {
            p for p, each in quantized if each.spec.mode == "static" and each.spec.observer != "minmax"
        }
        self._balanced |= {point for point, each in quantized if each.balance is not None}
        if is_tuning:  # it may balance any input that can be
            layers = quantization.layers.values()
            self._balanced = {each.input.point for each in layers if each.input.quantizer and each.place.can_balance}

    def activation(self, tap: Tap, tensor: Tensor, channel_axis: int) -> Tensor:
        if not (self.is_on and self._driver.is_due and tensor.numel()):
            return tensor
        self.fired.add(tap.name)
        axis = channel_axis if tap.point in self._balanced and tap.name in self.quantization.layers else None
        # Layers that share an input come in a row. A layer that comes again may find it overwritten.
        name, key, previous = self._observed
        if previous is not tensor or key != (tap.point, axis) or name == tap.name:
            if tap.point not in self.observers:
                self.observers[tap.point] = Observer(tap.point in self._histograms)
            self.observers[tap.point].update(tensor, tap.name, axis)
            self._observed = tap.name, (tap.point, axis), tensor
        return tensor

    def output(self, tap: Tap, tensor: Tensor) -> Tensor:
        return self.activation(tap, tensor, 1)

    def call(self, layer: PreparedLayer, data: Tensor, channel_axis: int, call: Call) -> Any:
        if self._driver.is_due and data.numel():
            self.fired.add(layer.name)
            self.experts.add(layer, call)
            if self._on_input:
                self._on_input(layer, data, channel_axis, call)
            if layer is self._head:
                self._driver.stop()
        return call()

    def balance(self, balancing: Balancing | None, read: Read) -> Tensor | None:
        """Worked out once, since weights are rounded by it. None if there is none, or the data has not reached it."""
        if balancing is None:
            return None
        seen = self.observers.get(balancing.readers[0].input.point)
        if balancing not in self._balances and seen and seen.channel_peaks is not None:
            self._balances[balancing] = balance_for(balancing.readers, seen.channel_peaks, balancing.share, read)
        return self._balances.get(balancing)

    def set_quantizers(self, read: Read) -> None:
        self.quantization.observers = self.observers
        for quantizer, tap in self.quantization.stored_activations().items():
            if quantizer.spec.mode == "static" and tap.point in self.observers:
                quantizer.fit(self.observers[tap.point])
            elif (balance := self.balance(balancing_of(self.quantization, quantizer), read)) is not None:
                quantizer.balance = balance.to(quantizer.base.device)

    def out_of_range(self) -> list[str]:
        """A proof holds for the example's path, and a plan may be edited, so the data has the last word."""
        strays = []
        for tap in self.quantization.taps():
            if (result := self.quantization.runs.results.get(tap.point)) and result.op != "shortcut":
                continue  # that tensor is observed before its clamp
            if tap.quantizer and (seen := self.observers.get(tap.point)):
                (low, high), spec = tap.quantizer.bounds, tap.quantizer.spec
                low = low if spec.signed or spec.asymmetric else max(low, 0)
                if max(low - seen.low, seen.high - high) > _SLACK * max(seen.high, -seen.low):
                    strays.append(f"{tap.name or 'the model'} ({seen.low:.3g} to {seen.high:.3g})")
        return strays

    def never_fired(self) -> list[str]:
        planned = [name for name, layer in self.quantization.layers.items() if layer.weights]
        planned += [tap.name for tap in self.quantization.taps() if tap.quantizer]
        return [name for name in dict.fromkeys(planned) if name not in self.fired]


def _lone_head(quantization: Quantization, driver: Driver) -> PreparedLayer | None:
    """The final layer, if it is a block by itself. Nothing needs its result, which for a vocabulary is costly."""
    last = next(reversed(quantization.layers.values()), None)
    is_lone = last and len(driver.blocks) > 1 and last.name == driver.blocks[-1].module and last.place.is_own
    has_products = any(tap.quantizer for pair in quantization.products.values() for tap in pair)
    return last if is_lone and not has_products else None


def balance_for(readers: Sequence[PreparedLayer], input_peaks: Tensor, share: float, read: Read) -> Tensor:
    weights = (layout.rows(read(name)) for layer in readers for name, layout in layer.place.weights.items())
    columns = torch.stack([rows.amax(0).maximum(-rows.amin(0)).float().cpu() for rows in weights]).amax(0)
    return smoothing_scales(input_peaks, columns, share).float()
