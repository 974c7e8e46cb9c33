"""From a model to a Graph: one file per front end, and what they share."""

import sys
from types import ModuleType

from .api import capture


class _CallablePackage(ModuleType):
    """`analyzer.capture` names both this package and its function, so the one has to serve as the other."""

    __call__ = __wrapped__ = staticmethod(capture)


sys.modules[__name__].__class__ = _CallablePackage
