"""SmoothQuant: moves the range of outlying input channels into the weights that read them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments, tensors_in
from analyzer.capture.isolation import lacks_weights, quiet_and_seeded, scratch
from analyzer.ir import ops
from analyzer.passes.channels import Channels
from analyzer.passes.layers import Layer
from analyzer.passes.scaling import Scaling, find_scalings

from ..execution.batches import Batches
from ..execution.sites import Site, intercept, sites_of
from ..execution.weight_store import holder_of
from .core import Declined, Edit, Subject
from .smoothing_scales import smoothing_scales
from .surgery import UNSEEN, is_unseen
from .verifier import Baseline, explaining_failure

_WAITING = "_quantplan_smoothing"  # the model's attribute for pairs whose scales come later


class _Consumer(NamedTuple):
    name: str
    parameter: str
    axis: int
    columns: int
    channels: Channels
    reads: tuple[tuple[Site, int, int], ...]  # where its input shows: which tensor of the call, and which axis


@dataclass(frozen=True)
class _Pair:
    """All by name, so that it still holds after other transforms have replaced parameters."""

    producer: str
    width: int
    parameters: dict[str, int]
    offset: float
    consumers: tuple[_Consumer, ...]
    alpha: float


def propose(subject: Subject, alpha: float = 0.5, cache: bool = False) -> Iterator[Edit | Declined]:
    model, facts = subject.model, subject.facts
    sites = sites_of(subject.graph, "einsum", *ops.PRODUCTS)
    scalings = find_scalings(facts)
    pairs = [_pair(subject, scaling, sites, alpha) for scaling in scalings if cache or not scaling.cached]
    waits = subject.batches is None or lacks_weights(model)
    ranges = {} if waits or not pairs else _observe(model, pairs, subject.batches or ())
    for pair in pairs:
        names = [pair.producer, *(consumer.name for consumer in pair.consumers)]
        if waits:
            yield Edit(names, partial(_keep_for_later, model, pair))
        elif any(consumer.name in ranges for consumer in pair.consumers):
            yield Edit(names, partial(_smooth, model, pair, ranges))
        else:
            yield Declined(names[1:], "no batch reached it")
    for scaling in scalings:
        if scaling.cached and not cache:
            yield Declined(list(scaling.consumers), "the cache that the model returns would change; see `cache: true`")
    paired = {name for scaling in scalings for name in scaling.consumers}
    for name, layer in facts.layers.items():
        if layer.kind in ("linear", "experts") and name not in paired:
            yield Declined([name], _why_unpaired(subject, layer))


def _why_unpaired(subject: Subject, layer: Layer) -> str:
    if "tied" in subject.facts.roles[layer.name]:
        return "its weight is tied"
    if is_unseen(subject, [*layer.weights.values(), *(call.data for call in layer.calls)]):
        return UNSEEN
    return "no norm or linear can rescale its input alone"


def update_smoothing(model: nn.Module, batches: Iterable[Any]) -> bool:
    """Sets the scales of a replayed `smooth` from data, in place, and verifies them on it.

    Says whether the model has any.
    """
    if not (pairs := vars(model).get(_WAITING)):
        return False
    calls = Batches(batches)
    ranges = _observe(model, pairs, calls)
    baseline = Baseline(model, calls, ranks=True)
    with torch.no_grad():
        applied = [(pair, _smooth(model, pair, ranges)) for pair in pairs]
        try:
            baseline.check("smooth")
        except QuantplanError:
            for pair, scales in reversed(applied):
                _rescale(model, pair, 1 / scales)
            raise
    return True


def _pair(subject: Subject, scaling: Scaling, sites: dict[Any, Site], alpha: float) -> _Pair:
    consumers = []
    for name, channels in scaling.consumers.items():
        layer = subject.facts.layers[name]
        ((parameter, weight),), (axis,) = layer.weights.items(), layer.summed_axes
        reads = {
            (sites[call.node], call.node.inputs.index(call.data), call.channel_axis): None
            for call in layer.calls
            if call.node in sites
        }
        if not layer.calls and name == layer.module:  # an expert that other batches may reach
            sibling = subject.facts.layers[subject.facts.inferred[name]].calls[0]
            site = sites[sibling.node]._replace(module=name)
            reads = {(site, sibling.node.inputs.index(sibling.data), sibling.channel_axis): None}
        consumers.append(_Consumer(name, parameter, axis, (weight.shape or ())[axis], channels, tuple(reads)))
    parameters = dict(scaling.parameters)
    if scaling.producer in subject.facts.layers and scaling.producer == scaling.module:
        parameters.setdefault(f"{scaling.module}.bias", 0)  # a later fold may give it one
    return _Pair(scaling.producer, scaling.width, parameters, scaling.offset, tuple(consumers), alpha)


def _keep_for_later(model: nn.Module, pair: _Pair) -> None:
    vars(model)[_WAITING] = (*vars(model).get(_WAITING, ()), pair)


def _observe(model: nn.Module, pairs: Iterable[_Pair], batches: Iterable[Arguments]) -> dict[str, Tensor]:
    """The largest magnitude in each input channel of each consumer."""
    ranges: dict[str, Tensor] = {}

    def watch(consumer: _Consumer, operand: int, axis: int, func: Any, *args: Any, **kwargs: Any) -> Any:
        data = tensors_in((args, kwargs))[operand]
        # In a loop over experts, the same site may see another layer's data on another batch.
        if data.numel() and data.shape[axis] - consumer.columns in (0, 1):
            peak = data.movedim(axis, -1).reshape(-1, data.shape[axis]).abs().amax(0)[: consumer.columns].float()
            ranges[consumer.name] = torch.maximum(peak, ranges.get(consumer.name, peak))
        return func(*args, **kwargs)

    batch = None
    # Any active mode keeps torch's fused transformer kernels, which call no linear, from running.
    with quiet_and_seeded(model), torch.no_grad(), scratch(model) as lent, BaseTorchFunctionMode():
        for consumer in {consumer.name: consumer for pair in pairs for consumer in pair.consumers}.values():
            for site, operand, axis in consumer.reads:
                intercept(lent, site, partial(watch, consumer, operand, axis))
        for batch in batches:
            with explaining_failure(batch):
                batch.for_model(lent)(lent)
    if batch is None:
        raise QuantplanError("smooth got no batches. Give at least one.")
    if broken := next((name for name, peak in ranges.items() if not peak.isfinite().all()), None):
        raise QuantplanError(f"The input of {broken} has NaN or infinity. Check the batches and the weights.")
    return ranges


def _smooth(model: nn.Module, pair: _Pair, ranges: dict[str, Tensor]) -> Tensor:
    """Rescales a pair, and keeps `ranges` true for the pairs after it. Returns the scales."""
    inputs, weights = torch.zeros(2, pair.width, dtype=torch.float64)
    for name, weight, channels in _columns(model, pair):
        weights.scatter_reduce_(0, channels, weight.abs().flatten(0, -2).amax(0).cpu().double(), "amax")
        if name in ranges:
            inputs.scatter_reduce_(0, channels, ranges[name].cpu().double(), "amax")
    scales = _rescale(model, pair, smoothing_scales(inputs, weights, pair.alpha))
    for name, _, channels in _columns(model, pair):
        if name in ranges:
            ranges[name] = ranges[name] / scales[channels].to(ranges[name])
    return scales


def _columns(model: nn.Module, pair: _Pair) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each consumer's name, its weight with the columns last, and the channel that each column reads."""
    for consumer in pair.consumers:
        # Without the column that fuse_bias may have added since.
        weight = _stored(model, consumer.parameter).movedim(consumer.axis, -1)[..., : consumer.columns]
        yield consumer.name, weight, torch.tensor(consumer.channels.listed(consumer.columns))


