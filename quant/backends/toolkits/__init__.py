"""One file per toolkit. The file's name, with `-` for `_`, is the toolkit's name, unless that is spelled otherwise."""

import pkgutil
from importlib import import_module
from typing import Any, Protocol, cast

from analyzer import QuantplanError
from analyzer.errors import suggest

from ...plans.document import Document
from ...plans.plan import LayerPlan, Plan
from ..replay import CheckedModel, Replay

_SPELLINGS = {"llama_cpp": "llama.cpp"}
_FILES = {_SPELLINGS.get(each.name, each.name.replace("_", "-")): each.name for each in pkgutil.iter_modules(__path__)}

NAMES = sorted(_FILES)


class Toolkit(Protocol):
    """What each file defines."""

    FORMATS: tuple[str, ...]  # that its loader reads, the usual one first: yaml, json, or lines of key=value

    def adapt(self, layers: dict[str, LayerPlan], plan: Plan) -> dict[str, LayerPlan]:
        """The plan's quantized layers as the toolkit can do them. `why` explains any change."""

    def write(self, plan: Plan, notes: list[str]) -> dict[str, Any]:
        """The file for an adapted plan. Whatever else it leaves out goes in `notes`."""

    def recognises(self, data: dict[str, Any]) -> bool:
        """Whether this looks like one of the toolkit's files."""

    def replay(self, document: Document, subject: CheckedModel) -> Replay:
        """What the toolkit would do with this file."""


def toolkit_named(name: str) -> Toolkit:
    if name not in NAMES:
        raise QuantplanError(f"Unknown toolkit {name!r}.{suggest(name, NAMES)} The choices are {', '.join(NAMES)}.")
    return cast(Toolkit, import_module(f".{_FILES[name]}", __name__))
