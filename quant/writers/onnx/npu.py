"""Runs a file on Qualcomm's back end, through the optional onnxruntime-qnn. Without an NPU, that is an emulation."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..worker import CannotRun, Worker
from . import npu_worker
from .session import Session

_ANY_CHIP, _NEWER_CHIP = "0", "43"  # by Qualcomm's numbers. Emulated, the first has the fewest operators.
NEWER_CHIP = "Snapdragon 8 Gen 2"


def is_installed() -> bool:
    return find_spec("onnxruntime_qnn") is not None


class NpuSession(Session):
    """What the back end cannot take runs on the CPU provider, and `fallbacks` counts that by operator."""

    def __init__(self, path: Path, worker: Worker, needs_newer_chip: bool) -> None:
        self._worker, self.needs_newer_chip = worker, needs_newer_chip
        if not (line := worker.replies.readline()):
            raise worker.failure()
        found = json.loads(line)
        self.fallbacks: Counter[str] = Counter(found["fallbacks"])
        self.is_emulated: bool = found["is_emulated"]
        super().__init__(path)

    @property
    def description(self) -> str:
        how = "emulated on this CPU" if self.is_emulated else "on the NPU"
        return f"Qualcomm's back end (onnxruntime-qnn {version('onnxruntime-qnn')}, {how})"

    def _results(self, arrays: dict[str, Any]) -> list[Any]:
        with suppress(BrokenPipeError):  # the missing reply tells of that
            npu_worker.send(self._worker.requests, arrays)
        if (results := npu_worker.receive(self._worker.replies)) is None:
            raise self._worker.failure()
        return [results[name] for name in self.outputs]


@contextmanager
def on_npu(path: Path) -> Iterator[NpuSession]:
    with ExitStack() as stack:

        def opened(chip: str) -> NpuSession:
            command = [sys.executable, npu_worker.__file__, path, chip]
            return NpuSession(path, stack.enter_context(Worker(command)), chip == _NEWER_CHIP)

        try:
            session = opened(_ANY_CHIP)
        except CannotRun:
            session = opened(_NEWER_CHIP)
        yield session
