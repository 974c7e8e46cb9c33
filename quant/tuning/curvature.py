"""How much an error in each layer would hurt, from one backward pass, block by block.

Near the float model, an error D in a layer's weight does the damage ½ Σ over rows r of g[r] · D[r] H D[r]ᵀ.
g is the squared gradient of each output channel. H is the mean of x xᵀ, each token weighted by its squared gradient.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from analyzer.capture.inputs import Arguments, tensors_in
from analyzer.passes.blocks import Block

from ..calibration.statistics import Moments, source_of, width_of
from ..execution.driver import Driver, Lane, Visit
from ..execution.interceptor import Call
from ..execution.shelf import Shelf
from ..runtime.quantization import PreparedLayer, Quantization, Tap
from ..runtime.runners import Float, running

Probe = Callable[[Any], Tensor | None]  # of the model's output
OnGradient = Callable[[PreparedLayer, Tensor, Tensor, int], None]  # a layer, its input, that gradient, the channel axis


@dataclass
class Curvature:
    """Of one weight, summed over the batches. A layer without `Moments` has H's diagonal in `columns`."""

    rows: Tensor
    columns: Tensor | None = None

    def add(self, other: "Curvature") -> None:
        self.rows += other.rows
        if self.columns is not None and other.columns is not None:
            self.columns += other.columns


@dataclass
class _Use:
    """One call of a layer, and the gradients that came back to it."""

    layer: PreparedLayer
    source: Tensor  # as the model gave it, and as its siblings got it
    data: Tensor
    channel_axis: int
    call: Call
    result: Tensor | None
    gradients: dict[str, Tensor] = field(default_factory=dict)


class Backward:
    """Gathers the curvature of the wanted layers. Without a gradient, every output of a layer counts alike."""

    def __init__(
        self, quantization: Quantization, driver: Driver, lane: Lane, wanted: Collection[str], on_input: OnGradient
    ) -> None:
        self._quantization, self._driver, self._lane = quantization, driver, lane
        self._wanted, self._on_input = wanted, on_input
        self._shelf = Shelf()
        self._waiting: dict[Tensor, Tensor] = {}  # the gradient of each kept result, until its block's turn
        self.curvatures: dict[tuple[str, str], Curvature] = {}  # by layer and parameter
        self.moments: dict[str, Moments] = {}  # by source
        self.with_gradient: set[str] = set()
        self.without_gradient: set[str] = set()  # on some batch

    def run(self, block: Block, probe: Probe | None) -> None:
        for position, batch in self._driver.each_batch(block):
            runner = _Recording(self._quantization, self._driver, self._wanted)
            self._differentiate(block, position, batch, runner, probe)
            with torch.no_grad():
                self._absorb(runner)

    def _differentiate(
        self, block: Block, position: int, batch: Arguments, runner: "_Recording", probe: Probe | None
    ) -> None:
        with running(runner):
            visit = self._driver.visit(block, self._lane, position, batch, takes_gradients=probe is not None)
        if probe is None:
            return
        with torch.enable_grad():
            seeds = [(tensor, gradient) for tensor, gradient in self._seeds(visit, probe) if tensor.requires_grad]
        if not seeds:
            return
        tensors, gradients = zip(*seeds, strict=True)
        try:
            torch.autograd.backward(tensors, gradients, inputs=[runner.anchor, *visit.leaves.values()])
        except (RuntimeError, NotImplementedError) as error:
            raise NoGradient(str(error)) from error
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
        weighings: dict[tuple[str, int], tuple[_Use, Tensor | None]] = {}
        for use in runner.uses:
            layer = use.layer
            has_gradient = "result" in use.gradients or (use.result is None and layer.name in runner.with_gradient)
            (self.with_gradient if has_gradient else self.without_gradient).add(layer.name)
            if "data" in use.gradients:
                self._on_input(layer, use.data, use.gradients["data"], use.channel_axis)
            if use.result is None:
                continue
            gradient = use.gradients.get("result", torch.ones((), device=use.result.device).expand_as(use.result))
            if layer.place.kind == "embedding":
                self._add_look_up(use, gradient)
                continue
            axis = use.channel_axis if -gradient.dim() <= use.channel_axis < gradient.dim() else -1
            squares = gradient.float().movedim(axis, -1).reshape(-1, gradient.shape[axis]).square()
            self._add_rows(layer, squares.sum(0))
            key, tokens = (source_of(layer), id(use.source)), squares.sum(1)
            sibling = weighings.get(key, (use, None))[1]
            weighings[key] = use, tokens + sibling if sibling is not None and sibling.shape == tokens.shape else tokens
        for (source, _), (use, weights) in weighings.items():
            if source not in self.moments:
                self.moments[source] = Moments(use.layer.name, width_of(use.layer))
            self.moments[source].add_weighted(use.data, use.channel_axis, use.call, weights)
        for (layer, name), squares in runner.weight_gradients.items():
            rows = layer.place.weights[name].rows(squares)
            self._add(layer.name, name, Curvature(rows.sum(1), rows.sum(0)))

    def _add_rows(self, layer: PreparedLayer, per_channel: Tensor) -> None:
        """A call may use only some of the rows, as of stacked experts. Then each such part gets an equal share."""
        [(name, layout)] = layer.place.weights.items()
        parts, rest = divmod(layout.height, len(per_channel))
        rows = (per_channel.sum() / layout.height).repeat(layout.height) if rest else per_channel.repeat(parts) / parts
        self._add(layer.name, name, Curvature(rows))

    def _add_look_up(self, use: _Use, gradient: Tensor) -> None:
        [(name, layout)] = use.layer.place.weights.items()
        squares = gradient.float().reshape(-1, layout.width).square()
        rows = squares.new_zeros(layout.height).index_add_(0, use.data.flatten().long(), squares.sum(1))
        self._add(use.layer.name, name, Curvature(rows, squares.sum(0)))

    def _add(self, layer: str, name: str, curvature: Curvature) -> None:
        if (layer, name) in self.curvatures:
            self.curvatures[layer, name].add(curvature)
        else:
            self.curvatures[layer, name] = curvature


