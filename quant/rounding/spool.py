"""Rounded weights on disk, each in a file of its own. A run that finds some there does not round them again."""

import json
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from analyzer import QuantplanError
from analyzer.errors import brief

from ..evaluation import Evaluation
from ..execution.weight_store import release_free_memory
from ..formats.tensor import QuantizedTensor
from ..runtime.activation_state import activation_tensors, restore_activations
from ..runtime.quantization import Quantization
from ..runtime.quantizers import WeightQuantizer
from .calibrator import Findings

_FINISHED = "finished"
_WEIGHTS_BETWEEN_RELEASES = 2**22


def tuned_folder(cache: Path, key: str) -> Path:
    """Where tuning leaves the weights of the plan that it chose, for `apply` to take."""
    return cache / f"weights-{key}"


def is_finished(folder: Path) -> bool:
    return (folder / f"{_FINISHED}.safetensors").is_file()


class Spool:
    """The folder's name must stand for all that the weights depend on."""

    def __init__(self, folder: Path, quantization: Quantization) -> None:
        self.folder, self._quantization = folder, quantization
        self._numbers = {quantizer: number for number, quantizer in enumerate(quantization.stored_weights())}
        self._weights_used = 0

    def __contains__(self, quantizer: WeightQuantizer) -> bool:
        return self._path(self._numbers[quantizer]).is_file()

    def __setitem__(self, quantizer: WeightQuantizer, tensor: QuantizedTensor) -> None:
        self._write(self._numbers[quantizer], tensor.pack())
        self._note_use(quantizer)

    def get(self, quantizer: WeightQuantizer) -> QuantizedTensor | None:
        if quantizer not in self:
            return None
        self._note_use(quantizer)
        return QuantizedTensor.unpack(quantizer.spec, quantizer.layout, self._read(self._numbers[quantizer]))

    def finish(self, findings: Findings) -> None:
        self._write(_FINISHED, dict(activation_tensors(self._quantization)), {"content": json.dumps(findings)})

    def restore(self) -> Findings | None:
        """If a calibration has finished here, sets the input quantizers as it did."""
        if not (is_finished(self.folder) and all(map(self.__contains__, self._numbers))):
            return None
        tensors = self._read(_FINISHED)
        restore_activations(self._quantization, lambda name, like: tensors[name].to(like.device, copy=True))
        return Findings(*json.loads(self._content(_FINISHED)))

    def evaluation(self, key: str, measure: Callable[[], Evaluation]) -> Evaluation:
        """Of these weights, measured once for each key."""
        name = f"evaluation-{key}"
        if not self._path(name).is_file():
            self._write(name, {}, {"content": json.dumps(asdict(measure()))})
        return Evaluation(**json.loads(self._content(name)))

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _note_use(self, quantizer: WeightQuantizer) -> None:
        """Every weight passes through here, so this is where the memory of those before it is given back."""
        self._weights_used += quantizer.layout.height * quantizer.layout.width
        if self._weights_used > _WEIGHTS_BETWEEN_RELEASES:
            self._weights_used = 0
            release_free_memory()

    def _path(self, name: int | str) -> Path:
        return self.folder / f"{name}.safetensors"

    def _read(self, name: int | str) -> dict[str, Tensor]:
        try:
            return load_file(self._path(name))
        except (OSError, SafetensorError) as error:
            raise QuantplanError(f"Cannot read {self._path(name)} ({brief(error)}). Delete {self.folder}.") from error

    def _content(self, name: str) -> str:
        self._read(name)  # for its message, if the file is damaged
        with safe_open(self._path(name), "pt") as file:
            return str(file.metadata()["content"])

    def _write(self, name: int | str, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
        scratch = self.folder / "writing"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            save_file({key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}, scratch, metadata)
            os.replace(scratch, self._path(name))
        except (OSError, SafetensorError) as error:
            raise QuantplanError(f"Cannot write in {self.folder} ({brief(error)}). Make room there.") from error
