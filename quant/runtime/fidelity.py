"""How close a quantized model's outputs stay to the float model's."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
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
LARGE_ERROR = 0.25


@dataclass(frozen=True)
class Fidelity:
    """Agreement and KL read the first output's last axis as logits. One that cannot be logits has only an error."""

    errors: dict[str, float]  # by output: relative, in the Euclidean norm; empty if no output held anything
    predictions: int
    agreement: float | None
    kl: float | None  # per prediction, in nats

    @property
    def has_collapsed(self) -> bool:
        """Written so that NaN counts."""
        if self.agreement is None or self.kl is None:
            return not all(error <= MAX_ERROR for error in self.errors.values())
        first, *others = self.errors.values()
        # Flat outputs, as of an untrained model, have near ties and almost no KL. There the error decides.
        strays = self.agreement < MIN_AGREEMENT and (self.kl > MAX_KL / 5 or first > LARGE_ERROR)
        return strays or not self.kl <= MAX_KL or not all(error <= MAX_ERROR for error in others)


def measure_fidelity(model: nn.Module, quantized: Callable[..., Any], batches: Iterable[Arguments]) -> Fidelity:
    noise: dict[str, float] = defaultdict(float)
    signal: dict[str, float] = defaultdict(float)
    kl, agreed, predictions = 0.0, 0, 0
    with evaluating(model):
        for batch in batches:
            for part in without_padding(batch.for_model(model), model):
                result = part(model)
                # A detector gives a mapping for each image, whose rows are in no fixed order.
                is_unordered = isinstance(result, list) and all(isinstance(each, Mapping) for each in result)
                pairs = _paired(result, part(quantized))
                for name, (expected, found) in pairs.items():
                    if expected.numel() or found.numel():
                        signal[name] += expected.nan_to_num(0, 0, 0).square().sum().item()
                        noise[name] += (_nearest_gap if is_unordered else _gap)(expected, found).item()
                expected, found = next(iter(pairs.values()))
                if not is_unordered and _may_be_logits(expected, found):
                    wanted, given = expected.log_softmax(-1), found.log_softmax(-1)
                    kl += float(torch.where(wanted.isneginf(), 0, wanted.exp() * (wanted - given)).sum())
                    agreed += int((wanted.argmax(-1) == given.argmax(-1)).sum())
                    predictions += wanted[..., 0].numel()
    errors = {name: sqrt(noise[name] / (signal[name] or 1)) for name in signal}
    if not predictions:
        return Fidelity(errors, 0, None, None)
    return Fidelity(errors, predictions, agreed / predictions, max(kl, 0) / predictions)


def _paired(expected: Any, found: Any) -> dict[str, tuple[Tensor, Tensor]]:
    """The first output and the other float ones. A runtime returns them in the same order, without names."""
    named = zip(outputs_of(expected).items(), outputs_of(found).values(), strict=False)
    return {
        name: (torch.atleast_1d(one.float().cpu()), torch.atleast_1d(other.float().cpu()))
        for index, ((name, one), other) in enumerate(named)
        if index == 0 or (one.is_floating_point() and one.shape[1:] == other.shape[1:])
    }


def _may_be_logits(expected: Tensor, found: Tensor) -> bool:
    return expected.shape == found.shape and expected.dim() in (2, 3) and expected.shape[-1] > 1


def _gap(expected: Tensor, found: Tensor) -> Tensor:
    """Squared. Rows that only one side has count in full."""
    rows = min(len(expected), len(found))
    gap = torch.where(expected[:rows] == found[:rows], 0, expected[:rows] - found[:rows])  # a mask's infinities agree
    return torch.cat([gap, expected[rows:], found[rows:]]).square().sum()


def _nearest_gap(expected: Tensor, found: Tensor) -> Tensor:
    """From each row to the nearest on the other side, both ways."""
    if not (len(expected) and len(found)):
        return _gap(expected, found)
    squares = torch.cdist(expected.reshape(len(expected), -1), found.reshape(len(found), -1)).square()
    return (squares.amin(0).sum() + squares.amin(1).sum()) / 2
