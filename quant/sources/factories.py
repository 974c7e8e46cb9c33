"""`path/to/file.py:factory` and `package.module:factory`."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from analyzer import QuantplanError
from analyzer.errors import brief, suggest


def is_factory(name: str) -> bool:
    return ":" in name and name.rpartition(":")[2].isidentifier() and not os.path.exists(name)


def call_factory(name: str) -> Any:
    """Runs the user's own code, which they named, and returns what it made."""
    where, _, function = name.rpartition(":")
    if where.endswith(".py") and not os.path.isfile(where):
        raise QuantplanError(f"There is no file {where}. Check the path.")
    try:
        module = _import(where)
    except Exception as error:
        raise QuantplanError(f"Cannot import {where} ({brief(error)}). Check the name, and that it runs.") from error
    if not callable(factory := getattr(module, function, None)):
        public = [key for key, item in vars(module).items() if callable(item) and not key.startswith("_")]
        raise QuantplanError(f"{where} has no function {function!r}.{suggest(function, public)}")
    try:
        return factory()
    except Exception as error:
        raise QuantplanError(f"{name}() failed with {brief(error)}. It must run without arguments.") from error


def _import(where: str) -> ModuleType:
    # As under `python file.py` and `python -m`, the code can import its neighbours.
    folder = str(Path(where).resolve().parent if where.endswith(".py") else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    if not where.endswith(".py"):
        return importlib.import_module(where)
    spec = importlib.util.spec_from_file_location(f"quantplan_user_{Path(where).stem}", where)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
