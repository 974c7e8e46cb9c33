"""Instruments that show what a transform changed. Each is also a decorator for a function of the user's."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from analyzer import QuantplanError
from analyzer.capture.inputs import read_example
from analyzer.errors import listed
from analyzer.passes.diff import GraphDiff, diff_graphs

from .core import Step, Subject
from .instruments import Instrument

_MAX_ROWS = 10


class _Differ(Instrument):
    def __init__(self, example: Any = None) -> None:
        self.example = example  # for use as a decorator; the pipeline has its own
        self.diffs: list[tuple[str, Any]] = []
        self._before: Any = None

    def _look(self, subject: Subject) -> Any:
        raise NotImplementedError

    def _compare(self, before: Any, after: Any) -> Any:
        raise NotImplementedError

    def before(self, step: Step, subject: Subject) -> None:
        self._before = self._look(subject)

    def after(self, step: Step, subject: Subject) -> None:
        self.diffs.append((step.name, self._compare(self._before, self._look(subject))))

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Watches a function that takes a model, and changes it or returns another."""
        if self.example is None:
            raise QuantplanError(f"As a decorator it needs an example: write {type(self).__name__}(example).")
        example = read_example(self.example)

        @wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            model = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, nn.Module)), None)
            if model is None:
                raise QuantplanError(f"{function.__name__} was given no model, so there is nothing to compare.")
            step = Step(function.__name__, preserves=False)
            self.before(step, Subject(model, example, None, ()))
            result = function(*args, **kwargs)
            self.after(step, Subject(result if isinstance(result, nn.Module) else model, example, None, ()))
            return result

        return watched

    def __str__(self) -> str:
        return "\n".join(f"{name}: " + str(diff).replace("\n", "\n  ") for name, diff in self.diffs)


class GraphDiffer(_Differ):
    """`diffs` gets a (name, GraphDiff) for each transform."""

    def _look(self, subject: Subject) -> Any:
        return subject.graph

    def _compare(self, before: Any, after: Any) -> GraphDiff:
        return diff_graphs(before, after)


class Extremes(NamedTuple):
    """Of one tensor: the extremes of each output channel, or each element of a vector."""

    low: Tensor
    high: Tensor
    checksum: int  # a tensor's version counter misses writes through `.data`

    @property
    def peaks(self) -> Tensor:
        return torch.maximum(self.low.abs(), self.high.abs())

    def __str__(self) -> str:
        return f"{self.peaks.min():.3g} to {self.peaks.max():.3g}"


@dataclass(frozen=True, repr=False)
class ConstantDiff:
    removed: tuple[str, ...]
    added: tuple[str, ...]
    changed: dict[str, tuple[Extremes, Extremes]]  # by name in the state dict: before and after

    def __bool__(self) -> bool:
        return bool(self.removed or self.added or self.changed)

    def ratios(self, name: str) -> Tensor:
        """Each channel's largest magnitude, after over before. Empty if the channels are not the same."""
        before, after = (ranges.peaks for ranges in self.changed[name])
        return torch.where(before == after, 1.0, after / before) if before.shape == after.shape else torch.empty(0)

    def __str__(self) -> str:
        if not self:
            return "no constant changed"
        lines = [f"{len(self.removed)} removed, {len(self.added)} added, {len(self.changed)} changed"]
        lines += [f"{sign} {listed(names, 3)}" for sign, names in (("-", self.removed), ("+", self.added)) if names]
        ratios = {name: self.ratios(name) for name in self.changed}
        moves = {name: each.log().abs().max().item() if len(each) else torch.inf for name, each in ratios.items()}
        for name in sorted(moves, key=lambda name: -moves[name])[:_MAX_ROWS]:
            before, after = self.changed[name]
            by = f" (x{ratios[name].min():.3g} to x{ratios[name].max():.3g})" if len(ratios[name]) else ""
            lines.append(f"~ {name}: channel peaks {before} -> {after}{by}")
        if len(moves) > _MAX_ROWS:
            lines.append(f"~ {len(moves) - _MAX_ROWS} more, which moved less")
        return "\n".join(lines)

    __repr__ = __str__


class ConstantDiffer(_Differ):
    """`diffs` gets a (name, ConstantDiff) for each transform. No weight is copied."""

    def _look(self, subject: Subject) -> dict[str, Extremes | None]:
        layers = subject.facts.layers.values()
        summed = {weight.name: layer.summed_axes for layer in layers for weight in layer.weights.values()}
        tensors = chain(subject.model.named_parameters(), subject.model.named_buffers())
        return {name: _ranges(tensor.detach(), summed.get(name)) for name, tensor in tensors}

    def _compare(self, before: Any, after: Any) -> ConstantDiff:
        pairs = {name: (old, after.get(name)) for name, old in before.items()}
        return ConstantDiff(
            removed=tuple(name for name in before if name not in after),
            added=tuple(name for name in after if name not in before),
            changed={
                name: (old, new) for name, (old, new) in pairs.items() if old and new and old.checksum != new.checksum
            },
        )


def _ranges(tensor: Tensor, summed: tuple[int, ...] | None) -> Extremes | None:
    if tensor.is_meta or not tensor.numel() or tensor.layout != torch.strided:
        return None
    content = tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    numbers = (tensor.abs() if tensor.is_complex() else tensor).float().unsqueeze(-1)
    axes = (*summed, -1) if summed else tuple(range(min(1, tensor.dim()), numbers.dim()))
    return Extremes(numbers.amin(axes).flatten().cpu(), numbers.amax(axes).flatten().cpu(), zlib.crc32(content.data))
