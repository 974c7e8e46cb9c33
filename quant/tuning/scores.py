"""Keeps every measurement on disk, so that another budget reuses it and an interrupted run resumes."""

import hashlib
import json
import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ..files import PathLike
from ..runtime.sharding import gathered, rank

FORMAT = "quantplan-scores/1"  # a new number whenever the same question would get another answer


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "quantplan")


def digest(parts: Iterable[Tensor | str]) -> str:
    state = hashlib.sha256(FORMAT.encode())
    for part in parts:
        if isinstance(part, Tensor):
            state.update(f"{part.dtype}{tuple(part.shape)}".encode())
            state.update(part.detach().to_dense().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
        else:
            state.update(part.encode())
    return state.hexdigest()[:32]


class Scores:
    """One line of JSON per score, in a file named after all that the scores depend on. Rank 0 owns the file."""

    def __init__(self, folder: PathLike | None, subject: str) -> None:
        self._path = Path(folder, f"{subject}.jsonl") if folder is not None and rank() == 0 else None
        self.known = gathered(self._read)[0]

    def add(self, question: str, damage: float | None) -> None:
        self.known[question] = damage
        if self._path is None:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with open(self._path, "a", encoding="utf-8") as file:
                file.write(f"\n{json.dumps([question, damage])}")  # the break comes first, after any torn line
        except OSError as error:
            warnings.warn(f"Cannot keep the scores in {self._path.parent}: {error.strerror}.", stacklevel=2)
            self._path = None

    def _read(self) -> dict[str, float | None]:
        known: dict[str, float | None] = {}
        if self._path and os.path.isfile(self._path) and os.access(self._path, os.R_OK):
            for line in self._path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # a torn line is measured again
                    question, damage = json.loads(line)
                    known[question] = None if damage is None else float(damage)
        return known
