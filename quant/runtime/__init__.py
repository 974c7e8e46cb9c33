"""What lives inside a prepared model."""

from .calibration import calibrate
from .preparation import prepare

__all__ = ["calibrate", "prepare"]
