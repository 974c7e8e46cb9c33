"""Runs the converter, and says in a line what went wrong."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from analyzer import QuantplanError
from analyzer.capture.isolation import unwrap

from ....files import PathLike
from ....outputs.scratch import scratch_folder
from ....outputs.staging import writing
from ....plans.summary import in_bytes
from ....progress import Progress
from ....sources.models.hub import unloaded_tensors
from ....sources.models.saved_layout import is_from_transformers
from ....sources.models.source import Source
from ...writer import FloatModel, Workshop
from ..base_file import UnfitBase, read_base
from ..container import Container
from ..omissions import further_steps
from .checkout import fetched_script, given_script
from .model_folder import ModelFolder

_BASE_BYTES_PER_WEIGHT, _USUAL_BYTES_PER_WEIGHT, _MXFP4_BYTES_PER_WEIGHT = 2, 0.6, 17 / 32
_UNKNOWN = re.compile(r"Model \S+ is not supported|NotImplementedError")
_NO_PACKAGE = re.compile(r"ModuleNotFoundError|ImportError")
_NO_WORDS = re.compile(r"[\s^~]*$|[^:]*: +\d+%\|")  # the marks under a line of code, or a bar of progress
_LOGGER = re.compile(r"^[A-Z]+:[\w.-]+:")


class Converted(NamedTuple):
    base: Path
    projector: Path | None = None  # the towers for images or sound
    warnings: tuple[str, ...] = ()


class _Failed(Exception):
    """The message is the converter's last word."""


class Conversion:
    def __init__(self, workshop: Workshop, converter: PathLike | None) -> None:
        self._workshop, self._given = workshop, given_script(converter)

    def foresee(self, source: Source) -> None:
        """Refuses a model that the converter does not know, or that the disk cannot hold. It needs no weights."""
        self._check_room(source, saves_a_copy=len(source.repositories) > 1)
        with scratch_folder(self._workshop.folder) as scratch, writing(scratch):
            folder = ModelFolder(scratch / "model", source)
            try:
                _run(self._script(), folder, scratch / "vocabulary.gguf", "--vocab-only")
            except _Failed as failure:
                # Anything else may come from the lack of weights, and the real run will tell.
                if _UNKNOWN.match(str(failure)) or _NO_PACKAGE.match(str(failure)):
                    raise _explained(source, failure) from failure

    def run(self, model: FloatModel, scratch: Path, projector_name: str) -> Converted:
        source, script, base = model.source, self._script(), scratch / "base.gguf"
        self._check_room(source, saves_a_copy=not source.weight_files)
        self._workshop.tell(f"Running llama.cpp's converter, {script}.")
        with scratch_folder(scratch) as inputs:
            with writing(inputs):
                folder = ModelFolder(inputs / "model", source)
                folder.add_weights(model.read)
            try:
                _convert_text(script, folder, base, source)
            except _Failed as failure:
                raise _explained(source, failure) from failure
            if not has_towers(source):
                return Converted(base)
            try:
                _run(script, folder, projector := inputs / "mmproj.gguf", "--mmproj")
                with writing(scratch):
                    Container(read_base(projector)).copy(scratch / projector_name)
            except (_Failed, UnfitBase) as failure:
                lack = f"The result reads only text, as llama.cpp's converter made no mmproj file ({failure})."
                return Converted(base, warnings=(lack,))
            return Converted(base, scratch / projector_name)

    def _script(self) -> Path:
        return self._given or fetched_script(self._workshop.cache or self._workshop.folder, self._workshop.tell)

    def _check_room(self, source: Source, saves_a_copy: bool) -> None:
        """The model's copy goes before rounding begins. Each result is there twice: rounded, and written."""
        parameters = list(source.model.parameters())
        base, weights = _base_bytes(source), sum(each.numel() for each in parameters)
        copy = base * max(each.element_size() for each in parameters) / _BASE_BYTES_PER_WEIGHT if saves_a_copy else 0
        results = sum(min(size, base) for size in self._workshop.sizes) or _USUAL_BYTES_PER_WEIGHT * weights
        needed, free = int(base + max(copy, 2 * results)), shutil.disk_usage(self._workshop.folder).free
        if free < needed:
            raise QuantplanError(
                f"This needs about {in_bytes(needed)} in {self._workshop.folder.parent}, which has {in_bytes(free)} "
                f"free. {in_bytes(base)} of it is for the model's float file. Make room, or use another disk."
            )


