"""Holds each transform to its promise, by running the real model."""

import math
import sys

import torch
from torch import Tensor, nn

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments, tensors_in
from analyzer.capture.isolation import lacks_weights, quiet_and_seeded, scratch
from analyzer.errors import brief

from .core import Step, Subject
from .instruments import Instrument

# For the coarsest type among the model's weights.
_TOLERANCES = {torch.bfloat16: 1e-1, torch.float16: 2e-2}
_DEFAULT_TOLERANCE = 1e-4


class VerificationError(QuantplanError):
    """A transform that promised the same outputs changed them."""


class Verifier(Instrument):
    """Compares the outputs on the example before and after each transform that claims to preserve them."""

    def __init__(self, tolerance: float | None = None) -> None:
        self.tolerance = tolerance
        self.errors: list[tuple[str, float | None]] = []  # None where there were no weights to run
        self._expected: list[Tensor] | None = None

    def teardown(self, subject: Subject) -> None:
        self._expected = None

    def before(self, step: Step, subject: Subject) -> None:
        if not step.preserves:
            self._expected = None
        elif self._expected is None and not lacks_weights(subject.model):
            subject.graph  # noqa: B018  # an example that does not fit is reported by capture
            self._expected = outputs_of(subject.model, subject.example)

    def after(self, step: Step, subject: Subject) -> None:
        if not step.preserves:
            return
        if self._expected is None:
            self.errors.append((step.name, None))
            return
        try:
            found = outputs_of(subject.model, subject.example)
        except Exception as error:
            raise VerificationError(f"After {step.name} the model fails with {brief(error)}. Leave it out.") from error
        self.errors.append((step.name, check(step.name, subject.model, self._expected, found, self.tolerance)))
        self._expected = found

    def __str__(self) -> str:
        return "\n".join(
            f"{name}: "
            + ("not verified, as there are no weights" if error is None else f"outputs moved by {error:.1e}")
            for name, error in self.errors
        )


def outputs_of(model: nn.Module, example: Arguments) -> list[Tensor]:
    """Of one eval-mode run that leaves no trace. A transformers cache is state, and is left out."""
    with quiet_and_seeded(model), torch.no_grad(), scratch(model) as lent:
        result = example.for_model(lent)(lent)
    if caches := sys.modules.get("transformers.cache_utils"):
        parts = result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else [result]
        result = [part for part in parts if not isinstance(part, caches.Cache)]
    return [tensor.detach().clone() for tensor in tensors_in(result)]


def check(name: str, model: nn.Module, expected: list[Tensor], found: list[Tensor], limit: float | None) -> float:
    if limit is None:
        limit = max(
            (_TOLERANCES.get(p.dtype, _DEFAULT_TOLERANCE) for p in model.parameters()), default=_DEFAULT_TOLERANCE
        )
    error = relative_error(expected, found)
    if error > limit:
        how = "in shape or in which values are finite" if math.isinf(error) else f"by {error:.1e} (limit {limit:g})"
        raise VerificationError(
            f"{name} promised the same outputs, but they changed {how}. "
            "Leave it out, narrow it with `only`, or give a Verifier with a wider tolerance."
        )
    return error


def relative_error(expected: list[Tensor], found: list[Tensor]) -> float:
    """The largest change in any output, as a share of that output's largest magnitude."""
    if [tensor.shape for tensor in expected] != [tensor.shape for tensor in found]:
        return math.inf
    return max(map(_error, expected, found), default=0.0)


def _error(expected: Tensor, found: Tensor) -> float:
    expected, found = (
        (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).cpu().double()
        for tensor in (expected, found)
    )
    finite = expected.isfinite()
    if not torch.equal(finite, found.isfinite()) or not torch.allclose(
        expected[~finite], found[~finite], equal_nan=True
    ):
        return math.inf
    if not finite.any():
        return 0.0
    return (expected - found)[finite].abs().max().item() / (expected[finite].abs().max().item() or 1.0)
