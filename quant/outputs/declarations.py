"""Which files an earlier result of ours declares as its own. No other file is ever replaced or removed."""

import json
import os
import zlib
from glob import escape
from pathlib import Path

PLAN, CHECKPOINT = "plan.yaml", "quantized.safetensors"
MANIFEST = ".quantplan.json"
CARD = "README.md"
SIZE = "{size}"  # in the name of several results
ONNX_SETTINGS_KEY = "quantplan.settings"

_HEAD_BYTES = 2**20
_MAX_PLAN_BYTES = 2**26


def declared_in(folder: Path) -> set[str]:
    """Our own format always has the same two files. Any other lists its files, and loses those that were changed."""
    declared = {CHECKPOINT, PLAN} if b'"quantplan-model/' in _head(folder / CHECKPOINT) else set()
    if not isinstance(marks := _manifest(folder).get("files"), dict):
        return declared
    unchanged = {
        name for name, mark in marks.items() if is_inside(folder, name) and mark and mark == _mark(folder / name)
    }
    return declared | {MANIFEST} | unchanged


def files_under(folder: Path) -> list[str]:
    """By their paths within it. A link counts as a file."""
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def is_inside(folder: Path, name: str) -> bool:
    """Whether the way to a file stays in the folder, with no link and no `..` on it."""
    parent = Path(name).parent
    return not parent.is_absolute() and Path(os.path.realpath(folder / parent)) == folder.resolve() / parent


def declare_all_in(folder: Path, is_collapsed: bool = False) -> None:
    names = files_under(folder)
    if is_collapsed or not declared_in(folder).issuperset(names):
        manifest = {"files": {name: _mark(folder / name) for name in names}, "set_aside": is_collapsed}
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=2))


def holds_only_a_collapse(folder: Path) -> bool:
    """Whether we set a collapsed result aside there, and nothing has been added or changed since."""
    is_set_aside = not folder.is_symlink() and _manifest(folder).get("set_aside")
    return bool(is_set_aside) and declared_in(folder).issuperset(files_under(folder))


def plan_names(result: Path) -> tuple[str, str]:
    """Of the plan beside a single file: the usual one, and another for when that is taken."""
    return f"{result.stem}.plan.yaml", f"{result.name}.plan.yaml"


def signed(plan: bytes, result: str) -> bytes:
    """A plan that lies beside a single file ends with a comment that ties it to that file's name."""
    checksum = zlib.crc32(os.fsencode(result) + plan)
    return plan + b"# quantplan replaces this plan along with its result, unless it was edited (%08x).\n" % checksum


def is_plan_of(path: Path, result: str) -> bool:
    text = _head(path, _MAX_PLAN_BYTES)
    return text == signed(text[: text.rfind(b"\n", 0, -1) + 1], result)


def is_data_of(path: Path, result: Path) -> bool:
    """Whether an ONNX file of ours keeps its weights there. Such a file has little else, and its metadata last."""
    text = _head(result, _MAX_PLAN_BYTES) if os.path.isfile(path) else b""
    return ONNX_SETTINGS_KEY.encode() in text and os.fsencode(path.name) in text


def chart_name(card: str) -> str:
    return f"{Path(card).stem}-chart.png"


def projector_name(pattern: Path) -> str:
    """Of the GGUF file that holds a model's towers. All sizes have the same one."""
    return f"mmproj-{pattern.name.replace(SIZE, 'F16')}"


def part_name(result: Path, number: int | str, count: int | str) -> str:
    """As llama.cpp names the parts of a split file."""
    return f"{result.stem}-{number:0>5}-of-{count:0>5}{result.suffix}"


def parts_pattern(result: Path) -> str:
    return part_name(Path(escape(result.name)), *["[0-9]" * 5] * 2)


def signature(name: str) -> str:
    """What a file of that name has near its start, if we wrote it unasked beside one that the user has named."""
    return f"quantplan replaces this file along with its result ({zlib.crc32(os.fsencode(name)):08x})"


def is_signed(path: Path) -> bool:
    return signature(path.name).encode() in _head(path)


def _manifest(folder: Path) -> dict[str, object]:
    try:
        return dict(json.loads(_head(folder / MANIFEST)))
    except (ValueError, TypeError):  # there is none, or it is not ours
        return {}


def _mark(path: Path) -> str:
    return f"{path.stat().st_size} {zlib.crc32(_head(path)):08x}" if os.path.isfile(path) else ""


def _head(path: Path, count: int = _HEAD_BYTES) -> bytes:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with open(path, "rb") as file:
        return file.read(count)
