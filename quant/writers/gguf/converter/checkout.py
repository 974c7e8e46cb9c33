"""Finds llama.cpp's converter: in the user's checkout, or in one that is fetched once."""

import os
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock

from analyzer import QuantplanError

from ....files import PathLike
from ....outputs.scratch import scratch_folder
from ....progress import Tell

REPOSITORY = "https://github.com/ggml-org/llama.cpp"
COMMIT = "f5e6915c28f10330885fcb9243a93ae98d3115ab"

_SCRIPT, _VARIABLE = "convert_hf_to_gguf.py", "LLAMA_CPP"
_CURE = f"Give a checkout of llama.cpp with --converter or ${_VARIABLE}"
# git then holds every object to its hash, so the commit's name vouches for each file. No hook of the user's runs.
_GIT_SETTINGS = (
    "transfer.fsckObjects=true",
    f"core.hooksPath={os.devnull}",
    "http.lowSpeedLimit=1",
    "http.lowSpeedTime=60",
)
_OF_ANOTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")  # as in a hook


def given_script(converter: PathLike | None) -> Path | None:
    """That of the checkout which the user has named, if any."""
    if not (given := converter or os.environ.get(_VARIABLE)):
        return None
    path = Path(os.path.expanduser(given)).absolute()
    script = path if path.suffix == ".py" else path / _SCRIPT
    if not os.path.isfile(script):
        origin = "--converter" if converter else f"${_VARIABLE}"
        raise QuantplanError(f"{origin} is {given}, which has no {_SCRIPT}. Name a checkout of llama.cpp's source.")
    return script


def fetched_script(home: Path, tell: Tell) -> Path:
    """A copy in `home` is used for as long as it is that commit, unchanged."""
    folder = home / f"llama.cpp-{COMMIT[:12]}"
    if not shutil.which("git"):
        raise QuantplanError(f"A GGUF file needs llama.cpp's converter, and there is no git to fetch it. {_CURE}.")
    if _is_intact(folder):
        return folder / _SCRIPT
    tell(
        f"Fetching llama.cpp's converter from {REPOSITORY}, at the commit {COMMIT}, into {folder}. "
        "It will be run. To use your own instead, give --converter."
    )
    try:
        home.mkdir(parents=True, exist_ok=True)
        with scratch_folder(home) as scratch:
            _fetch(scratch / "checkout")
            with FileLock(f"{folder}.lock"):
                if not _is_intact(folder):  # another run may have been faster
                    shutil.rmtree(folder, ignore_errors=True)
                    os.replace(scratch / "checkout", folder)
    except OSError as error:
        raise QuantplanError(f"Cannot keep llama.cpp's converter in {home}: {error.strerror}. {_CURE}.") from error
    return folder / _SCRIPT


def _fetch(folder: Path) -> None:
    folder.mkdir()
    for step in (["init"], ["fetch", "--depth=1", "--no-tags", REPOSITORY, COMMIT], ["checkout", "--detach", COMMIT]):
        if (done := _git(folder, *step)).returncode:
            complaints = (line for line in done.stderr.splitlines() if line.startswith(("fatal:", "error:")))
            cause = next(complaints, f"git {step[0]} ended with status {done.returncode}")
            raise QuantplanError(f"Cannot fetch llama.cpp's converter ({cause[:300]}). {_CURE}.")
    if not _is_intact(folder):
        raise QuantplanError(f"What was fetched from {REPOSITORY} is not the converter of {COMMIT}. {_CURE}.")


def _is_intact(folder: Path) -> bool:
    if not os.path.isfile(folder / _SCRIPT):
        return False
    changes = _git(folder, "status", "--porcelain", "--untracked-files=all", "--", ":!*.pyc")
    return _git(folder, "rev-parse", "HEAD").stdout.strip() == COMMIT and not (changes.returncode or changes.stdout)


def _git(folder: Path, *arguments: str) -> "subprocess.CompletedProcess[str]":
    settings = (word for each in _GIT_SETTINGS for word in ("-c", each))
    variables = {name: value for name, value in os.environ.items() if name not in _OF_ANOTHER_REPOSITORY}
    return subprocess.run(
        ["git", "--git-dir=.git", "--work-tree=.", *settings, *arguments],
        cwd=folder,
        env=variables | {"GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
