"""Lays a model out as the converter reads it: as a Hugging Face folder."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from analyzer import QuantplanError
from analyzer.capture.isolation import unwrap

from ....execution.weight_store import Read
from ....outputs.declarations import CARD
from ....progress import track
from ....sources.models.hub import unloaded_tensors
from ....sources.models.lineage import lineage_of
from ....sources.models.repository import read_json
from ....sources.models.saved_layout import SavedLayout, is_from_transformers
from ....sources.models.source import Source
from ...safetensors_file import write_outlined
from ...side_files import SideFiles

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TOKENIZER_FILES = ("tokenizer", "vocab", "tekken", "spiece", "sentencepiece")
_PICKLES = (".bin", ".pt", ".pth")


class ModelFolder:
    """It has no weights until they are added. Its name becomes the model's name in the file."""

    def __init__(self, parent: Path, source: Source) -> None:
        self._source, self._model = source, _from_transformers(source)
        side_files = SideFiles(source.repositories, self._model).paths
        if not any(name.startswith(_TOKENIZER_FILES) for name in side_files):
            raise QuantplanError(
                f"A GGUF file holds a tokenizer, and {source.name} comes with none. Save yours in the model's folder "
                "with save_pretrained(), and give that. Or give --base a float GGUF file of the model."
            )
        # The converter would run a tokenizer's own code without asking.
        self._runs_code = all(each.trust_remote_code for each in source.repositories)
        reads_pickles = all(each.allow_pickle for each in source.repositories)
        left_out = (() if self._runs_code else (".py",)) + (() if reads_pickles else _PICKLES)
        lineage = lineage_of(source)
        self.path = parent / lineage.name
        self.path.mkdir(parents=True)
        (self.path / CARD).write_text(lineage.front_matter(), encoding="utf-8")
        self._write_json("config.json", self._config())
        for name, path in side_files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith("_config.json"):
                self._write_json(name, read_json(path))
            elif not name.endswith(left_out):
                (self.path / name).symlink_to(path.absolute())
        self._list_added_tokens()

    def add_weights(self, read: Read) -> None:
        """A checkpoint that is the model is linked. Any other model is written, one tensor at a time."""
        if files := self._source.weight_files:
            for number, path in enumerate(files, 1):
                (self.path / f"model-{number:05}-of-{len(files):05}.safetensors").symlink_to(path.absolute())
            return
        state = self._model.state_dict()
        outline = dict(self._tensors(lambda name: state[name].to("meta"), are_read=False))
        tensors = track(self._tensors(read), "Saving the model for the converter", len(outline))
        write_outlined(self.path / "model.safetensors", outline, tensors, {"format": "pt"})

    def _tensors(self, read: Read, are_read: bool = True) -> Iterator[tuple[str, Tensor]]:
        layout, packed = SavedLayout(self._model), self._source.packed
        for name, conversion in layout.without_copies().items():
            if name not in packed:
                yield from layout.as_published(conversion, read).items()
        for saved in (*packed.values(), unloaded_tensors(self._source)):
            yield from ((name, saved.read(name) if are_read else each) for name, each in saved.outline.items())

    def _config(self) -> dict[str, Any]:
        if self._source.weight_files:
            config = read_json(self._source.repositories[0].require("config.json"))
        else:
            config = json.loads(self._model.config.to_json_string(use_diff=False))
        config.pop("_name_or_path", None)
        return config | {"architectures": [type(self._model).__name__]}

    def _list_added_tokens(self) -> None:
        """Beside a sentencepiece model, the converter seeks them only where older transformers wrote them."""
        config, whole = self.path / "tokenizer_config.json", self.path / "tokenizer.json"
        if config.exists() and whole.exists() and (self.path / "tokenizer.model").exists():
            added = {str(token.pop("id")): token for token in read_json(whole).get("added_tokens", ())}
            self._write_json(config.name, {"added_tokens_decoder": added} | read_json(config))

    def _write_json(self, name: str, settings: dict[str, Any]) -> None:
        if not self._runs_code:
            settings.pop("auto_map", None)
        (self.path / name).write_text(json.dumps(settings))


def _from_transformers(source: Source) -> "PreTrainedModel":
    if not is_from_transformers(model := unwrap(source.model)):
        raise QuantplanError(
            f"llama.cpp's converter takes models of transformers, and {source.name} is none. Choose another --format."
        )
    return model
