"""Scores every setting of every layer: from the kept scores if they have it, or else from one pass each way."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from analyzer import QuantplanError
from analyzer.capture.inputs import tensors_in
from analyzer.passes.blocks import Block

from ..calibration.observing import Observing, balance_for
from ..calibration.statistics import source_of
from ..calibration.streamed import StreamedModel
from ..evaluation import Distance, Metric, choose_metric
from ..execution.driver import Driver, Lane
from ..execution.ranks import gathered, rank, ranks
from ..planning.specs import InputSpec, WeightSpec
from ..runtime.quantization import PreparedLayer
from ..runtime.quantizers import ActivationQuantizer
from ..runtime.runners import running
from .curvature import Backward, NoGradient, Probe
from .damage import InputMoments, WeightDamage, input_damage
from .menus import Menu
from .scores import LayerScores, Scores, input_key, weight_key
from .trials import Trials

_DISCRETE_ROLES = {"router", "rpn"}  # their results make choices, of which a gradient knows nothing


class _Wish(NamedTuple):
    """What is to be scored of one layer."""

    weights: dict[tuple[WeightSpec, float], None]  # with the share that balancing moves into the weight
    inputs: dict[InputSpec, None]


class Scorer:
    """`model` must be set to the widest plan, under which every input is observed."""

    def __init__(self, model: StreamedModel, menus: list[Menu], metric: str | Distance, scores: Scores) -> None:
        self._model, self._menus, self._wanted_metric, self._scores = model, menus, metric, scores
        self._quantization = model.quantization
        self._wishes: dict[str, _Wish] = defaultdict(lambda: _Wish({}, {}))
        for menu in menus:
            for setting in menu.settings:
                for name, layer in menu.unit.planned(setting).items():
                    if layer.weight:
                        self._wishes[name].weights[layer.weight, self._share(name, layer.input)] = None
                    if layer.input:
                        self._wishes[name].inputs[layer.input] = None
        self._quantizers: dict[tuple[str, InputSpec], ActivationQuantizer] = {}
        self._input_damage: dict[tuple[str, InputSpec], float] = defaultdict(float)

    def missing(self) -> list[Menu]:
        def is_known(name: str) -> bool:
            known, wish = self._scores.layers.get(name), self._wishes[name]
            keys = [*(weight_key(*each) for each in wish.weights), *map(input_key, wish.inputs)]
            return not keys or (known is not None and (not known.reached or known.damages.keys() >= set(keys)))

        return [menu for menu in self._menus if not all(map(is_known, menu.unit.layers))]

    def measure(self, driver: Driver, calibration_share: float) -> None:
        """The driver's batches are this share of those that calibration will see."""
        self._driver, self._calibration_share = driver, calibration_share
        self._lane = lane = Lane(keeps_all=True)
        menus = self.missing()
        metric = self._forward(lane)
        self._scores.set_metric(metric.name, metric.why)
        generator = torch.Generator().manual_seed(0)
        try:
            flat = self._backward(menus, lane, partial(metric.probe, generator=generator) if metric.judges else None)
        except NoGradient:
            flat = self._backward(self.missing(), lane, None)
        if flat:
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
                        metric = metric or choose_metric(self._wanted_metric, output, self._model.facts)
        if metric is None:
            raise QuantplanError(
                "The model's outputs are empty, so no damage would show. Give data that it responds to."
            )
        return metric

    def _backward(self, menus: list[Menu], lane: Lane, probe: Probe | None) -> dict[str, LayerScores]:
        """Keeps the scores that gradients give. Returns those of the other units, which trials must scale."""
        driver, flat = self._driver, {}
        self._input_damage.clear()
        due: dict[Block, list[Menu]] = defaultdict(list)
        own = menus[rank() :: ranks()]
        for menu in own:
            weights = (each for name in menu.unit.layers for each in self._quantization.layers[name].place.weights)
            due[driver.first_reader(weights)].append(menu)
        wanted = {name for menu in own for name in menu.unit.layers}
        backward = Backward(self._quantization, driver, lane, wanted, self._score_inputs)

        def work(block: Block) -> list[dict[str, LayerScores]]:
            backward.run(block, probe)
            inputs: dict[str, InputMoments | None] = {}
            return [dict(self._unit_scores(menu, backward, inputs)) for menu in due[block]]

        with driver.through("Scoring the layers", backwards=True) as blocks:
            for block in blocks:
                for scores in (each for part in gathered(partial(work, block)) for each in part):
                    if any(each.needs_trial for each in scores.values()):
                        flat |= scores
                    else:
                        self._scores.add(scores)
        return flat

    def _unit_scores(
        self, menu: Menu, backward: Backward, inputs: dict[str, InputMoments | None]
    ) -> Iterator[tuple[str, LayerScores]]:
        count = len(self._lane.results)
        for name, planned in menu.unit.layers.items():
            layer, wish = self._quantization.layers[name], self._wishes[name]
            if (source := source_of(layer)) not in inputs:
                moments = backward.moments.pop(source, None)
                mean = moments.mean() if moments else None
                rows = round(moments.rows / self._calibration_share) if moments else 0
                inputs[source] = None if mean is None else InputMoments(mean, rows)
            damages: dict[str, float] = defaultdict(float)
            for parameter, layout in layer.place.weights.items():
                if curvature := backward.curvatures.pop((name, parameter), None):
                    damage = WeightDamage(self._driver.store.read(parameter), layout, curvature, inputs[source])
                    for spec, share in wish.weights:
                        damages[weight_key(spec, share)] += damage.of(spec, self._balance(layer, share)) / count
            damages |= {input_key(spec): self._input_damage[name, spec] / count for spec in wish.inputs}
            reached = name in backward.with_gradient | backward.without_gradient
            is_blind = name in backward.without_gradient or not _DISCRETE_ROLES.isdisjoint(planned.roles)
            if "unused" in planned.roles:
                damages, is_blind = dict.fromkeys(damages, 0.0), False
            yield name, LayerScores(reached, dict(damages), needs_trial=reached and is_blind)

    def _score_inputs(self, layer: PreparedLayer, data: Tensor, gradient: Tensor, channel_axis: int) -> None:
        for spec in self._wishes[layer.name].inputs:
            rounded = self._input_quantizer(layer, spec)(data, channel_axis)
            self._input_damage[layer.name, spec] += input_damage(rounded, data, gradient, channel_axis)

    def _input_quantizer(self, layer: PreparedLayer, spec: InputSpec) -> ActivationQuantizer:
        if (key := (layer.input.point, spec)) not in self._quantizers:
            bounds = self._quantization.plan.layers[layer.name].input_range
            self._quantizers[key] = quantizer = ActivationQuantizer(spec, bounds, self._driver.device)
            if spec.mode == "static":
                quantizer.fit(self._observing.observers[layer.input.point])
            quantizer.balance = self._balance(layer, self._share(layer.name, spec))
        return self._quantizers[key]

    def _share(self, name: str, spec: InputSpec | None) -> float:
        can_balance = spec and spec.mode == "dynamic" and self._quantization.layers[name].place.can_balance
        return spec.balance if spec and can_balance else 0.0

    def _balance(self, layer: PreparedLayer, share: float) -> Tensor | None:
        seen = self._observing.observers.get(layer.input.point)
        if not (share and seen and seen.channel_peaks is not None):
            return None
        siblings = [each for each in self._quantization.layers.values() if each.input.point == layer.input.point]
        readers = [each for each in siblings if each.place.can_balance]
        return balance_for(readers, seen.channel_peaks, share, self._driver.store.read).to(self._driver.device)