def has_towers(source: Source) -> bool:
    """Whether the model has more parts than its language model."""
    model: Any = unwrap(source.model)
    if not is_from_transformers(model):
        return False
    return not model.config.is_encoder_decoder and model.config.get_text_config() is not model.config


def _base_bytes(source: Source) -> int:
    """Before the weights are there, only the config tells that the stacks of experts are MXFP4."""
    settings = getattr(getattr(source.model, "config", None), "quantization_config", None)
    is_packed = source.packed or (isinstance(settings, dict) and settings.get("quant_method") == "mxfp4")
    return sum(
        int(each.numel() * (_MXFP4_BYTES_PER_WEIGHT if is_packed and each.dim() == 3 else _BASE_BYTES_PER_WEIGHT))
        for each in source.model.parameters()
    )


def _convert_text(script: Path, folder: ModelFolder, base: Path, source: Source) -> None:
    """transformers drops a draft block, so a fine-tune that it saved has none, though its config promises one."""
    options = ["--sentence-transformers-dense-modules"] if further_steps(source) else []
    may_have_draft = getattr(unwrap(source.model), "_keys_to_ignore_on_load_unexpected", None)
    if may_have_draft and not unloaded_tensors(source).outline:
        try:
            return _run(script, folder, base, "--no-mtp", *options, expected=_base_bytes(source))
        except _Failed as failure:
            if not re.search("--no-(mtp|nextn)", str(failure)):  # or else it knows of no draft block in this model
                raise
    return _run(script, folder, base, *options, expected=_base_bytes(source))


def _run(script: Path, folder: ModelFolder, output: Path, *options: str, expected: int | None = None) -> None:
    command = [sys.executable, str(script), str(folder.path), "--outtype", "f16", "--outfile", str(output), *options]
    before = last = ""
    with _started(command, output.parent) as process, Progress("Running the converter", expected) as progress:
        assert process.stdout
        for line in process.stdout:
            if not _NO_WORDS.match(line):
                before, last = last, _LOGGER.sub("", line.strip())
            progress.reach(output.stat().st_size if output.exists() else 0)
        status = process.wait()
    if status < 0:
        raise _Failed(f"it was ended by signal {-status}, perhaps for a lack of memory")
    if status or not output.exists():
        cause = f"{last} at `{before}`" if last.endswith("Error") else last  # a bare assert
        raise _Failed(cause.replace(str(folder.path), folder.path.name)[:300].rstrip(".") or "it wrote nothing")


@contextmanager
def _started(command: list[str], scratch: Path) -> Iterator["subprocess.Popen[str]"]:
    """It has no way to the hub, or to code that is cached from there."""
    variables = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(scratch / "hub"), "HF_HUB_CACHE": str(scratch / "hub")}
    with subprocess.Popen(
        command,
        env=os.environ | variables | {"PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def _explained(source: Source, failure: _Failed) -> QuantplanError:
    if _UNKNOWN.match(str(failure)):
        what = f"the tokenizer of {source.name}" if "pre-tokenizer" in str(failure) else f"{source.name} ({failure})"
        return QuantplanError(
            f"llama.cpp's converter does not know {what}. "
            "If a newer llama.cpp does, give its checkout with --converter. Otherwise choose another --format."
        )
    cure = "Try another checkout of llama.cpp with --converter, or give --base a float GGUF file of the model."
    if _NO_PACKAGE.match(str(failure)):
        cure = "Install the extra quantplan[gguf] or what else it lacks, and give --converter a whole checkout."
    elif str(failure).startswith("OSError"):
        cure = "Check that the disk has room."
    return QuantplanError(f"llama.cpp's converter failed on {source.name} ({failure}). {cure}")
