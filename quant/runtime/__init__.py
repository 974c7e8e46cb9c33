"""What lives inside a prepared model."""

from .calibration import calibrate
from .preparation import prepare
from .storage import load, save

__all__ = ["calibrate", "load", "prepare", "save"]
