"""Facts about a PyTorch model, from its data flow. Nothing here changes a model."""

from typing import TYPE_CHECKING

from .capture.opaque import Opaque
from .errors import QuantplanError
from .ir.graph import Graph, Node, Value
from .ir.search import reaches, search
from .passes.facts import Facts, analyze

if TYPE_CHECKING:
    from .capture.api import capture
else:
    from . import capture  # the package, which can be called as that function

__all__ = ["Facts", "Graph", "Node", "Opaque", "QuantplanError", "Value", "analyze", "capture", "reaches", "search"]
