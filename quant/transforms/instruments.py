"""Instruments watch the pipeline."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from analyzer import QuantplanError
from analyzer.errors import listed, suggest

from .core import Step, Subject

_HOOKS = ("setup", "teardown", "allow", "before", "after", "failed")


class Instrument:
    """Every hook is optional. An exception in one stops the pipeline and rolls it back."""

    def setup(self, subject: Subject) -> None:
        """Once, before the first transform."""

    def teardown(self, subject: Subject) -> None:
        """Once, whatever happened, if `setup` finished."""

    def allow(self, step: Step, subject: Subject) -> bool:
        """False skips this transform."""
        return True

    def before(self, step: Step, subject: Subject) -> None:
        """Before each transform that was allowed."""

    def after(self, step: Step, subject: Subject) -> None:
        """After each transform."""

    def failed(self, step: Step, subject: Subject, error: BaseException) -> None:
        """After a failure or an interrupt, before the model is rolled back."""


def instrument(cls: type) -> Any:
    """Makes an `Instrument` of a plain class that has some of its hooks."""
    if not any(hasattr(cls, hook) for hook in _HOOKS):
        own = next((name for name in vars(cls) if not name.startswith("_")), "")
        raise QuantplanError(f"{cls.__name__} has none of the hooks {', '.join(_HOOKS)}.{own and suggest(own, _HOOKS)}")
    if issubclass(cls, Instrument):
        return cls
    return type(cls.__name__, (cls, Instrument), {"__module__": cls.__module__, "__doc__": cls.__doc__})


class Timing(Instrument):
    """Wall time of each transform, without that of the instruments."""

    def __init__(self) -> None:
        self.seconds: list[tuple[str, float]] = []

    def after(self, step: Step, subject: Subject) -> None:
        self.seconds.append((step.name, step.seconds))

    def __str__(self) -> str:
        return "\n".join(f"{name}: {seconds:.3f} s" for name, seconds in self.seconds)


class Summary(Instrument):
    """What each transform did and declined, for callers of `prepare`, who get no `Result`."""

    def __init__(self) -> None:
        self.steps: list[Step] = []

    def after(self, step: Step, subject: Subject) -> None:
        self.steps.append(step)

    def __str__(self) -> str:
        return describe(self.steps)


def describe(steps: Iterable[Step]) -> str:
    """What was done and what was declined, in a few lines."""
    lines = []
    for step in steps:
        done = f"{len(step.edits)} edit{'s' * (len(step.edits) != 1)}"
        lines.append(f"{step.name}: {'vetoed' if step.vetoed else done}")
        by_reason: dict[str, list[str]] = defaultdict(list)
        for names, reason in step.declined:
            by_reason[reason] += [name or "the model" for name in names]
        lines += [f"  declined {listed(names)}: {reason}" for reason, names in by_reason.items()]
    return "\n".join(lines)
