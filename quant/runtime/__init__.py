"""The prepared model: a copy that simulates its plan, and can be trained."""

from .preparation import prepare

__all__ = ["prepare"]
