"""Runs the model with one unit quantized, for the units of which a gradient cannot tell."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean

from torch import Tensor

from analyzer.passes.blocks import Block

from ..evaluation import Metric
from ..execution.driver import Driver
from ..execution.lanes import Lane
from ..execution.ranks import gathered, ranks, share
from ..formats.tensor import round_to_nearest
from ..plans.specs import InputSpec, WeightSpec
from ..progress import track
from ..runtime.quantization import PreparedLayer, Quantization, Tap
from ..runtime.quantizers import ActivationQuantizer
from ..runtime.runners import Float, Runner, running
from .menus import Menu
from .scores import LayerScores, input_key, weight_key

InputQuantizer = Callable[[PreparedLayer, InputSpec], ActivationQuantizer]


class Trials:
    """The blocks before a unit are not computed again: the lane has their results."""

    def __init__(
        self, quantization: Quantization, driver: Driver, lane: Lane, metric: Metric, input_quantizer: InputQuantizer
    ) -> None:
        self._quantization, self._driver, self._lane = quantization, driver, lane
        self._metric, self._input_quantizer = metric, input_quantizer

    def corrected(self, menus: list[Menu], flat: dict[str, LayerScores]) -> Iterator[dict[str, LayerScores]]:
        """`flat` has each layer's own error under every setting. Trials tell what that error does to the output."""
        if not menus:
            return
        turns = [menus[start : start + ranks()] for start in range(0, len(menus), ranks())]
        with self._driver.opened():
            self._references = self._outputs(Float(self._quantization), self._driver.blocks[-1])
            for turn in track(turns, "Trying layers one at a time", len(turns)):
                for part in gathered(partial(self._share_of, turn, flat)):
                    yield from part

    def _share_of(self, turn: list[Menu], flat: dict[str, LayerScores]) -> list[dict[str, LayerScores]]:
        return [self._corrected(menu, {name: flat[name] for name in menu.unit.layers}) for menu in share(turn)]

    def _corrected(self, menu: Menu, flat: dict[str, LayerScores]) -> dict[str, LayerScores]:
        names = [name for name, scores in flat.items() if scores.reached]
        # A count of changed answers may show nothing at the usual width, so the narrowest is tried as well.
        factors = [0.0]
        for weight in menu.trial_weights:
            if own := sum(flat[name].damages[weight_key(weight, 0.0)] for name in names):
                factors.append(self.damage(dict.fromkeys(names, weight), {}) / own)
        damages = {name: dict(flat[name].damages) for name in names}
        for known in damages.values():  # those of inputs are in the metric's units already
            known |= {key: value * max(factors) for key, value in known.items() if key.startswith("weight ")}
        for inputs in dict.fromkeys(setting.inputs for setting in menu.settings):
            specs = {name: spec for name in names if (spec := menu.unit.input_of(name, inputs))}
            each = self.damage({}, specs) / len(specs) if specs else 0.0
            for name, spec in specs.items():
                damages[name][input_key(spec)] = each
        return {name: replace(scores, damages=damages.get(name, {})) for name, scores in flat.items()}

    def damage(self, weights: dict[str, WeightSpec], inputs: dict[str, InputSpec]) -> float:
        layers = self._quantization.layers
        quantizers = {name: self._input_quantizer(layers[name], spec) for name, spec in inputs.items()}
        first = self._driver.first_reader(each for name in (*weights, *inputs) for each in layers[name].place.weights)
        outputs = self._outputs(_Partial(self._quantization, weights, quantizers), first)
        return fmean(self._metric(output, wanted) for output, wanted in zip(outputs, self._references, strict=True))

    def _outputs(self, runner: Runner, first: Block) -> list[object]:
        driver, lane = self._driver, self._lane.fork(first)
        for block in driver.blocks[first.index :]:
            with driver.loaded(block), running(runner):
                results = [driver.run(block, lane, *numbered) for numbered in driver.each_batch(block)]
        return results


class _Partial(Float):
    """Quantizes only the chosen weights and inputs."""

    def __init__(
        self, quantization: Quantization, weights: dict[str, WeightSpec], inputs: dict[str, ActivationQuantizer]
    ) -> None:
        super().__init__(quantization)
        self._specs, self._inputs = weights, inputs
        self._rounded: dict[tuple[str, str], Tensor] = {}

    def weight(self, layer: PreparedLayer, name: str, weight: Tensor) -> Tensor:
        if layer.name not in self._specs:
            return weight
        if (layer.name, name) not in self._rounded:
            rounded = round_to_nearest(weight, self._specs[layer.name], layer.place.weights[name])
            self._rounded[layer.name, name] = rounded.dequantize(weight.dtype)
        return self._rounded[layer.name, name]

    def activation(self, tap: Tap, tensor: Tensor, channel_axis: int) -> Tensor:
        return self._inputs[tap.name](tensor, channel_axis) if tap.name in self._inputs else tensor
