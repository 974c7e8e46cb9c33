"""Source lines, written the same on every machine."""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_TORCH_MODULES = os.path.join(_TORCH, "nn", "modules", "")
_CAPTURE = os.path.dirname(__file__) + os.sep
RUN_FILE = os.path.join(_CAPTURE, "run.py")
ROOT_FRAME = "execute"  # the function in RUN_FILE that calls the model


def source_line(frames: Iterable[tuple[str, int, str]]) -> str:
    """From (file, line, function), innermost first: the model's own line, or else that of a torch module."""
    fallback = ""
    for file, line, function in frames:
        rank, name = _classify(file)
        if rank == "model":
            return f"{name}:{line}"
        if rank == "module":
            fallback = fallback or f"{name}:{line}"
        elif function == ROOT_FRAME and file == RUN_FILE:
            break
    return fallback


@cache
def _classify(file: str) -> tuple[str, str]:
    path = Path(file)
    name = path.as_posix().rpartition("-packages/")[2] if "-packages/" in path.as_posix() else path.name
    if file.startswith(_TORCH_MODULES) and path.name != "module.py":
        return "module", name
    return "hidden" if file.startswith((_TORCH, _CAPTURE)) else "model", name
