"""From a model to a file that can be shipped."""

from .evaluate import evaluate
from .outcome import Outcome
from .quantize import quantize
from .tune import tune

__all__ = ["Outcome", "evaluate", "quantize", "tune"]
