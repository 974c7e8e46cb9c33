"""The prepared model: a copy that simulates its plan, and can be trained."""

from importlib import import_module
from typing import TYPE_CHECKING

from .preparation import prepare

__all__ = ["calibrate", "load", "prepare", "save"]

# The other three are built on this package, and live above it. Programs may still import them from here.
if TYPE_CHECKING:
    from .. import calibrate, load, save
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("..", __name__), name)
