"""A process for a runtime that may abort."""

import re
import subprocess
import tempfile
from collections.abc import Iterable
from contextlib import suppress

from analyzer import QuantplanError

_COMPLAINT = re.compile(r"error|failed|assert|invalid", re.IGNORECASE)


class CannotRun(QuantplanError):
    """The runtime did not take the file. The message is what it said."""


class Worker:
    def __init__(self, command: Iterable[object]) -> None:
        self._log, pipe = tempfile.TemporaryFile(), subprocess.PIPE  # noqa: SIM115
        self._process = subprocess.Popen(list(map(str, command)), stdin=pipe, stdout=pipe, stderr=self._log)
        assert self._process.stdin and self._process.stdout
        self.requests, self.replies = self._process.stdin, self._process.stdout

    def failure(self) -> CannotRun:
        """Once it has stopped answering."""
        status = self._process.wait()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        return CannotRun(next(filter(_COMPLAINT.search, lines), f"it ended with status {status}").strip()[:300])

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        with suppress(BrokenPipeError):
            self._process.communicate()
        self._log.close()
