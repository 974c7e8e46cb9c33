"""A model as toolkits see it, and the record of what one file would do to it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import yaml
from pydantic import BaseModel, ConfigDict

from analyzer import Facts, QuantplanError

from ..planning.planner import smoothing_of
from ..plans.document import Document
from ..plans.edits import Smoothing
from ..plans.plan import SavedWeight
from ..targets.vllm.schemes import GroupScheme
from .patterns import Syntax, matching

if TYPE_CHECKING:
    from torch import nn

Location = Sequence[str | int]

KINDS = (
    "no-match", "parent", "overreach", "router", "head", "tied", "float", "split", "group-size", "smoothing",
    "unsigned", "refused", "unserved",
)  # fmt: skip


@dataclass(frozen=True)
class Finding:
    kind: str  # one of KINDS
    place: str  # the file, and the line where one is to blame
    message: str
    fix: str
    layers: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.place}: [{self.kind}] {self.message}\n  fix: {self.fix}"


class Foreign(BaseModel):
    """The keys of another toolkit's file that decide what it quantizes. It has many more."""

    model_config = ConfigDict(extra="ignore", coerce_numbers_to_str=True)


class Part(NamedTuple):
    """Something that an entry can name: a module, or a weight that is not its module's `weight`."""

    classes: tuple[str, ...]  # the module's own first; none for a parameter
    layer: str | None = None  # the layer that it is, or is a piece of
    bytes: int = 0


@dataclass(frozen=True)
class CheckedModel:
    model: "nn.Module"
    facts: Facts

    @cached_property
    def parts(self) -> dict[str, Part]:
        """In the order of `named_modules()`, and then the parameters."""
        graph = self.facts.graph
        parts = {name: Part(graph.bases[qualified]) for name, qualified in graph.modules.items()}
        for name, layer in self.facts.layers.items():
            size = sum(weight.nbytes for weight in layer.weights.values())
            parts[name] = Part(parts[name].classes if name in parts else (), name, size)
        return parts

    @cached_property
    def saved(self) -> dict[str, SavedWeight]:
        from ..sources.models.saved_layout import saved_weights

        return saved_weights(self.model)

    @cached_property
    def smoothing(self) -> dict[str, Smoothing]:
        """By producer."""
        return {pair.producer: pair for pair in smoothing_of(self.facts)}


class Scheme(NamedTuple):
    label: str
    group_size: int | None = None
    settings: str = ""  # whatever else tells two schemes apart
    group: GroupScheme | None = None  # for a file that leads to a compressed-tensors checkpoint


class Entry(NamedTuple):
    text: str
    at: Location
    syntax: Syntax
    effect: Hashable  # None for one that skips
    takes: list[str]
    seems: list[str]  # the ones that a person would expect it to take


class SmoothingMapping(NamedTuple):
    """One resolved smoothing mapping."""

    at: Location
    producer: str
    consumers: list[str]
    implied: bool = False  # the toolkit's default, and not in the file


@dataclass
class Replay:
    document: Document
    parts: dict[str, Part]
    reachable: set[str]  # the parts that the toolkit can quantize
    entries: list[Entry] = field(default_factory=list)
    schemes: dict[str, Scheme] = field(default_factory=dict)  # by part; the rest stay in float
    spared: set[str] = field(default_factory=set)  # in float on purpose, though no entry says so
    mappings: list[SmoothingMapping] = field(default_factory=list)
    unsigned: dict[str, Location] = field(default_factory=dict)  # by layer
    findings: list[Finding] = field(default_factory=list)  # that only this kind of file can have
    allowed: tuple[str, ...] = ()  # kinds of finding that are this file's purpose
    how_to_skip: str = "Skip it"
    aliases: dict[str, list[str]] = field(default_factory=dict)  # other names that entries may use, with their parts
    elsewhere: list[str] = field(default_factory=list)  # modules that the checkpoint has, and the model does not load

    def match(self, text: str, at: Location, syntax: Syntax, effect: Hashable = None, judged: bool = True) -> list[str]:
        """The parts that an entry takes. It is kept to be judged, or if not, only so that it must match something."""
        try:
            takes, seems = self.resolve(text, syntax)
        except QuantplanError as error:
            raise QuantplanError(f"{self.document.place(at)}: '{text[:100]}' {error}") from None
        is_kept = judged if takes else not self._matches_elsewhere(text, syntax)
        if is_kept:
            self.entries.append(Entry(text, at, syntax, effect, takes, seems))
        return takes

    def match_all(self, texts: Sequence[str], at: Location, syntax: Syntax, effect: Hashable = None) -> set[str]:
        return {name for index, text in enumerate(texts) for name in self.match(text, (*at, index), syntax, effect)}

    def resolve(self, text: str, syntax: Syntax) -> tuple[list[str], list[str]]:
        """The parts that an entry takes, and those of them that it seems to."""
        matcher = syntax.matcher(text)
        if matcher.takes is not None:
            takes = matching(matcher.takes, [*self.parts, *self.aliases], syntax.ending)
            seems = matching(matcher.seems or matcher.takes, takes, syntax.ending)
        else:
            takes = seems = [text, *(self._by_class.get(text, []) if matcher.by_class else [])]
        return self._parts_named(takes), self._parts_named(seems)

    def _matches_elsewhere(self, text: str, syntax: Syntax) -> bool:
        pattern = syntax.matcher(text).takes
        return text in self.elsewhere or bool(pattern and matching(pattern, self.elsewhere, syntax.ending))

    def _parts_named(self, names: list[str]) -> list[str]:
        parts = (part for name in names for part in (name, *self.aliases.get(name, ())))
        return [part for part in dict.fromkeys(parts) if part in self.parts]

    def report(self, kind: str, at: Location, message: str, fix: str) -> None:
        self.findings.append(Finding(kind, self.document.place(at), message, fix))

    @cached_property
    def order(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.parts)}

    @cached_property
    def _by_class(self) -> dict[str, list[str]]:
        members: dict[str, list[str]] = {}
        for name, part in self.parts.items():
            for cls in part.classes:
                members.setdefault(cls, []).append(name)
        return members


def inside(document: Document, *keys: str) -> Document:
    """The mapping under these keys, which still knows its lines."""
    for key in keys:
        data = document.data.get(key) or {}
        if not isinstance(data, dict):
            raise QuantplanError(f"{document.place((key,))}: {key} must be a mapping of keys to values.")
        pairs = document.root.value if isinstance(document.root, yaml.MappingNode) else []
        document = Document(document.name, data, next((node for name, node in pairs if name.value == key), None))
    return document
