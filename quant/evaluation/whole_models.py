"""Compares two models that are each called as a whole."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from analyzer import Opaque, QuantplanError, analyze, capture
from analyzer.capture.inputs import Arguments

from ..execution.batches import Batches, evaluating, run_batch, succeeds
from ..execution.padding import Unpadded
from ..execution.snapshot import Caches
from .comparison import Comparison
from .evaluation import Evaluation
from .metric import Distance, MetricChoice


def evaluate(
    model: nn.Module,
    quantized: Callable[..., object],
    batches: Iterable[Any],
    metric: str | Distance = "auto",
    *,
    to_inputs: Callable[[Any], Any] | None = None,
    opaque: Sequence[Opaque] = (),
) -> Evaluation:
    """How well `quantized` keeps to `model`, which runs in float32 whatever its own type. Both stay as they were.

    `metric` is auto, kl, error, cosine, boxes, or a function of the quantized and the float model's outputs.
    """
    calls = Batches(batches, to_inputs)
    if (first := next(iter(calls), None)) is None:
        raise QuantplanError("There are no batches to evaluate on. Give at least one.")
    facts = analyze(capture(model, first, "eager", opaque=opaque)) if isinstance(metric, str) else None
    return compare_models(model, quantized, calls, MetricChoice.of(model, metric, facts))


def compare_models(
    model: nn.Module, quantized: Callable[..., object], batches: Iterable[Arguments], metric: MetricChoice
) -> Evaluation:
    in_float = partial(_afresh, model, _in_float32(model))
    with Comparison(metric) as comparison, ExitStack() as modes:
        for each in (model, quantized):
            if isinstance(each, nn.Module):
                modes.enter_context(evaluating(each))
        for batch in Unpadded(model, batches, lambda batch: succeeds(partial(in_float, batch))):
            run = partial(run_batch, quantized, batch)
            if isinstance(quantized, nn.Module):
                run = partial(_afresh, quantized, partial(run_batch, quantized), batch.for_model(quantized))
            comparison.add(run, partial(in_float, batch))
        return comparison.result()


def _afresh(model: nn.Module, run: Callable[[Arguments], object], batch: Arguments) -> object:
    """A model that keeps a running state gets it back, so that every batch meets both models in the same one."""
    caches = Caches(model)
    try:
        return run(batch)
    finally:
        caches.restore()


def _in_float32(model: nn.Module) -> Callable[[Arguments], object]:
    tensors = chain(model.named_parameters(), model.named_buffers())
    widened = {name: each.float() for name, each in tensors if each.dtype in (torch.float16, torch.bfloat16)}

    def widened_model(*args: object, **kwargs: object) -> object:
        return torch.func.functional_call(model, widened, args, kwargs)

    def run(batch: Arguments) -> object:
        if not widened:
            return run_batch(model, batch.for_model(model))
        device = next(iter(widened.values())).device
        precise = batch.map(lambda x: x.to(device, torch.float32 if x.is_floating_point() else None, copy=True))
        return run_batch(widened_model, precise)

    return run
