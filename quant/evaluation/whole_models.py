"""Compares two models that are each called as a whole."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain

import torch
from torch import nn

from analyzer import Facts, Opaque, analyze, capture
from analyzer.capture.inputs import Arguments

from ..execution.batches import evaluating, run_batch, succeeds
from ..execution.padding import Unpadded
from ..execution.snapshot import Caches
from .comparison import Comparison
from .evaluation import Evaluation
from .metric import Distance, MetricChoice


def facts_for(
    model: nn.Module, batch: Arguments, metric: str | Distance, opaque: Sequence[Opaque] = ()
) -> Facts | None:
    """What tells the model's task. The user's own metric needs none."""
    return analyze(capture(model, batch, "eager", opaque=opaque)) if isinstance(metric, str) else None


def compare_models(
    model: nn.Module,
    quantized: Callable[..., object],
    batches: Iterable[Arguments],
    metric: MetricChoice,
    keeps_padding: bool = False,
) -> Evaluation:
    in_float = float_run(model)
    with Comparison(metric) as comparison, ExitStack() as modes:
        for each in (model, quantized):
            if isinstance(each, nn.Module):
                modes.enter_context(evaluating(each))
        unpadded = Unpadded(model, batches, lambda batch: succeeds(partial(in_float, batch)))
        for batch in batches if keeps_padding else unpadded:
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


def float_run(model: nn.Module) -> Callable[[Arguments], object]:
    """In float32, and from the state that the model has now."""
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

    return partial(_afresh, model, run)