def _rescale(model: nn.Module, pair: _Pair, scales: Tensor) -> Tensor:
    """Divides the producer's channels and multiplies the consumers' columns. Returns the scales that were taken."""
    gain, *biases = (
        _stored(model, name).movedim(axis, -1) for name, axis in pair.parameters.items() if _exists(model, name)
    )
    before = gain.cpu().double() + pair.offset
    gain.copy_(before / scales - pair.offset)
    if pair.offset:  # `offset + weight` is coarse near zero, so the rest get the scales that it really took
        after = gain.cpu().double() + pair.offset
        lost = after == 0
        gain.copy_(torch.where(lost, before, after) - pair.offset)
        scales = torch.where(lost, 1.0, before / after).flatten()
    for bias in biases:
        bias.copy_(bias.cpu().double() / scales)
    for _, weight, channels in _columns(model, pair):
        weight.copy_(weight.cpu().double() * scales[channels])
    return scales


def _exists(model: nn.Module, name: str) -> bool:
    return isinstance(getattr(*holder_of(model, name), None), Tensor)


def _stored(model: nn.Module, name: str) -> Tensor:
    """The parameter itself, also if the model has put a parametrization in front of it."""
    path, _, key = name.rpartition(".")
    module: Any = model.get_submodule(path)
    return (
        module.parametrizations[key].original
        if nn.utils.parametrize.is_parametrized(module, key)
        else getattr(module, key)
    )
