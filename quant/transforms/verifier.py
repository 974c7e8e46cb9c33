"""Holds each transform to its promise, by running the real model."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments, map_tensors, tensors_in
from analyzer.capture.isolation import lacks_weights, quiet_and_seeded, scratch
from analyzer.errors import brief
from analyzer.ir import ops

from ..evaluation import outputs_of
from .core import Step, Subject
from .instruments import Instrument

# For the coarsest type among the model's weights.
_TOLERANCES = {torch.bfloat16: 1e-1, torch.float16: 2e-2}
_DEFAULT_TOLERANCE = 1e-4
_NOISE_MARGIN, _MAX_NOISE = 10, 1e-3
_RANKINGS = (*ops.CHOICES, "argmin", "torchvision::nms")
_CHOICES = ops.names("topk sort argsort max argmax argmin nms gt ge lt le floor round")


class VerificationError(QuantplanError):
    """A transform that promised the same outputs changed them."""


class Verifier(Instrument):
    """Compares the outputs on the example before and after each transform that claims to preserve them."""

    def __init__(self, tolerance: float | None = None) -> None:
        self.tolerance = tolerance
        self.errors: list[tuple[str, float | None]] = []  # None where there were no weights to run
        self._baseline: Baseline | None = None

    def teardown(self, subject: Subject) -> None:
        self._baseline = None

    def before(self, step: Step, subject: Subject) -> None:
        self._baseline = None
        if step.preserves and not lacks_weights(subject.model):
            ranks = bool(subject.graph.find(*_RANKINGS))
            self._baseline = Baseline(subject.model, subject.example, ranks, self.tolerance)

    def after(self, step: Step, subject: Subject) -> None:
        if step.preserves:
            self.errors.append((step.name, self._baseline.check(step.name) if self._baseline else None))

    def __str__(self) -> str:
        return "\n".join(
            f"{name}: "
            + ("not verified, as there are no weights" if error is None else f"outputs moved by {error:.1e}")
            for name, error in self.errors
        )


class Baseline:
    """A model's outputs now, to hold it to later."""

    def __init__(self, model: nn.Module, example: Arguments, ranks: bool, tolerance: float | None = None) -> None:
        limits = (_TOLERANCES.get(parameter.dtype, _DEFAULT_TOLERANCE) for parameter in model.parameters())
        self._limit = max(limits, default=_DEFAULT_TOLERANCE) if tolerance is None else tolerance
        self._model, self._example = model, example
        # Without need there is no mode, since one would keep torch's fused kernels from being tested.
        self._ties = _Ties(self._limit) if ranks else nullcontext()
        self._expected = self._outputs()
        floats = any(tensor.dtype == torch.float32 for tensor in tensors_in((example.args, example.kwargs)))
        if tolerance is None and floats:
            # Some models magnify rounding. No transform can be held to less than that.
            noise = relative_error(self._expected, self._outputs(_next_float))
            if noise < _MAX_NOISE:
                self._limit = max(self._limit, _NOISE_MARGIN * noise)

    def check(self, name: str) -> float:
        try:
            error = relative_error(self._expected, self._outputs())
        except Exception as fault:
            raise VerificationError(f"After {name} the model fails with {brief(fault)}. Leave it out.") from fault
        if error > self._limit:
            how = f"by {error:.1e} (limit {self._limit:.1e})" if error < math.inf else "in shape, or to NaN or infinity"
            raise VerificationError(
                f"{name} promised the same outputs, but they changed {how}. "
                "Leave it out, narrow it with `only`, or give a Verifier with a wider tolerance."
            )
        return error

    def _outputs(self, change: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> list[Tensor]:
        """Of one eval-mode run that leaves no trace."""
        with quiet_and_seeded(self._model), torch.no_grad(), scratch(self._model) as lent:
            call = self._example.map(change).for_model(lent)
            with self._ties:
                result = call(lent)
        return [tensor.detach().clone() for tensor in outputs_of(result).values()]


class _Ties(TorchFunctionMode):
    """Rounding may break a near tie the other way, as among a router's experts or a detector's boxes.

    So where the operands of a choice agree with those of the first run, it is made on those.
    """

    def __init__(self, tolerance: float) -> None:
        super().__init__()
        self._tolerance = tolerance
        self._first_run: dict[tuple[str, int], list[Tensor]] = {}
        self._counts: Counter[str] = Counter()

    def __enter__(self) -> "_Ties":
        self._counts.clear()
        return super().__enter__()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").removeprefix("__").removesuffix("__")
        if name in _CHOICES and (operands := tensors_in(args)):
            self._counts[name] += 1
            earlier = self._first_run.setdefault((name, self._counts[name]), [each.clone() for each in operands])
            if relative_error(earlier, operands) <= self._tolerance:
                same = iter(earlier)
                args = map_tensors(args, lambda _: next(same))
        return func(*args, **(kwargs or {}))


def _next_float(tensor: Tensor) -> Tensor:
    """Whole numbers stay, since they may be masks or counts."""
    if tensor.dtype != torch.float32:
        return tensor
    return torch.where(tensor == tensor.round(), tensor, tensor.nextafter(tensor.new_zeros(())))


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
