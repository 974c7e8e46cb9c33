"""The files of a Hugging Face repository, on the hub or in a folder."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from analyzer import QuantplanError
from analyzer.errors import brief

from ...files import read_text

NAMES = "Give a Hugging Face id or folder, torchvision:NAME, timm:NAME, file.py:factory or a TorchScript file."
CONFIGS = ("config.json", "model_index.json")  # of a model, and of a diffusers pipeline
ADAPTER_CONFIG = "adapter_config.json"

_MAX_JSON_BYTES = 64 * 2**20  # the index of a model with many experts is large
_REFUSED, _NOT_FOUND = (401, 403), 404  # HTTP statuses


class Listing(NamedTuple):
    sizes: dict[str, int]  # by path within the repository
    fault: str | None = None  # why it has only what was downloaded before


@dataclass(frozen=True)
class Repository:
    """Where a model's files are, and what the user allows to be done with them."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    allow_pickle: bool = False

    @property
    def options(self) -> dict[str, Any]:
        """What every `from_pretrained` is told."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def find(self, filename: str) -> Path | None:
        """The file, downloaded if need be, or None if the repository has no such file.

        Without a network, a model that was fetched before has what the cache has of it. A mirror may answer with a bare
        404, which does not tell a missing file from a missing model. `check_reachable` does.
        """
        from huggingface_hub.errors import LocalEntryNotFoundError

        try:
            return self._fetch(filename)
        except Exception as error:
            if isinstance(error, LocalEntryNotFoundError) and (self._snapshot() or _status(error) == _NOT_FOUND):
                return None
            raise QuantplanError(self._why_not(error)) from error

    def check_reachable(self, *filenames: str) -> None:
        """Before they are said to be missing: refuses if only an outage hides them."""
        from huggingface_hub import try_to_load_from_cache

        for filename in filenames:
            try:
                self._fetch(filename)
            except Exception as error:
                is_absent = _status(error) == _NOT_FOUND and self._snapshot()
                # The cache also remembers which files are absent.
                if not is_absent and try_to_load_from_cache(self.name, filename, revision=self.revision) is None:
                    raise QuantplanError(self._why_not(error)) from error

    def require(self, filename: str) -> Path:
        if path := self.find(filename):
            return path
        self.check_reachable(filename)
        raise QuantplanError(f"{self.name} has no {filename}. Copy or download the model again.")

    def modules(self) -> list[dict[str, Any]]:
        """The steps that sentence-transformers takes, each with its `type` and the `path` of its folder."""
        if not (path := self.find("modules.json")):
            return []
        modules = _parsed(path)
        if not (isinstance(modules, list) and all(isinstance(each, dict) for each in modules)):
            raise QuantplanError(f"{path} is no list of modules. Mend it, or remove it.")
        return modules

    def listing(self) -> Listing:
        from huggingface_hub import HfApi

        if os.path.isdir(self.name):
            return Listing(_sizes_in(Path(self.name)))
        try:
            entries = HfApi().list_repo_tree(self.name, recursive=True, revision=self.revision)
            return Listing({each.path: each.size for each in entries if hasattr(each, "size")})
        except Exception as error:
            return Listing(_sizes_in(folder) if (folder := self._snapshot()) else {}, self._why_not(error))

    def _fetch(self, filename: str) -> Path | None:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import RemoteEntryNotFoundError

        if os.path.isdir(self.name):
            path = Path(self.name, filename)
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except RemoteEntryNotFoundError:
            return None

    def _snapshot(self) -> Path | None:
        """The cache's folder for it."""
        from huggingface_hub import try_to_load_from_cache

        found = (try_to_load_from_cache(self.name, each, revision=self.revision) for each in (*CONFIGS, ADAPTER_CONFIG))
        return next((Path(path).parent for path in found if isinstance(path, str)), None)

    def weight_files(self, filename: str) -> list[Path]:
        """The file, or the shards that its index lists. Empty if there is neither."""
        if not filename.endswith(".index.json"):
            single = self.find(filename)
            return [single] if single else self.weight_files(f"{filename}.index.json")
        if not (index := self.find(filename)):
            return []
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict) or not shards:
            raise QuantplanError(f"{index} lists no shards under weight_map. Copy or download it again.")
        folder = PurePosixPath(filename).parent
        return [self.require(str(folder / shard)) for shard in sorted(set(map(str, shards.values())))]

    def no_safetensors(self) -> QuantplanError:
        self.check_reachable("model.safetensors")
        cure = "" if self.allow_pickle else " To read .bin weights, add --allow-pickle."
        return QuantplanError(
            f"{self.name} has no weights in safetensors. To plan from the config alone, add --no-weights.{cure}"
        )

    def _why_not(self, error: Exception) -> str:
        from huggingface_hub import errors

        cause = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = _status(error)
        log_in = "log in with `hf auth login`, or set HF_TOKEN"
        if isinstance(cause, errors.GatedRepoError):
            return f"{self.name} is gated. Ask for access on its page of the hub, and {log_in}."
        if isinstance(cause, errors.RevisionNotFoundError):
            return f"{self.name} has no revision {self.revision!r}. Give --revision a branch, a tag or a commit."
        if isinstance(cause, errors.HFValidationError):
            return f"Cannot find the model {self.name!r}. {NAMES}"
        if isinstance(cause, errors.RepositoryNotFoundError) or status == _NOT_FOUND:
            return f"Cannot find the model {self.name!r}. {NAMES} If it is private, {log_in}."
        if status in _REFUSED:
            return f"The hub refused {self.name} (status {status}). Check the name, and {log_in}."
        if isinstance(error, OSError) and error.errno and error.filename:
            return f"Cannot store {self.name} ({brief(error)}). Set HF_HOME to a folder with room."
        return (
            f"Cannot reach the hub for {self.name} ({brief(cause)}). "
            "Check the network and HF_HUB_OFFLINE, or give a folder that holds the model."
        )

    @contextmanager
    def loading(self, library: str, config: str = "config.json") -> Iterator[None]:
        """Turns whatever the library raises into a message."""
        try:
            yield
        except QuantplanError:
            raise
        except Exception as error:
            if isinstance(error, MemoryError) or "allocate memory" in str(error):
                cure = "It is larger than memory. To plan, draw or check it, add --no-weights."
            else:
                cure = f"Check its {config}, or upgrade {library}."
            raise QuantplanError(f"Cannot load {self.name} ({brief(error)}). {cure}") from error


def repositories_of(model: object) -> tuple[Repository, ...]:
    """Where a model that the user has loaded came from, unless that was a folder which is gone."""
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    config = getattr(model, "config", None)
    name = str(getattr(config, "name_or_path", "") or "")
    if os.path.isdir(name):
        return (Repository(name),)
    try:
        validate_repo_id(name)
    except HFValidationError:
        return ()
    return (Repository(name, getattr(config, "_commit_hash", None)),)


def _status(error: Exception) -> int | None:
    """Of the hub's answer that led to it."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((each.status_code for each in responses if each is not None), None)


def _sizes_in(folder: Path) -> dict[str, int]:
    """Without hidden folders, such as git's."""
    sizes: dict[str, int] = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files = (path for name in names if (path := Path(parent, name)).is_file())
        sizes |= {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    return sizes


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(settings := _parsed(path), dict):
        raise QuantplanError(f"{path} is not a model's config. {NAMES}")
    return settings


def _parsed(path: Path) -> object:
    try:
        return json.loads(read_text(path, _MAX_JSON_BYTES))
    except (json.JSONDecodeError, RecursionError) as error:
        raise QuantplanError(f"{path} is not valid JSON ({error}). Fix it, or download it again.") from error