class NoGradient(Exception):
    """The model's code cannot be differentiated."""


class _Recording(Float):
    """Gives each wanted layer an input and a result of its own, whose gradients the model cannot overwrite."""

    def __init__(self, quantization: Quantization, driver: Driver, wanted: Collection[str]) -> None:
        super().__init__(quantization)
        self._driver, self._wanted = driver, wanted
        self.anchor = torch.zeros((), requires_grad=True)  # what is added to it has a gradient
        self.uses: list[_Use] = []
        self.weight_gradients: dict[tuple[PreparedLayer, str], Tensor] = {}  # squared
        self.with_gradient: set[str] = set()
        self._sources: dict[Tensor, Tensor] = {}

    def weight(self, layer: PreparedLayer, name: str, weight: Tensor) -> Tensor:
        """A layer that is no plain product or look-up shows its curvature in its weight's own gradient."""
        if not self._takes(layer.name) or _is_plain(layer):
            return weight
        self.weight_gradients.setdefault((layer, name), torch.ones_like(weight, dtype=torch.float32))

        def note(gradient: Tensor) -> None:
            self.weight_gradients[layer, name] = gradient.float().square()
            self.with_gradient.add(layer.name)

        return self._watched(weight.detach(), note)

    def activation(self, tap: Tap, tensor: Tensor, channel_axis: int) -> Tensor:
        if not self._takes(tap.name):
            return tensor
        own = tensor + self.anchor
        self._sources[own] = tensor
        return own

    def call(self, layer: PreparedLayer, data: Tensor, channel_axis: int, call: Call) -> Any:
        result = call()
        if not (self._takes(layer.name) and data.numel()):
            return result
        use = _Use(layer, self._sources.get(data, data), data, channel_axis, call, None)
        gradients = use.gradients
        if data.requires_grad and layer.input.quantizer:
            data.register_hook(lambda gradient: gradients.update(data=gradient))
        if _is_plain(layer):
            use.result = result.detach()
            result = self._watched(result, lambda gradient: gradients.update(result=gradient))
        self.uses.append(use)
        return result

    def _takes(self, name: str) -> bool:
        return name in self._wanted and self._driver.is_due

    def _watched(self, tensor: Tensor, note: Callable[[Tensor], None]) -> Tensor:
        own = tensor + self.anchor
        if own.requires_grad:
            own.register_hook(note)
        return own


def _is_plain(layer: PreparedLayer) -> bool:
    is_look_up = layer.place.ops == {"embedding"} and not layer.place.computed
    return bool(width_of(layer)) or is_look_up
