"""Scores every setting of every layer: from the kept scores if they have it, or else from one pass each way."""

import warnings
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments, tensors_in
from analyzer.passes.blocks import Block

from ..calibration.observing import Observing, balance_for
from ..evaluation import Metric, MetricChoice
from ..execution.driver import Driver
from ..execution.lanes import Lane
from ..execution.ranks import gathered, share
from ..plans.specs import InputSpec, WeightSpec
from ..rounding.feedback import Correlations
from ..rounding.gathering import Gathering
from ..rounding.statistics import source_of
from ..rounding.streamed import StreamedModel
from ..runtime.quantization import PreparedLayer
from ..runtime.quantizers import ActivationQuantizer
from ..runtime.runners import running
from .curvature import PROBE_SEED, Backward, Curvature, NoGradient
from .damage import WeightDamage, input_damage
from .menus import Menu
from .scores import LayerScores, Scores, input_key, kernel_key, weight_key
from .trials import Trials

_DISCRETE_ROLES = {"router", "rpn"}  # their results make choices, of which a gradient knows nothing


class _Wish(NamedTuple):
    """What is to be scored of one layer."""

    weights: dict[tuple[WeightSpec, float], None]  # with the share that balancing moves into the weight
    inputs: dict[InputSpec, None]
    blocks: dict[int, None]  # in which the target's kernels round the input

    @property
    def input_keys(self) -> list[str]:
        return [*map(input_key, self.inputs), *map(kernel_key, self.blocks)]


