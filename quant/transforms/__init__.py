"""Verified, reversible changes to a model, guided by its graph."""

from .catalogue import compose
from .core import Declined, Edit, Step, Subject, Transform, define
from .diffs import ConstantDiffer, GraphDiffer
from .instruments import Instrument, Summary, Timing, instrument
from .pipeline import Result, transform
from .verifier import VerificationError, Verifier

__all__ = [
    "ConstantDiffer",
    "Declined",
    "Edit",
    "GraphDiffer",
    "Instrument",
    "Result",
    "Step",
    "Subject",
    "Summary",
    "Timing",
    "Transform",
    "VerificationError",
    "Verifier",
    "compose",
    "define",
    "instrument",
    "transform",
]
