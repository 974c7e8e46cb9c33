"""From what users write to transforms."""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from importlib import import_module
from typing import Any

from analyzer import QuantplanError
from analyzer.errors import listed, suggest

from ..plans.document import Document
from ..plans.edits import TransformRecord
from .core import Declined, Edit, Proposer, Subject, Transform

TransformLike = Transform | TransformRecord | str | Mapping[str, Any] | Iterable["TransformLike"]


def compose(*transforms: TransformLike) -> Transform:
    """One transform that runs these in order. Instruments still see each of them."""
    parts = tuple(map(resolve, transforms))
    return Transform(" + ".join(part.name for part in parts), all(part.preserves for part in parts), parts=parts)


def resolve(wanted: TransformLike) -> Transform:
    if isinstance(wanted, Transform):
        return wanted
    if isinstance(wanted, str | Mapping):
        data = {"name": wanted} if isinstance(wanted, str) else dict(wanted)
        wanted = Document("transforms", data).validate(TransformRecord)
    if isinstance(wanted, TransformRecord):
        propose = import_module(f".{wanted.name}", __package__).propose
        return Transform(wanted.name, True, partial(_selected, partial(propose, **wanted.options), wanted))
    if not isinstance(wanted, Iterable):
        raise QuantplanError(f"{wanted!r} is not a transform. Give a name, or a function decorated with `define`.")
    return compose(*wanted)


def _selected(propose: Proposer, record: TransformRecord, subject: Subject) -> Iterator[Edit | Declined]:
    proposals = list(propose(subject))
    if record.only is not None:
        names = [*subject.graph.modules, *subject.facts.layers]
        chosen: set[str] = set()
        for pattern in record.only:
            if not (matched := [name for name in names if name == pattern or fnmatchcase(name, pattern)]):
                raise QuantplanError(f"{record.name}: {pattern!r} matches nothing.{suggest(pattern, names)}")
            chosen.update(matched)
        proposals = [proposal for proposal in proposals if not chosen.isdisjoint(proposal.layers)]
    if record.edits is None:
        yield from proposals
        return
    recorded = {frozenset(layers): layers for layers in record.edits}
    offered = {frozenset(proposal.layers) for proposal in proposals if isinstance(proposal, Edit)}
    for key, layers in recorded.items():
        if key not in offered:
            reasons = (p.reason for p in proposals if isinstance(p, Declined) and not key.isdisjoint(p.layers))
            raise QuantplanError(
                f"{record.name} cannot be applied to {listed(layers)}: {next(reasons, 'the model has no such edit')}. "
                "Remove that edit from the plan, or make the plan again."
            )
    yield from (p for p in proposals if isinstance(p, Declined) or frozenset(p.layers) in recorded)
