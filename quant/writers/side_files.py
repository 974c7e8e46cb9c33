"""All that a model's folder holds beside its weights, such as its tokenizer, its pooling, its code and its licence."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from analyzer.errors import listed

from ..files import PathLike
from ..outputs.declarations import CARD, PLAN, chart_name
from ..sources.models.repository import ADAPTER_CONFIG, Repository, read_json

_MAX_BYTES = 256 * 2**20  # of a file, or of a subfolder. More is someone's data.
_MAX_SHARE_OF_A_SIDE_HEAD = 0.1  # of the largest file of weights
_MOST_NAMES = 40

_TENSORS = re.compile(r".*\.(safetensors|bin|pt|pth)")
_EXPORTS = re.compile(r".*\.(ckpt|h5|keras|msgpack|ot|onnx|ort|gguf|tflite|mlmodel|pb|nemo|engine)([._-]data.*)?")
# The source's own weights, what describes them, and what training leaves behind.
_OF_THE_SOURCE_ALONE = re.compile(
    rf"config\.json|{ADAPTER_CONFIG}|.*\.index\.json|.*quant.*config\.json|recipe\.yaml|(.*\.)?{PLAN}|"
    r"(adapter_model|pytorch_model|model|consolidated).*\.(safetensors|bin|pth)|trainer_state\.json|.*\.tfevents\..*|"
    r"(optimizer|scheduler|scaler|rng_state|training_args).*\.(pt|pth|bin)"
)
# A folder on this machine may hold data, logs and secrets too, and the result is often published. No loader reads them.
_PRIVATE = re.compile(
    r"(?!tokenizer|vocab).*\.(jsonl|ndjson|csv|tsv|parquet|arrow|xlsx?|sqlite3?|db|zip|tar|gz|npz|jpe?g|png|webp|tiff?|"
    r"wav|flac|mp3|log|out|err|ipynb|env|pem|key)|(.*/)?id_[a-z0-9]+|"
    r"(.*[/_.-])?(data|dataset|train|test|val|valid|dev|eval|calib\w*|results|predictions|mlruns|wandb|venv|logs?|"
    r"token|secrets?|credentials?|passwords?|api_?key)([/_.-].*)?(?<!\.py)",
    re.IGNORECASE,
)
_SOURCES_CARD = CARD, chart_name(CARD)
# These would override what an adapter's own tokenizer says in its config.
_OF_A_TOKENIZER = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")


class SideFiles:
    """`paths` has each file that will be copied, by its name in the result. An adapter's win over its base's."""

    def __init__(self, repositories: Sequence[Repository], model: object) -> None:
        self.paths: dict[str, Path] = {}
        self._model = model
        self._other_weights: list[str] = []
        self._private: list[str] = []
        self._faults: list[str] = []
        for repository in repositories:
            has_tokenizer = "tokenizer_config.json" in self.paths
            for name in self._chosen(repository):
                if name not in self.paths and not (has_tokenizer and name in _OF_A_TOKENIZER):
                    self.paths[name] = repository.require(name)

    def leave_out(self, data: str | None, output: PathLike) -> None:
        """The user's data is no part of the model, wherever it is kept. Nor is an earlier result."""
        places = {Path(each).resolve() for each in (data, output) if each}
        self.paths = {
            name: path for name, path in self.paths.items() if places.isdisjoint(_within_the_model(path, name))
        }

    def notes(self) -> Iterator[str]:
        if self.paths:
            yield f"Copying {listed((name.partition('/')[0] for name in self.paths), _MOST_NAMES)} from the source."
        if self._other_weights:
            yield f"These hold other weights, and are not copied: {listed(self._other_weights, _MOST_NAMES)}."

    def copy(self, folder: Path) -> list[str]:
        """Returns warnings."""
        for name, path in self.paths.items():
            if name != "generation_config.json" or not self._has_other_settings(path):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, folder / name)
        if not self._private:
            return self._faults
        private = listed(self._private, _MOST_NAMES)
        return [*self._faults, f"These were not copied, as they look like data, logs or secrets: {private}."]

    def _has_other_settings(self, path: Path) -> bool:
        """Whether the user has changed how the model generates since it was loaded."""
        own = getattr(self._model, "generation_config", None)
        return own is not None and own != type(own).from_dict(read_json(path))

    def _chosen(self, repository: Repository) -> Iterator[str]:
        sizes, fault = repository.listing()
        if fault:
            self._faults.append(f"Only the files of {repository.name} that were downloaded before are copied. {fault}")
        sizes = {name: size for name, size in sizes.items() if name not in _SOURCES_CARD}
        steps = repository.modules() if "modules.json" in sizes else []
        modules = [str(step.get("path")).partition("/")[0] for step in steps]
        largest = max((size for name, size in sizes.items() if _TENSORS.fullmatch(name)), default=0)
        for top, files in _by_top_level(sizes).items():
            names = [name for name in files if not _OF_THE_SOURCE_ALONE.fullmatch(name)]
            tensors, size = [name for name in names if _TENSORS.fullmatch(name)], sum(files[name] for name in names)
            is_a_model = any(_OF_THE_SOURCE_ALONE.fullmatch(PurePosixPath(name).name) for name in tensors)
            is_large = tensors and size > _MAX_SHARE_OF_A_SIDE_HEAD * largest
            if top in modules:
                yield from _in_one_format(names)
            elif is_a_model or is_large or any(map(_EXPORTS.fullmatch, names)):
                self._other_weights.append(top)
            elif size > _MAX_BYTES or (os.path.isdir(repository.name) and any(map(_PRIVATE.fullmatch, names))):
                self._private.append(top)
            else:
                yield from names


def _by_top_level(sizes: dict[str, int]) -> dict[str, dict[str, int]]:
    """A subfolder is copied whole or not at all. Hidden files never are."""
    groups: dict[str, dict[str, int]] = defaultdict(dict)
    for name, size in sorted(sizes.items()):
        parts = PurePosixPath(name).parts
        if not any(part.startswith((".", "/")) or part == "__pycache__" for part in parts):
            groups[parts[0]][name] = size
    return groups


def _within_the_model(path: Path, name: str) -> list[Path]:
    """The file, and the subfolders that it is in."""
    return [Path(os.path.realpath(each)) for each in (path, *path.parents)[: len(PurePosixPath(name).parts)]]


def _in_one_format(names: list[str]) -> list[str]:
    """A pickle goes along only where there are no safetensors."""
    safe = {name: name.replace("pytorch_model.bin", "model.safetensors") for name in names}
    return [name for name in names if safe[name] == name or safe[name] not in names]
