"""All that a model's folder holds beside its weights, such as its tokenizer, its pooling, its code and its licence."""

import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from analyzer import QuantplanError
from analyzer.errors import listed

from ..files import PathLike, read_text
from ..outputs.declarations import PLAN
from ..sources.models.repository import ADAPTER_CONFIG, Repository, read_json

_MAX_BYTES = 256 * 2**20  # of a file, or of a subfolder. More is someone's data.
_MAX_SHARE_OF_A_SIDE_HEAD = 0.02  # of all the weights in its folder
_TENSORS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|h5|keras|msgpack|ot|onnx|ort|gguf|tflite|mlmodel|pb|nemo|engine)([._-]data.*)?"
)
_SIDE_HEAD = re.compile(r".*\.(pt|pth|bin)")  # a loader would take safetensors, or ONNX, for the model's own
# What describes the source's weights, and what training leaves behind.
_OF_THE_SOURCE_ALONE = re.compile(
    rf"config\.json|{ADAPTER_CONFIG}|.*\.index\.json|.*quant.*config\.json|recipe\.yaml|(.*\.)?{PLAN}|"
    r"(adapter_|pytorch_)?model\b.*\.(safetensors|bin)|(optimizer|scheduler|scaler|rng_state|training_args).*\.\w+|"
    r"trainer_state\.json|.*\.tfevents\..*"
)
_DATA = re.compile(r"(?!tokenizer|vocab).*\.(jsonl|ndjson|csv|tsv|parquet|arrow|log)(\.\w+)?")
_NO_PART_OF_A_MODEL = ("__pycache__", "wandb")
# These would override what an adapter's own tokenizer says in its config.
_OF_A_TOKENIZER = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")


class SideFiles:
    """`paths` has each file that will be copied, by its name in the result. An adapter's win over its base's."""

    def __init__(self, repositories: Sequence[Repository], model: object) -> None:
        self.paths: dict[str, Path] = {}
        self._left_out: list[str] = []
        self._warnings: list[str] = []
        self._model = model
        for repository in repositories:
            has_tokenizer = "tokenizer_config.json" in self.paths
            for name in self._chosen(repository):
                if name not in self.paths and not (has_tokenizer and name in _OF_A_TOKENIZER):
                    self.paths[name] = repository.require(name)

    def leave_out(self, data: str | None, output: PathLike) -> None:
        """The user's data is no part of the model, wherever it is kept. Nor is an earlier result."""
        places = [Path(each).resolve() for each in (data, output) if each]
        self.paths = {
            name: path
            for name, path in self.paths.items()
            if not any(place in _within_the_model(path, name) for place in places)
        }

    def copy(self, folder: Path) -> list[str]:
        """Returns what the user should be told."""
        for name, path in self.paths.items():
            if name != "generation_config.json" or not self._has_other_settings(path):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, folder / name)
        left_out = [
            f"These were not copied, as they look like data and not like a part of the model: {listed(self._left_out)}."
        ]
        return [*self._warnings, *(left_out if self._left_out else [])]

    def _has_other_settings(self, path: Path) -> bool:
        """Whether the user has changed how the model generates since it was loaded."""
        own = getattr(self._model, "generation_config", None)
        return own is not None and own != type(own).from_dict(read_json(path))

    def _chosen(self, repository: Repository) -> Iterator[str]:
        sizes, fault = repository.listing()
        if fault:
            self._warnings.append(
                f"Only the files of {repository.name} that were downloaded before are copied. {fault}"
            )
        groups: dict[str, dict[str, int]] = defaultdict(dict)  # by file, or by subfolder
        for name, size in sorted(sizes.items()):
            parts = PurePosixPath(name).parts
            if not any(part.startswith(".") or part in (*_NO_PART_OF_A_MODEL, "/") for part in parts):
                groups[parts[0]][name] = size
        modules = _module_folders(repository) if "modules.json" in sizes else []
        weights = max((size for name, size in sizes.items() if _TENSORS.fullmatch(name)), default=0)
        for top, files in groups.items():
            if top in modules:
                yield from _in_one_format(list(files))
            elif top in files and _SIDE_HEAD.fullmatch(top):
                if files[top] < _MAX_SHARE_OF_A_SIDE_HEAD * weights and not _OF_THE_SOURCE_ALONE.fullmatch(top):
                    yield top
            elif not any(map(_TENSORS.fullmatch, files)):  # or it is the model in another form, or a checkpoint
                is_private_data = os.path.isdir(repository.name) and any(map(_DATA.fullmatch, files))
                if is_private_data or sum(files.values()) > _MAX_BYTES:
                    self._left_out.append(top)
                else:
                    yield from (name for name in files if not _OF_THE_SOURCE_ALONE.fullmatch(name))


def _within_the_model(path: Path, name: str) -> list[Path]:
    """The file, and the subfolders that it is in."""
    return [Path(os.path.realpath(each)) for each in (path, *path.parents)[: len(PurePosixPath(name).parts)]]


def _module_folders(repository: Repository) -> list[str]:
    """sentence-transformers keeps each step after the model in a folder, and some of those have weights."""
    path = repository.require("modules.json")
    try:
        return [str(module["path"]).partition("/")[0] for module in json.loads(read_text(path, _MAX_BYTES))]
    except (ValueError, TypeError, KeyError) as error:
        raise QuantplanError(f"{path} is no list of modules, each with a path. Mend it, or remove it.") from error


def _in_one_format(names: list[str]) -> list[str]:
    """A pickle goes along only where there are no safetensors."""
    return [name for name in names if name.replace("pytorch_model.bin", "model.safetensors") not in {*names} - {name}]
