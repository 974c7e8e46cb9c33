"""What happens at each weight and tap: by default, quantizing. Calibration and export do other things there."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from analyzer import QuantplanError

from ..execution.interceptor import Call
from ..formats.tensor import QuantizedTensor
from ..targets.integer_runs import output_of
from .kernels import integer_convolution
from .quantization import PreparedLayer, Quantization, Tap
from .quantizers import WeightQuantizer

Find = Callable[[PreparedLayer, str], QuantizedTensor]
FindWeight = Callable[[PreparedLayer, str], Tensor | None]


class Runner:
    """Simulates the plan."""

    def __init__(self, quantization: Quantization) -> None:
        self.quantization = quantization
        self.sees_outputs = quantization.target.rounds_outputs
        self._quantized: Tensor | None = None  # the latest; a subclass may leave some inputs in float

    def weight(self, layer: PreparedLayer, name: str, weight: Tensor) -> Tensor:
        quantizer = layer.weights.get(name)
        return quantizer(weight) if quantizer else weight

    def weight_scale(self, quantizer: WeightQuantizer) -> Tensor:
        return quantizer.scales["scale"].float()

    def activation(self, tap: Tap, tensor: Tensor, channel_axis: int) -> Tensor:
        if tap.quantizer is None or not tensor.numel():  # an expert may get no rows
            return tensor
        if not tap.quantizer.is_ready:
            raise QuantplanError(
                f"{tap.name or 'The model'} is not calibrated. Call `quant.calibrate(prepared, batches)` with data "
                "that reaches it, or give it `mode: dynamic` in the plan."
            )
        self._quantized = rounded = tap.quantizer(tensor, channel_axis)
        return rounded  # type: ignore[no-any-return]

    def output(self, tap: Tap, tensor: Tensor) -> Tensor:
        """The plan does not ask for these, so one that calibration never reached is left out."""
        return self.activation(tap, tensor, 1) if tap.quantizer and tap.quantizer.is_ready else tensor

    def call(self, layer: PreparedLayer, data: Tensor, channel_axis: int, call: Call) -> Any:
        """Runs a layer's op. `data` is the input among the arguments."""
        is_integer = self.sees_outputs and data is self._quantized and len(call.args) > 2
        if is_integer and (scales := self._kernel_scales(layer, call.args[1])):
            return integer_convolution(call, *scales)
        return call()

    def product(self, call: Call) -> Any:
        """Runs a product of activations that has no quantizers."""
        return call()

    def before_add(self, call: Call) -> None:
        """Hears of each sum between the layers."""

    def _kernel_scales(self, layer: PreparedLayer, weight: Tensor) -> list[Tensor] | None:
        """Of input, weight and output, if the layer is one integer convolution of its weight as it is stored."""
        name, stored = output_of(layer.name), list(layer.weights.values())
        output = name in self.quantization.outputs and self.quantization.outputs[name].quantizer
        if not (
            layer.place.kind == "conv" and output and output.is_ready and layer.input.quantizer and len(stored) == 1
        ):
            return None
        layout = stored[0].layout
        is_stored = weight.shape == layout.shape and 0 not in layout.summed_axes and not layer.place.computed
        if self.quantization.runs.results[name].after_norm or not is_stored:
            return None
        return [layer.input.quantizer.scale, self.weight_scale(stored[0]), output.scale]


class Float(Runner):
    """Runs the model as if it had no quantizers."""

    def __init__(self, quantization: Quantization) -> None:
        super().__init__(quantization)
        self.sees_outputs = False

    def weight(self, layer: PreparedLayer, name: str, weight: Tensor) -> Tensor:
        return weight

    def activation(self, tap: Tap, tensor: Tensor, channel_axis: int) -> Tensor:
        return tensor


class Decoding(Runner):
    """Takes the quantized weights from elsewhere, by layer and parameter, and decodes each once."""

    def __init__(self, quantization: Quantization, find: Find) -> None:
        super().__init__(quantization)
        self._find = find
        self._decoded: dict[tuple[str, str], Tensor] = {}
        self._scales: dict[WeightQuantizer, Tensor] = {}

    def weight(self, layer: PreparedLayer, name: str, weight: Tensor) -> Tensor:
        if name not in layer.weights:
            return weight
        if (layer.name, name) not in self._decoded:
            found = self._find(layer, name).to(weight.device)
            self._scales[layer.weights[name]] = found.grid.scale
            self._decoded[layer.name, name] = found.dequantize(weight.dtype)
        return self._decoded[layer.name, name]

    def weight_scale(self, quantizer: WeightQuantizer) -> Tensor:
        return self._scales[quantizer]


class Reading(Runner):
    """Takes the values of any weight from a file, and reads each once. One that the file lacks stays the model's."""

    def __init__(self, quantization: Quantization, find: FindWeight) -> None:
        super().__init__(quantization)
        self._find = find
        self._read: dict[tuple[str, str], Tensor] = {}

    def weight(self, layer: PreparedLayer, name: str, weight: Tensor) -> Tensor:
        if (layer.name, name) not in self._read:
            found = self._find(layer, name)
            self._read[layer.name, name] = weight if found is None else found.to(weight)
        return self._read[layer.name, name]


_CHOSEN: ContextVar[Runner | None] = ContextVar("runner", default=None)


@contextmanager
def running(runner: Runner) -> Iterator[None]:
    token = _CHOSEN.set(runner)
    try:
        yield
    finally:
        _CHOSEN.reset(token)


def runner_for(quantization: Quantization) -> Runner:
    chosen = _CHOSEN.get()
    return chosen if chosen and chosen.quantization is quantization else Runner(quantization)
