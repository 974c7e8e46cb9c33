"""How much an error in each layer would hurt, from one backward pass, block by block.

If G is the gradient of the metric's random probe, a small error D in a weight does the damage E[(G · D)²] / 2. The
errors of different rows are unrelated, so that is about ½ Σ over rows r of share[r] · D[r] H D[r]ᵀ, where H is the mean
of Gᵀ G. H is too large to keep for every layer, so a few random mixtures of G's rows stand in for it.
"""

from collections.abc import Callable, Collection, Iterator
from math import sqrt
from typing import Any

import torch
from torch import Tensor

from analyzer.capture.inputs import Arguments, tensors_in
from analyzer.errors import brief, raise_if_out_of_memory
from analyzer.passes.blocks import Block

from ..execution.driver import Driver
from ..execution.lanes import Lane, Visit
from ..execution.shelf import Shelf
from ..rounding.statistics import width_of
from ..runtime.quantization import PreparedLayer, Quantization, Tap
from ..runtime.runners import Float, running

MIXTURES = 64
# They must differ. With the probe's own signs, a mixture of a head's rows would add up where it should cancel.
PROBE_SEED, _MIXTURE_SEED = 0, 1

Probe = Callable[[Any], Tensor | None]  # of the model's output
OnGradient = Callable[[PreparedLayer, Tensor, Tensor, int], None]  # a layer, its input, that gradient, the channel axis


class Curvature:
    """Of one weight, summed over the batches. The first axis counts a convolution's groups."""

    def __init__(self, groups: int, height: int, width: int) -> None:
        self.rows = torch.zeros(groups, height // groups)  # each row's squared gradient
        self.mixtures = torch.zeros(groups, MIXTURES, width)  # their products add up to H, on average
        self._generator = torch.Generator().manual_seed(_MIXTURE_SEED)

    def add(self, gradient: Tensor) -> None:
        grouped = gradient.float().reshape(*self.rows.shape, -1)
        signs = torch.randint(2, (len(grouped), MIXTURES, grouped.shape[1]), generator=self._generator) * 2.0 - 1
        self.rows += torch.linalg.vector_norm(grouped, dim=2).square().cpu()
        self.mixtures += (signs.to(grouped.device) @ grouped).cpu() / sqrt(MIXTURES)

    @property
    def shares(self) -> Tensor:
        """Of each row in its group."""
        return (self.rows / self.rows.sum(1, keepdim=True).clamp(min=torch.finfo().tiny)).flatten()


class NoGradient(Exception):
    """The model's code cannot be differentiated."""


class Backward:
    """Gathers the wanted layers' curvature, and hands on some of their inputs. The lane has every block's results."""

    def __init__(
        self,
        quantization: Quantization,
        driver: Driver,
        lane: Lane,
        wanted: Collection[str],
        with_inputs: Collection[str],
        on_input: OnGradient,
    ) -> None:
        self._quantization, self._driver, self._lane = quantization, driver, lane
        self._wanted, self._with_inputs, self._on_input = wanted, with_inputs, on_input
        self._shelf = Shelf()  # open while `run` lasts
        self._waiting: dict[Tensor, Tensor] = {}  # the gradient of each kept result, until its block's turn
        self.curvatures: dict[tuple[str, str], Curvature] = {}  # by layer and parameter

    def run(self, probe: Probe) -> None:
        with self._shelf, self._driver.through("Taking gradients", backwards=True) as blocks:
            for block in blocks:
                for position, batch in self._driver.each_batch(block):
                    runner = _Recording(self._quantization, self._driver, self._wanted, self._with_inputs)
                    self._differentiate(block, position, batch, runner, probe)
                    self._absorb(runner)

    def _differentiate(self, block: Block, position: int, batch: Arguments, runner: "_Recording", probe: Probe) -> None:
        with self._driver.forgetting(block), running(runner):
            visit = self._driver.visit(block, self._lane, position, batch, takes_gradients=True)
        with torch.enable_grad():
            seeds = [(tensor, gradient) for tensor, gradient in self._seeds(visit, probe) if tensor.requires_grad]
        if not seeds:
            return
        tensors, gradients = zip(*seeds, strict=True)
        leaves = [runner.anchor, *runner.weights.values(), *visit.leaves.values()]
        try:
            torch.autograd.backward(tensors, gradients, inputs=leaves)
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            raise NoGradient(brief(error)) from error
        for kept, leaf in visit.leaves.items():
            if leaf.grad is not None:
                earlier = self._waiting.pop(kept, None)
                self._waiting[kept] = self._shelf.keep(leaf.grad if earlier is None else leaf.grad + earlier)

    def _seeds(self, visit: Visit, probe: Probe) -> Iterator[tuple[Tensor, Tensor]]:
        if visit.block is self._driver.blocks[-1]:
            if (scalar := probe(visit.result)) is not None:
                yield scalar, torch.ones_like(scalar)
            return
        for tensor, kept in zip(tensors_in(visit.result), tensors_in(visit.known[visit.block.index]), strict=True):
            if (gradient := self._waiting.pop(kept, None)) is not None:
                yield tensor, gradient.to(tensor.device)

    def _absorb(self, runner: "_Recording") -> None:
        for layer, data, gradient, channel_axis in runner.inputs:
            self._on_input(layer, data, gradient, channel_axis)
        for (layer, name), weight in runner.weights.items():
            if weight.grad is None:
                continue
            layout = layer.place.weights[name]
            if (layer.name, name) not in self.curvatures:
                groups = layer.place.groups if width_of(layer) else 1
                self.curvatures[layer.name, name] = Curvature(groups, layout.height, layout.width)
            self.curvatures[layer.name, name].add(layout.rows(weight.grad))
            if not self.curvatures[layer.name, name].rows.isfinite().all():
                raise NoGradient(f"the gradient of {name} is not finite")


class _Recording(Float):
    """Gives each wanted layer a weight and an input of its own, so that their gradients are that layer's alone."""

    def __init__(
        self, quantization: Quantization, driver: Driver, wanted: Collection[str], with_inputs: Collection[str]
    ) -> None:
        super().__init__(quantization)
        self._driver, self._wanted, self._with_inputs = driver, wanted, with_inputs
        self.anchor = torch.zeros((), requires_grad=True)  # what is added to it has a gradient
        self.weights: dict[tuple[PreparedLayer, str], Tensor] = {}
        self.inputs: list[tuple[PreparedLayer, Tensor, Tensor, int]] = []  # filled in on the way back

    def weight(self, layer: PreparedLayer, name: str, weight: Tensor) -> Tensor:
        if not self._takes(layer.name):
            return weight
        return self.weights.setdefault((layer, name), weight.detach().requires_grad_())

    def activation(self, tap: Tap, tensor: Tensor, channel_axis: int) -> Tensor:
        if not (tap.name in self._with_inputs and self._takes(tap.name) and tensor.numel()):
            return tensor
        own = tensor + self.anchor
        if own.requires_grad:
            layer, inputs, data = self.quantization.layers[tap.name], self.inputs, own.detach()
            own.register_hook(lambda gradient: inputs.append((layer, data, gradient, channel_axis)))
        return own

    def _takes(self, name: str) -> bool:
        return name in self._wanted and self._driver.is_due
