"""How close a quantized model's first output stays to the float model's."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import sqrt
from typing import Any

import torch
from torch import Tensor, nn

from analyzer.capture.inputs import Arguments

from .outputs import outputs_of
from .padding import without_padding
from .runners import evaluating

MIN_AGREEMENT = 0.7  # 8-bit language models keep about 0.85, since many of their predictions are near ties
MAX_KL = 0.25
MAX_ERROR = 0.5


@dataclass(frozen=True)
class Fidelity:
    """Agreement and KL read the output's last axis as logits. An output that cannot be logits has only an error."""

    error: float  # relative, in the Euclidean norm
    predictions: int
    agreement: float | None
    kl: float | None  # per prediction, in nats

    @property
    def has_collapsed(self) -> bool:
        """Written so that NaN counts."""
        if self.agreement is None or self.kl is None:
            return not self.error <= MAX_ERROR
        # Flat outputs, as of an untrained model, have near ties and almost no KL. There the error decides.
        return not self.kl <= MAX_KL or (self.agreement < MIN_AGREEMENT and (self.kl > MAX_KL / 5 or self.error > 0.25))


def measure_fidelity(model: nn.Module, quantized: Callable[..., Any], batches: Iterable[Arguments]) -> Fidelity:
    noise = signal = kl = 0.0
    agreed = predictions = 0
    with evaluating(model):
        for batch in batches:
            for part in without_padding(batch.for_model(model), model):
                expected, found = (_first(part(each)) for each in (model, quantized))
                rows = min(len(expected), len(found))  # a detector may find another number of boxes
                signal += float(expected.square().sum())
                noise += float(
                    sum(each.square().sum() for each in (expected[:rows] - found[:rows], expected[rows:], found[rows:]))
                )
                if expected.shape == found.shape and expected.dim() in (2, 3) and expected.shape[-1] > 1:
                    wanted, given = expected.log_softmax(-1), found.log_softmax(-1)
                    kl += float(torch.where(wanted.isneginf(), 0, wanted.exp() * (wanted - given)).sum())
                    agreed += int((wanted.argmax(-1) == given.argmax(-1)).sum())
                    predictions += wanted[..., 0].numel()
    error = sqrt(noise / (signal or 1))
    if not predictions:
        return Fidelity(error, 0, None, None)
    return Fidelity(error, predictions, agreed / predictions, max(kl, 0) / predictions)


def _first(result: Any) -> Tensor:
    return torch.atleast_1d(next(iter(outputs_of(result).values())).float().cpu())
