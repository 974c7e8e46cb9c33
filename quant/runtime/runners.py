"""What happens at each weight and tap: by default, quantizing. Calibration and export do other things there."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor

from analyzer import QuantplanError

from .kernels import integer_convolution
from .quantization import PreparedLayer, Quantization, Tap


class Runner:
    """Simulates the plan."""

    def __init__(self, quantization: Quantization) -> None:
        self.quantization = quantization
        self.sees_outputs = quantization.plan.target == "onnxruntime"
        self._quantized: Tensor | None = None  # the latest; a subclass may leave some inputs in float

    def weight(self, layer: PreparedLayer, name: str, weight: Tensor) -> Tensor:
        quantizer = layer.weights.get(name)
        if quantizer and quantizer.balance is not None:
            _check_ready(layer.input)
        return quantizer(weight) if quantizer else weight

    def activation(self, tap: Tap, tensor: Tensor, channel_axis: int) -> Tensor:
        if tap.quantizer is None:
            return tensor
        _check_ready(tap)
        self._quantized = rounded = tap.quantizer(tensor, channel_axis)
        return rounded  # type: ignore[no-any-return]

    def output(self, tap: Tap, tensor: Tensor) -> Tensor:
        """The plan does not ask for these, so one that calibration never reached is left out."""
        return self.activation(tap, tensor, 1) if tap.quantizer and tap.quantizer.is_ready else tensor

    def call(self, layer: PreparedLayer, data: Tensor, channel_axis: int, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs a layer's op. `data` is the input among the arguments."""
        is_integer = self.sees_outputs and data is self._quantized and len(args) > 2
        if is_integer and (scales := self._kernel_scales(layer, args[1])):
            return integer_convolution(partial(func, **kwargs), args, *scales)
        return func(*args, **kwargs)

    def _kernel_scales(self, layer: PreparedLayer, weight: Tensor) -> list[Tensor] | None:
        """Of input, weight and output, if the layer is one integer convolution of its weight as it is stored."""
        name, stored = f"{layer.name}/output", list(layer.weights.values())
        output = name in self.quantization.outputs and self.quantization.outputs[name].quantizer
        if not (output and output.is_ready and layer.input.quantizer and len(stored) == 1):
            return None
        layout = stored[0].layout
        is_stored = weight.shape == layout.shape and 0 not in layout.summed_axes and not layer.place.computed
        if self.quantization.results[name].after_norm or not is_stored:
            return None
        return [layer.input.quantizer.scale, stored[0].scale, output.scale]


class Observing(Runner):
    """Runs the model in float, and shows each tensor to its observer."""

    def __init__(self, quantization: Quantization) -> None:
        super().__init__(quantization)
        self.sees_outputs = True
        self.fired: set[str] = set()  # names of layers and taps
        self._observed: tuple[str, Any, Tensor | None] = "", None, None

    def weight(self, layer: PreparedLayer, name: str, weight: Tensor) -> Tensor:
        return weight

    def activation(self, tap: Tap, tensor: Tensor, channel_axis: int) -> Tensor:
        self.fired.add(tap.name)
        layer = self.quantization.layers.get(tap.name)
        axis = channel_axis if layer and layer.place.kind == "linear" else None
        # Layers that share an input come in a row. A layer that comes again may find it overwritten.
        name, key, previous = self._observed
        if previous is not tensor or key != (tap.point, axis) or name == tap.name:
            self.quantization.observers[tap.point].update(tensor, tap.name or "the model", axis)
            self._observed = tap.name, (tap.point, axis), tensor
        return tensor

    def output(self, tap: Tap, tensor: Tensor) -> Tensor:
        return self.activation(tap, tensor, 1)

    def call(self, layer: PreparedLayer, data: Tensor, channel_axis: int, func: Any, args: Any, kwargs: Any) -> Any:
        self.fired.add(layer.name)
        return func(*args, **kwargs)


class Float(Observing):
    """Runs the model as if it had no quantizers."""

    def activation(self, tap: Tap, tensor: Tensor, channel_axis: int) -> Tensor:
        return tensor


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


def _check_ready(tap: Tap) -> None:
    if tap.quantizer and not tap.quantizer.is_ready:
        raise QuantplanError(
            f"{tap.name or 'The model'} is not calibrated. Call `quant.calibrate(prepared, batches)` with data "
            "that reaches it, or give it `mode: dynamic` in the plan."
        )
