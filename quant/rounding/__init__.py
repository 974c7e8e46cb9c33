"""Rounds weights from data, one block at a time."""

from .calibrator import calibrate

__all__ = ["calibrate"]
