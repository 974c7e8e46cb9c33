"""From a model to a file that can be shipped."""

from .outcome import Outcome
from .quantize import quantize
from .tune import tune

__all__ = ["Outcome", "quantize", "tune"]
