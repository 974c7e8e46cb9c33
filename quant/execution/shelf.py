"""Where activations wait between blocks: in main memory up to a limit, and then in temporary files."""

import weakref
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from analyzer import QuantplanError

from ..formats.packing import bytes_of
from ..outputs.scratch import scratch_folder

MAX_BYTES_IN_MEMORY = 2**29


class Shelf(ExitStack):
    """Its files go when its `with` block ends."""

    def __init__(self, share: float = 1) -> None:
        """`share` is its part of the usual room in memory."""
        super().__init__()
        self._room = share * MAX_BYTES_IN_MEMORY
        self._folder: Path | None = None
        self._numbers = count()

    def keep(self, tensor: Tensor) -> Tensor:
        """A copy on the CPU. Its room is given back when nothing refers to it any more."""
        size = tensor.nbytes
        if size > self._room:
            return self._in_file(tensor)
        kept = tensor.detach().to("cpu", copy=True)
        self._room -= size
        weakref.finalize(kept, self._release, size)
        return kept

    def _release(self, size: int) -> None:
        self._room += size

    def _in_file(self, tensor: Tensor) -> Tensor:
        try:  # written first, since a mapped page that finds the disk full kills the process
            self._folder = self._folder or self.enter_context(scratch_folder())
            path = self._folder / str(next(self._numbers))
            path.write_bytes(bytes_of(tensor))
        except OSError as error:
            raise QuantplanError(
                f"Cannot keep activations in a temporary file: {error.strerror}. "
                "Use fewer samples, or set TMPDIR to a folder with more room."
            ) from error
        kept = torch.from_file(str(path), shared=True, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
        weakref.finalize(kept, path.unlink, missing_ok=True)
        return kept
