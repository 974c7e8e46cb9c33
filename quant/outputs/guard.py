"""Refuses an output that cannot be written, or that would overwrite one of the run's own inputs."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from analyzer import QuantplanError

from ..files import PathLike
from .declarations import MANIFEST, PLAN, plan_names

_WRITABLE = 0o222
_MAY_BE_SHARDED = {"model", "data", "checkpoint"}
_MAY_BE_FOLDERS = {*_MAY_BE_SHARDED, "result", "plan", "plan_path"}
# What an output folder may get.
_PARTS = (PLAN, MANIFEST, "*config.json", "*.safetensors*", "*.onnx*")
_RESULTS = (*_PARTS, "*.json")  # with those that are copied
# Kinds of file that we write, and never read from a folder. So they may be kept, and written again, beside a model.
_NEVER_READ = {".yaml", ".yml", ".html", ".svg", ".dot", ".onnx", ".gguf"}


def check_writable(path: PathLike) -> None:
    if not os.fspath(path):
        raise QuantplanError("The output has an empty name. Give a path, or . for this folder.")
    if os.path.islink(os.path.realpath(path)):
        raise QuantplanError(f"Cannot write {path}: it is a link that leads back to itself. Choose another path.")
    folder = Path(os.path.realpath(path)).parent
    if not folder.is_dir():
        raise QuantplanError(f"Cannot write {path}: there is no folder {folder}. Create it first.")
    for place in (Path(path), folder):
        # The mode counts even for root, who could write there all the same.
        if place.exists() and not (os.access(place, os.W_OK) and place.stat().st_mode & _WRITABLE):
            raise QuantplanError(f"Cannot write {path}: {place} is read-only. Choose another path, or allow writing.")


def check_outputs(outputs: Sequence[Path], inputs: Mapping[Path, str]) -> None:
    """`inputs` has a word for what each is."""
    places = {Path(os.path.realpath(output)) for output in outputs}
    if len(places) < len(outputs):
        [(twice, _)] = Counter(map(os.path.realpath, outputs)).most_common(1)
        raise QuantplanError(f"Two of -o, --card and --json both name {twice}. Give each a path of its own.")
    for output in outputs:
        folder = Path(os.path.realpath(output)).parent
        if any(_may_be_part_of(place, folder / output.name) for place in places - {folder / output.name}):
            raise part_of_a_result(output)
        if folder in places and not folder.exists():  # it goes into the result, which is yet to be made
            continue
        check_writable(output)
        if os.path.isdir(output):
            _check_folder(output, inputs)
        elif os.path.exists(output):
            _check_file(output, inputs)


def part_of_a_result(path: Path) -> QuantplanError:
    return QuantplanError(f"Cannot write {path}: it is a file of the result. Give --json or --card another name.")


def _may_be_part_of(result: Path, path: Path) -> bool:
    if path.parent == result:
        return any(map(path.match, _PARTS))
    return path.parent == result.parent and path.name in (*plan_names(result), f"{result.name}.data")


def _check_file(output: Path, inputs: Mapping[Path, str]) -> None:
    for given, what in inputs.items():
        if output.samefile(given):
            raise QuantplanError(
                f"Cannot write {output}: it is the {what} itself, and would be lost. Give another path."
            )
        if given.is_dir() and _is_read_from(given, output):
            raise QuantplanError(f"Cannot write {output}: it is part of the {what} in {given}. Give another path.")


def _check_folder(folder: Path, inputs: Mapping[Path, str]) -> None:
    """A folder with an input in it is the user's own, and not an earlier result that may be replaced."""
    at_risk = [path for pattern in _RESULTS for path in folder.glob(pattern) if path.is_file()]
    if not at_risk:
        return
    for given in inputs:
        if folder.samefile(given if given.is_dir() else given.parent):
            raise QuantplanError(
                f"Cannot write into {folder}: it holds the input {given}, and {at_risk[0].name} there could be lost. "
                "Give -o a folder of its own."
            )
    for path in at_risk:
        check_writable(path)
        _check_file(path, {given: what for given, what in inputs.items() if given.is_file()})


def _is_read_from(folder: Path, path: Path) -> bool:
    if path.suffix.lower() in _NEVER_READ:
        return False
    # The path as given and as resolved, since a hub's snapshot is a folder of links.
    parents = (path.parent.resolve(), path.resolve().parent)
    if (folder / "config.json").is_file():  # a model has no pictures, and reads no subfolder
        return path.suffix.lower() != ".png" and folder.resolve() in parents
    return any(parent.is_relative_to(folder.resolve()) for parent in parents)


def inputs_named_by(parameter: str, value: str) -> Iterator[Path]:
    """The files and folders behind an argument, such as `model` or `data`."""
    code = value.rpartition(":")[0]  # of a factory
    for name in (value, code, f"{code.replace('.', '/')}.py") if code else (value,):
        if os.path.isfile(name) or (parameter in _MAY_BE_FOLDERS and os.path.isdir(name)):
            yield Path(name)
    # These stand for the files beside them.
    if parameter in _MAY_BE_SHARDED and os.path.isfile(value) and (value.endswith(".json") or "-of-" in value):
        yield Path(value).parent
