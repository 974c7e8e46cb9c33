"""One score for each text, as a reranker gives: judged by its error, and by the order that it puts the texts in."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .judge import Finding, verdict_of
from .numbers import MIN_SAME, Numbers
from .outputs import Outputs

LOW_ORDER = 0.9

_LEAST_PAIRS = 28  # of 8 samples. With fewer, one swap would decide.
_MAX_SAMPLES = 4096  # every two are compared


@dataclass
class Scores(Numbers):
    def scores(self, found: Outputs, expected: Outputs) -> Tensor:
        """A row for each sample, with the quantized model's score and the float model's."""
        [name] = self.names
        return torch.stack([found[name].flatten(), expected[name].flatten()], 1).cpu()


def order_of(scores: Tensor) -> Finding:
    """The share of all pairs of samples that keep their order. Chance keeps half."""
    found, expected = scores[:_MAX_SAMPLES].T
    is_above = expected[:, None] > expected
    if (pairs := int(is_above.sum())) < _LEAST_PAIRS:
        return Finding("unknown", warnings=["There are too few scores to judge their ranking. Give more data."])
    kept = int((is_above & (found[:, None] > found)).sum()) / pairs
    warnings = [f"The ranking has changed in {1 - kept:.0%} of the pairs. Use more bits."] if kept < LOW_ORDER else []
    return Finding(verdict_of(kept >= MIN_SAME), {"ranking": kept, "ranked pairs": pairs}, warnings)
