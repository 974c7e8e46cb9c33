"""Facts about a PyTorch model, from its data flow. Nothing here changes a model."""

from .capture.api import capture
from .capture.opaque import Opaque
from .errors import QuantplanError
from .ir.graph import Graph, Node, Value
from .ir.search import reaches, search
from .passes.facts import Facts, analyze

__all__ = ["Facts", "Graph", "Node", "Opaque", "QuantplanError", "Value", "analyze", "capture", "reaches", "search"]
