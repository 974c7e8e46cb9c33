"""From a model to a file that can be shipped."""

from .outcome import Outcome
from .quantize import quantize

__all__ = ["Outcome", "quantize"]
