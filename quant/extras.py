"""Optional dependencies."""

import importlib
from types import ModuleType

from analyzer import QuantplanError
from analyzer.errors import brief


def require(module: str, extra: str) -> ModuleType:
    """Import a module that comes with an extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise QuantplanError(
            f"This needs {module}, which cannot be imported ({brief(error)}). Install the extra quantplan[{extra}]: "
            f"run pip install '.[{extra}]' in the checkout, or pip install {module.partition('.')[0]}."
        ) from error
