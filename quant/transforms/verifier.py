"""Holds each transform to its promise, by running the real model."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments, map_tensors, tensors_in
from analyzer.capture.isolation import lacks_weights, quiet_and_seeded, scratch
from analyzer.errors import brief, raise_if_out_of_memory
from analyzer.ir import ops

from ..evaluation import outputs_of
from .core import Step, Subject
from .instruments import Instrument

# For the coarsest type among the model's weights.
_TOLERANCES = {torch.bfloat16: 1e-1, torch.float16: 2e-2}
_DEFAULT_TOLERANCE = 1e-4
_NOISE_MARGIN, _MAX_NOISE = 10, 1e-3
# All batches but the first are compared on a sample of each output, and for as long as what is kept of them fits.
_SAMPLED_ELEMENTS, _MAX_HELD_BYTES = 2**16, 2**30
_RANKINGS = (*ops.CHOICES, "argmin", "torchvision::nms")
_CHOICES = ops.names("topk sort argsort max argmax argmin nms gt ge lt le floor round")


class VerificationError(QuantplanError):
    """A transform that promised the same outputs changed them."""


class Verifier(Instrument):
    """Compares the outputs on the example and the batches, around each transform that claims to preserve them."""

    def __init__(self, tolerance: float | None = None) -> None:
        self.tolerance = tolerance
        self.errors: list[tuple[str, float | None]] = []  # None where there were no weights to run
        self._baseline: Baseline | None = None

    def teardown(self, subject: Subject) -> None:
        self._baseline = None

    def before(self, step: Step, subject: Subject) -> None:
        self._baseline = None
        if step.preserves and not lacks_weights(subject.model):
            graph = subject.graph
            batches = (batch for batch in subject.batches or () if batch is not subject.example)
            self._baseline = Baseline(
                subject.model,
                chain([subject.example], batches),
                ranks=bool(graph.find(*_RANKINGS)),
                tolerance=self.tolerance,
                calls=2 if graph.state and graph.state.later_call else 1,
            )

    def after(self, step: Step, subject: Subject) -> None:
        if step.preserves:
            self.errors.append((step.name, self._baseline.check(step.name) if self._baseline else None))

    def __str__(self) -> str:
        return "\n".join(
            f"{name}: "
            + ("not verified, as there are no weights" if error is None else f"outputs moved by {error:.1e}")
            for name, error in self.errors
        )


class _Trial(NamedTuple):
    batch: Arguments
    ties: "_Ties | None"  # without need there is no mode, since one keeps torch's fused kernels from being tested
    elements: int | None  # the most that are compared in each output


class Baseline:
    """A model's outputs now, to hold it to later. Each batch is run `calls` times in a row, from the same state."""

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Arguments],
        ranks: bool,
        tolerance: float | None = None,
        calls: int = 1,
    ) -> None:
        limits = (_TOLERANCES.get(parameter.dtype, _DEFAULT_TOLERANCE) for parameter in model.parameters())
        self._limit = max(limits, default=_DEFAULT_TOLERANCE) if tolerance is None else tolerance
        self._model, self._calls = model, calls
        self._expected: list[tuple[_Trial, list[Tensor]]] = []
        held = 0
        for batch in batches:
            trial = _Trial(batch, _Ties(self._limit) if ranks else None, _SAMPLED_ELEMENTS if self._expected else None)
            with explaining_failure(batch):
                self._expected.append((trial, self._outputs(trial)))
            if trial.elements:
                held += sum(tensor.nbytes for tensor in tensors_in(self._expected[-1]))
            if held > _MAX_HELD_BYTES:
                break
        if tolerance is None:
            self._allow_for_rounding(*self._expected[0])

    def check(self, name: str) -> float:
        try:
            error = max(relative_error(expected, self._outputs(trial)) for trial, expected in self._expected)
        except Exception as fault:
            raise_if_out_of_memory(fault)
            raise VerificationError(f"After {name} the model fails with {brief(fault)}. Leave it out.") from fault
        if error > self._limit:
            how = f"by {error:.1e} (limit {self._limit:.1e})" if error < math.inf else "in shape, or to NaN or infinity"
            raise VerificationError(
                f"{name} promised the same outputs, but they changed {how}. "
                "Leave it out, narrow it with `only`, or give a Verifier with a wider tolerance."
            )
        return error

    def _allow_for_rounding(self, trial: _Trial, expected: list[Tensor]) -> None:
        """Some models magnify the last digit of their input. No transform can be held to less than that."""
        if any(tensor.dtype == torch.float32 for tensor in tensors_in(trial.batch)):
            noise = relative_error(expected, self._outputs(trial._replace(batch=trial.batch.map(_next_float))))
            if noise < _MAX_NOISE:
                self._limit = max(self._limit, _NOISE_MARGIN * noise)

    def _outputs(self, trial: _Trial) -> list[Tensor]:
        """In eval mode, and without leaving a trace."""
        outputs = []
        with quiet_and_seeded(self._model), torch.no_grad(), scratch(self._model) as lent, trial.ties or nullcontext():
            for _ in range(self._calls):
                result = trial.batch.for_model(lent)(lent)
                outputs += [_sample(tensor, trial.elements) for tensor in outputs_of(result).values()]
        return outputs


@contextmanager
def explaining_failure(batch: Arguments) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_if_out_of_memory(error)
        raise QuantplanError(
            f"The model failed on a batch ({batch.describe()}) with {brief(error)}. "
            "Give batches like the example, or `to_inputs`."
        ) from error


def _sample(tensor: Tensor, elements: int | None) -> Tensor:
    """A copy, of evenly spaced elements if it has too many."""
    if elements is None or tensor.numel() <= elements:
        return tensor.detach().clone()
    step = tensor.numel() // elements + 1
    while math.gcd(step, tensor.numel()) > 1:  # or some channels would never be met
        step += 1
    return tensor.detach().flatten()[::step].clone()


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
