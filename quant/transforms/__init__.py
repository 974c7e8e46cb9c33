"""Verified, reversible changes to a model, guided by its graph."""

from .catalogue import compose
from .core import Declined, Edit, define
from .diffs import ConstantDiffer, GraphDiffer
from .instruments import Instrument, Summary, Timing, instrument
from .pipeline import transform
from .verifier import VerificationError, Verifier

__all__ = [
    "ConstantDiffer",
    "Declined",
    "Edit",
    "GraphDiffer",
    "Instrument",
    "Summary",
    "Timing",
    "VerificationError",
    "Verifier",
    "compose",
    "define",
    "instrument",
    "transform",
]