class Scorer:
    """`model` must be set to the widest plan, under which every input is observed."""

    def __init__(self, model: StreamedModel, menus: list[Menu], metric: MetricChoice, scores: Scores) -> None:
        self._model, self._menus, self._choose_metric, self._scores = model, menus, metric, scores
        self._quantization = model.quantization
        self._wishes: dict[str, _Wish] = defaultdict(lambda: _Wish({}, {}, {}))
        for menu in menus:
            for setting in menu.settings:
                for name, layer in menu.unit.planned(setting).items():
                    if layer.weight:
                        self._wishes[name].weights[layer.weight, self._balance_share(name, layer.input)] = None
                    if layer.input:
                        self._wishes[name].inputs[layer.input] = None
                    if block := menu.unit.target.input_block(layer):
                        self._wishes[name].blocks[block] = None
        self._quantizers: dict[tuple[str, InputSpec], ActivationQuantizer] = {}
        self._input_damage: dict[tuple[str, str], float] = defaultdict(float)  # by layer and key

    def missing(self) -> list[Menu]:
        def is_known(name: str) -> bool:
            known, wish = self._scores.layers.get(name), self._wishes[name]
            keys = [*(weight_key(*each) for each in wish.weights), *wish.input_keys]
            return not keys or (known is not None and (not known.reached or known.damages.keys() >= set(keys)))

        return [menu for menu in self._menus if not all(map(is_known, menu.unit.layers))]

    def measure(self, probed: list[Arguments], others: list[Arguments]) -> None:
        """Gradients are taken on the first batches, and GPTQ's statistics on the others."""
        self._model.blockwise.drive(probed, partial(self._measure, others=others))

    def _measure(self, driver: Driver, others: list[Arguments]) -> None:
        self._driver, lane, menus = driver, Lane(keeps_all=True), self.missing()
        self._quantizers.clear()  # the driver may have begun again
        metric = self._forward(lane)
        self._scores.set_metric(metric.name, metric.why)
        own = {name for menu in share(menus) for name in menu.unit.layers}
        self._probes, self._curvatures = len(lane.results), self._backward(lane, metric, own)
        blind = [menu for menu in share(menus) if any(map(self._is_blind, menu.unit.layers))]
        self._blind = {name for menu in blind for name in menu.unit.layers}
        flat = self._model.blockwise.drive(others, partial(self._score, own))
        trials = Trials(self._quantization, driver, lane, metric, self._input_quantizer)
        for scores in trials.corrected([menu for menu in menus if flat.keys() >= menu.unit.layers.keys()], flat):
            self._scores.add(scores)

    def _forward(self, lane: Lane) -> Metric:
        """Keeps every block's result, and observes the inputs."""
        driver, metric = self._driver, None
        self._observing = Observing(self._quantization, driver)
        with driver.through("Running the float model") as blocks, running(self._observing):
            for block in blocks:
                for position, batch in driver.each_batch(block):
                    output = driver.run(block, lane, position, batch)
                    if block is driver.blocks[-1] and any(tensor.numel() for tensor in tensors_in(output)):
                        metric = metric or self._choose_metric(output)
        if metric is None:
            raise QuantplanError(
                "The model's outputs are empty, so no damage would show. Give data that it responds to."
            )
        return metric

    def _backward(self, lane: Lane, metric: Metric, wanted: set[str]) -> dict[tuple[str, str], Curvature]:
        """Nothing if the metric or the model has no gradient. Then trials take its place, and the plan says so."""
        if not metric.judges:
            return {}
        self._input_damage.clear()
        with_inputs = {name for name in wanted if self._wishes[name].input_keys}
        backward = Backward(self._quantization, self._driver, lane, wanted, with_inputs, self._score_inputs)
        try:
            backward.run(partial(metric.probe, generator=torch.Generator().manual_seed(PROBE_SEED)))
        except NoGradient as fault:
            warnings.warn(f"No gradients ({fault}), so every layer is scored by trials, which is slow.", stacklevel=2)
            return {}
        return backward.curvatures

    def _is_blind(self, name: str) -> bool:
        """Whether the data reached a layer whose damage no gradient shows."""
        roles, weights = self._quantization.plan.layers[name].roles, self._quantization.layers[name].place.weights
        if name not in self._observing.fired or "unused" in roles or not self._wishes[name].weights:
            return False
        return not _DISCRETE_ROLES.isdisjoint(roles) or not any((name, each) in self._curvatures for each in weights)

    def _score(self, names: set[str], driver: Driver) -> dict[str, LayerScores]:
        """Keeps the scores that gradients give. Returns the others, which trials must scale."""
        layers = [
            layer for name, layer in self._quantization.layers.items() if name in names and self._wishes[name].weights
        ]
        due: dict[Block, dict[str, list[PreparedLayer]]] = defaultdict(lambda: defaultdict(list))
        for layer in layers:
            due[driver.last_reader(layer.place.weights)][source_of(layer)].append(layer)
        gathering = Gathering(self._quantization, driver, set(map(source_of, layers)))
        flat: dict[str, LayerScores] = {}

        def work(block: Block) -> dict[str, LayerScores]:
            statistics = gathering.run(block, {source: readers[0] for source, readers in due[block].items()})
            return {
                layer.name: self._layer_scores(layer, inputs)
                for source, inputs in statistics
                for layer in due[block][source]
            }

        with driver.through("Scoring the layers", passes=2) as blocks:
            for block in blocks:
                found = {name: each for part in gathered(partial(work, block)) for name, each in part.items()}
                flat |= {name: each for name, each in found.items() if each.needs_trial}
                if done := {name: each for name, each in found.items() if not each.needs_trial}:
                    self._scores.add(done)
        return flat

    def _layer_scores(self, layer: PreparedLayer, inputs: Correlations | None) -> LayerScores:
        name, wish, is_blind = layer.name, self._wishes[layer.name], layer.name in self._blind
        if name not in self._observing.fired:
            return LayerScores(False, {}, is_blind)
        damages = {key: self._input_damage[name, key] / self._probes for key in wish.input_keys}
        damages |= {weight_key(*each): 0.0 for each in wish.weights}
        for parameter, layout in layer.place.weights.items():
            curvature = self._curvatures.pop((name, parameter), None)
            if curvature or is_blind:  # or else nothing reads its result
                weight = self._driver.store.current(parameter).to(self._driver.device)
                damage = WeightDamage(weight, layout, None if is_blind else curvature, inputs)
                balances = {part: self._balance(layer, part) for part in {part for _, part in wish.weights}}
                for spec, part in wish.weights:
                    damages[weight_key(spec, part)] += damage.of(spec, balances[part]) / self._probes
        return LayerScores(True, damages, is_blind)

    def _score_inputs(self, layer: PreparedLayer, data: Tensor, gradient: Tensor, channel_axis: int) -> None:
        for spec in self._wishes[layer.name].inputs:
            rounded = self._input_quantizer(layer, spec)(data, channel_axis)
            self._input_damage[layer.name, input_key(spec)] += input_damage(rounded, data, gradient, channel_axis)
        for block in self._wishes[layer.name].blocks:
            rounded = self._input_quantizer(layer, InputSpec(group_size=block))(data.float(), channel_axis)
            self._input_damage[layer.name, kernel_key(block)] += input_damage(rounded, data, gradient, channel_axis)

    def _input_quantizer(self, layer: PreparedLayer, spec: InputSpec) -> ActivationQuantizer:
        if (key := (layer.input.point, spec)) not in self._quantizers:
            bounds = self._quantization.plan.layers[layer.name].input_range
            self._quantizers[key] = quantizer = ActivationQuantizer(spec, bounds, self._driver.device)
            if spec.mode == "static":
                quantizer.fit(self._observing.observers[layer.input.point])
            quantizer.balance = self._balance(layer, self._balance_share(layer.name, spec))
        return self._quantizers[key]

    def _balance_share(self, name: str, spec: InputSpec | None) -> float:
        can_balance = spec and spec.mode == "dynamic" and self._quantization.layers[name].place.can_balance
        return spec.balance if spec and can_balance else 0.0

    def _balance(self, layer: PreparedLayer, part: float) -> Tensor | None:
        seen = self._observing.observers.get(layer.input.point)
        if not (part and seen and seen.channel_peaks is not None):
            return None
        siblings = [each for each in self._quantization.layers.values() if each.input.point == layer.input.point]
        readers = [each for each in siblings if each.place.can_balance]
        return balance_for(readers, seen.channel_peaks, part, self._driver.store.current).to(self._driver.device)
