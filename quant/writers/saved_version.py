"""The model as a folder holds it that is laid out as a Hugging Face checkpoint."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from torch import Tensor, nn

from analyzer import QuantplanError
from analyzer.errors import brief, listed

from ..rounding.side_by_side import SideBySide
from ..runtime.quantization import Tap
from ..runtime.quantizers import ActivationQuantizer
from ..sources.models.saved_layout import SavedLayout
from ..sources.models.shards import SavedTensors
from .writer import DECODED, FileCheck


class SavedVersion:
    def __init__(self, folder: Path, model: nn.Module, layout: SavedLayout, saved: SavedTensors) -> None:
        """`saved` gives floats."""
        self._folder, self._state = folder, model.state_dict(keep_vars=True)
        self._names: dict[Tensor, list[str]] = defaultdict(list)  # a tied tensor has several
        for name, tensor in self._state.items():
            self._names[tensor].append(name)
        try:
            read, outline = layout.reader(saved, saved.outline), layout.found_in(saved)
        except (RuntimeError, ValueError) as error:
            raise self._of_another_model(f"its tensors cannot be joined as the model's are ({brief(error)})") from error
        for name in outline.keys() & self._state.keys():
            if (shape := outline[name].shape) != self._state[name].shape:
                raise self._of_another_model(f"its {name} is {list(shape)}, not {list(self._state[name].shape)}")
        self._readers: dict[str, Callable[[], Tensor]] = {name: partial(read, name) for name in outline}

    @property
    def missing(self) -> list[str]:
        """The parameters that it has under none of their names."""
        parameters = (name for name, tensor in self._state.items() if isinstance(tensor, nn.Parameter))
        return [name for name in parameters if self._reader(name) is None]

    def add(self, readers: Mapping[str, Callable[[], Tensor]]) -> None:
        self._readers |= readers

    def judged(self, trial: SideBySide, inputs: Mapping[Tap, ActivationQuantizer] | None = None) -> FileCheck:
        weights = trial.blockwise.quantization.holders.keys()
        if lost := weights & set(missing := self.missing):
            raise self._of_another_model(f"it lacks {listed(sorted(lost), 2)}")
        evaluation = trial.reading(lambda layer, name: self._tensor(name), self._tensor, inputs)
        if not missing:
            return FileCheck(evaluation, DECODED)
        doubt = f"The check could not find {listed(missing, 3)} in the folder, and used the float model's."
        return FileCheck(evaluation.in_doubt(), DECODED, [doubt])

    def _reader(self, name: str) -> Callable[[], Tensor] | None:
        names = [name, *self._names[self._state[name]]] if name in self._state else []
        return next((self._readers[each] for each in names if each in self._readers), None)

    def _tensor(self, name: str) -> Tensor | None:
        read = self._reader(name)
        return read() if read else None

    def _of_another_model(self, cause: str) -> QuantplanError:
        return QuantplanError(f"{self._folder} does not fit this model: {cause}. Give the model that it was made from.")
