"""Rounded weights on disk, each in a file of its own. A run that finds some there does not round them again."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from analyzer import QuantplanError
from analyzer.errors import brief

from ..execution.weight_store import release_free_memory
from ..formats.tensor import QuantizedTensor
from ..runtime.quantization import Quantization

_FINISHED = "finished"
_WEIGHTS_BETWEEN_RELEASES = 2**22


class Weights(Protocol):
    """Rounded weights, by the names that they have in a checkpoint. One that is missing is an error."""

    def __getitem__(self, name: str, /) -> QuantizedTensor: ...


class Spool:
    """For the weights of the plan that `quantization` has now. The folder's name must stand for all they depend on."""

    def __init__(self, folder: Path, quantization: Quantization) -> None:
        self.folder = folder
        self._forms = {name: (each.spec, each.layout) for each, name in quantization.stored_names.items()}
        self._numbers = {name: number for number, name in enumerate(self._forms)}
        self._weights_used = 0

    def __contains__(self, name: object) -> bool:
        return self._path(self._numbers[str(name)]).is_file()

    def __setitem__(self, name: str, tensor: QuantizedTensor) -> None:
        self._write(self._numbers[name], tensor.pack())
        self._note_use(name)

    def __getitem__(self, name: str) -> QuantizedTensor:
        self._note_use(name)
        return QuantizedTensor.unpack(*self._forms[name], self._read(self._numbers[name]))

    def finish(self, activations: Mapping[str, Tensor], warnings: list[str]) -> None:
        self._write(_FINISHED, activations, {"warnings": json.dumps(warnings)})

    def is_finished(self) -> bool:
        return self._path(_FINISHED).is_file() and all(name in self for name in self._numbers)

    def findings(self) -> tuple[dict[str, Tensor], list[str]]:
        """What `finish` was given."""
        activations = {name: tensor.clone() for name, tensor in self._read(_FINISHED).items()}
        with safe_open(self._path(_FINISHED), "pt") as file:
            return activations, json.loads(file.metadata()["warnings"])

    def _note_use(self, name: str) -> None:
        """Every weight passes through here, so this is where the memory of those before it is given back."""
        _, layout = self._forms[name]
        self._weights_used += layout.height * layout.width
        if self._weights_used > _WEIGHTS_BETWEEN_RELEASES:
            self._weights_used = 0
            release_free_memory()

    def _path(self, name: int | str) -> Path:
        return self.folder / f"{name}.safetensors"

    def _read(self, name: int | str) -> dict[str, Tensor]:
        try:
            return load_file(self._path(name))
        except (OSError, SafetensorError) as error:
            raise QuantplanError(f"A weight is gone from {self.folder} ({brief(error)}). Run again.") from error

    def _write(self, name: int | str, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
        scratch = self.folder / "writing"
        try:
            self.folder.mkdir(exist_ok=True)
            save_file({key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}, scratch, metadata)
            os.replace(scratch, self._path(name))
        except (OSError, SafetensorError) as error:
            raise QuantplanError(f"Cannot write in {self.folder} ({brief(error)}). Make room there.") from error
