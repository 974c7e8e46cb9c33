"""One file per toolkit. The file's name, with `-` for `_`, is the toolkit's name."""

import pkgutil
from importlib import import_module
from typing import Any, Protocol, cast

from analyzer import QuantplanError
from analyzer.errors import suggest

from ...planning.document import Document
from ...planning.plan import LayerPlan, Plan
from ..replay import CheckedModel, Replay

NAMES = sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__))


class Toolkit(Protocol):
    """What each file defines."""

    FORMATS: tuple[str, ...]  # that its loader reads, the usual one first: yaml or json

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
    return cast(Toolkit, import_module(f".{name.replace('-', '_')}", __name__))
