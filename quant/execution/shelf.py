"""Where activations wait between blocks: in main memory up to a limit, and then in temporary files."""

import shutil
import tempfile
import weakref
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from analyzer import QuantplanError

MAX_BYTES_IN_MEMORY = 2**29


class Shelf:
    def __init__(self) -> None:
        self._held = 0
        self._folder: Path | None = None
        self._numbers = count()

    def keep(self, tensor: Tensor) -> Tensor:
        """A copy on the CPU. Its room is given back when nothing refers to it any more."""
        size = tensor.nbytes
        if size and self._held + size > MAX_BYTES_IN_MEMORY:
            return self._in_file(tensor)
        kept = tensor.detach().to("cpu", copy=True)
        self._held += size
        weakref.finalize(kept, self._release, size)
        return kept

    def _release(self, size: int) -> None:
        self._held -= size

    def _in_file(self, tensor: Tensor) -> Tensor:
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="quantplan-"))
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        path = self._folder / str(next(self._numbers))
        try:  # written first, since a mapped page that finds the disk full kills the process
            path.write_bytes(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        except OSError as error:
            raise QuantplanError(
                f"Cannot keep activations in {self._folder.parent}: {error.strerror}. "
                "Use fewer samples, or set TMPDIR to a folder with more room."
            ) from error
        kept = torch.from_file(str(path), shared=True, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
        weakref.finalize(kept, self._remove, path)
        return kept

    def _remove(self, path: Path) -> None:
        """A method, so that the folder outlives every tensor in it."""
        path.unlink(missing_ok=True)
