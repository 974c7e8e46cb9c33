"""Runs transforms: applies their edits, calls the instruments, and keeps the way back."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from analyzer import Opaque, QuantplanError
from analyzer.capture.inputs import read_example
from analyzer.capture.isolation import unwrap
from analyzer.capture.torchscript import is_scripted

from ..execution.batches import Batches
from ..execution.copies import copy_model
from ..execution.snapshot import Snapshot
from ..plans.edits import TransformRecord
from .catalogue import TransformLike, resolve
from .core import Declined, Edit, Proposer, Step, Subject, Transform
from .instruments import Instrument, describe
from .verifier import Verifier

ToInputs = Callable[[Any], Any] | None


class Result:
    """The transformed model, and what each transform did to it."""

    def __init__(self, model: nn.Module, steps: list[Step], restore: Callable[[], nn.Module]) -> None:
        self.model, self.steps = model, steps
        self._restore: Callable[[], nn.Module] | None = restore

    @property
    def touched(self) -> dict[str, list[str]]:
        """By transform, the layers and modules that it changed."""
        found: dict[str, list[str]] = defaultdict(list)
        for step in self.steps:
            found[step.name] += step.touched
        return dict(found)

    @property
    def declined(self) -> dict[str, dict[str, str]]:
        """By transform, the layers and modules that it left alone, each with the reason."""
        found: dict[str, dict[str, str]] = defaultdict(dict)
        for step in self.steps:
            found[step.name] |= {name: reason for names, reason in step.declined for name in names}
        return dict(found)

    def undo(self) -> nn.Module:
        """Makes `model` the original again, and returns it."""
        if self._restore:
            self.model, self._restore = self._restore(), None
        return self.model

    def __repr__(self) -> str:
        return describe(self.steps)


def transform(
    model: nn.Module,
    example: Any,
    transforms: TransformLike,
    instruments: Iterable[Instrument] = (),
    batches: Iterable[Any] | None = None,
    *,
    inplace: bool = False,
    verify: bool = True,
    to_inputs: ToInputs = None,
    opaque: Sequence[Opaque] = (),
) -> Result:
    """Runs transforms in order, on a copy of the model unless `inplace`. After a failure nothing has changed.

    `batches` is the data for transforms that need some. Without it they get the example.
    """
    wanted, call = resolve(transforms), read_example(example, to_inputs)
    data = [call] if batches is None else Batches(batches, to_inputs)
    inner = _editable(model)
    if not inplace:
        subject = Subject(copy_model(inner), call, data, opaque)
        return Result(subject.model, _run(wanted, subject, instruments, verify), lambda: model)
    snapshot = Snapshot(inner, contents=True)

    def restore() -> nn.Module:
        snapshot.restore()
        return model

    with ExitStack() as rollback:
        rollback.callback(restore)
        result = Result(model, _run(wanted, Subject(inner, call, data, opaque), instruments, verify), restore)
        rollback.pop_all()
    return result


def replay_on(
    subject: Subject, requests: Sequence[TransformRecord], instruments: Iterable[Instrument] = ()
) -> list[TransformRecord]:
    """Makes a recipe's or a plan's edits in place, for good, and without data: `smooth` waits for `update_smoothing`.

    Returns the records of what was done.
    """
    if not requests:
        return []
    model = _editable(subject.model)
    modes = {name: module.training for name, module in model.named_modules()}
    model.eval()  # a plan describes the model in eval mode
    try:
        steps = _run(resolve(requests), subject, instruments, verify=True)
    finally:
        for name, module in model.named_modules():
            module.training = modes.get(name, False)
    return [
        request.model_copy(update={"only": None, "edits": step.edits})
        for request, step in zip(requests, steps, strict=True)
    ]


@contextmanager
def replayed(
    model: nn.Module, requests: Sequence[TransformRecord], example: Any, opaque: Sequence[Opaque] = ()
) -> Iterator[list[TransformRecord]]:
    """The model has the edits for the length of the block, which gets their records. No weight is copied."""
    model = _editable(model)
    snapshot = Snapshot(model, contents=False)  # without data, built-in transforms write to no tensor
    try:
        yield replay_on(Subject(model, read_example(example), None, opaque), requests)
    finally:
        snapshot.restore()


def _editable(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise QuantplanError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if is_scripted(model := unwrap(model)):
        raise QuantplanError("A TorchScript model cannot be transformed. Give the Python module that it was made from.")
    return model


def _run(wanted: Transform, subject: Subject, instruments: Iterable[Instrument], verify: bool) -> list[Step]:
    watchers = list(instruments)
    for watcher in watchers:
        if not isinstance(watcher, Instrument):
            raise QuantplanError(f"{watcher!r} is not an instrument. Give an instance of a class with `@instrument`.")
    if verify and not any(isinstance(watcher, Verifier) for watcher in watchers):
        watchers.insert(0, Verifier())
    with ExitStack() as stack:
        for watcher in watchers:
            watcher.setup(subject)
            stack.callback(watcher.teardown, subject)
        return [_take_step(step, propose, subject, watchers) for step, propose in wanted.steps()]


def _take_step(step: Step, propose: Proposer, subject: Subject, watchers: list[Instrument]) -> Step:
    try:
        step.vetoed = False in [watcher.allow(step, subject) for watcher in watchers]
        if not step.vetoed:
            for watcher in watchers:
                watcher.before(step, subject)
            _apply(propose, step, subject)
            for watcher in watchers:
                watcher.after(step, subject)
    except BaseException as error:
        for watcher in watchers:
            watcher.failed(step, subject, error)
        raise
    return step


def _apply(propose: Proposer, step: Step, subject: Subject) -> None:
    start = time.perf_counter()
    scripted = {name for name, module in subject.model.named_modules() if is_scripted(module)}
    with torch.no_grad():
        # All are proposed before any is applied, so that all are judged on one graph.
        for proposal in list(propose(subject) or ()):
            if not isinstance(proposal, Edit | Declined) or isinstance(proposal.layers, str):
                raise QuantplanError(f"{step.name} must yield Edit([names], function) or Declined([names], reason).")
            if isinstance(proposal, Declined):
                step.declined.append(proposal)
            elif not scripted.isdisjoint(proposal.layers):
                step.declined.append(Declined(proposal.layers, "it is TorchScript, which cannot be edited"))
            else:
                proposal.apply()
                step.edits.append(list(proposal.layers))
    if step.edits:
        subject.changed()
    step.seconds = time.perf_counter() - start
