"""Verified, reversible changes to a model, guided by its graph."""

from .catalogue import compose
from .core import Declined, Edit, define
from .instruments import Instrument, Timing, instrument
from .pipeline import transform
from .verifier import VerificationError, Verifier

__all__ = [
    "Declined", "Edit", "Instrument", "Timing", "VerificationError", "Verifier",
    "compose", "define", "instrument", "transform",
]  # fmt: skip
