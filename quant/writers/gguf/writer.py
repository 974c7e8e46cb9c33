"""Fills the base's tensors with our blocks, one at a time."""

import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from analyzer import QuantplanError

from ...evaluation import Evaluation
from ...execution.ranks import by_first_rank
from ...outputs.declarations import parts_pattern, projector_name
from ...outputs.scratch import scratch_folder
from ...plans.name_patterns import named
from ...plans.plan import Plan
from ...rounding.rounded import QuantizedModel
from ...rounding.side_by_side import SideBySide
from ...rounding.working_copy import WorkingCopy
from ...sources.models.source import Source, generates
from ...targets.llama_cpp import LlamaCpp
from ..writer import FileCheck, FloatModel, Judged, Usage, Workshop, Writer
from .base_file import BaseTensor, UnfitBase, check_is_gguf, read_base, tensors_in_file
from .check import check_file
from .container import Container
from .converter.checkout import given_script
from .converter.conversion import Conversion, Converted, has_towers
from .decoding import FileTensors
from .filling import filled
from .fitting import fitted, parameters_of
from .kinship import check_matrices, check_structure, is_mostly_found, template_doubts
from .matching import match
from .omissions import check_head, check_layers, check_steps
from .tensor_types import Choice, choose
from .usage import Task, usage
from .vectors import match_vectors, tensors_read

_ROUNDED_AGAIN = "These tensors cannot take all of our codes as they are, so plain rounding fills them in"
_ABSENT = "No tensor of the base matches these layers, so their settings are not used"
_NO_TOWERS = "The result reads only text. For the mmproj file with the rest of the model, leave out --base."


class GgufWriter(Writer):
    """A base that the converter made just now is the model's own. One that the user gives must be shown to be."""

    library = "gguf"
    takes_floats = False  # they are the base's

    def __init__(self, path: Path, original: FloatModel, base: Path | Converted) -> None:
        super().__init__(path, original)
        self._is_given = isinstance(base, Path)
        if isinstance(base, Path):
            base = Converted(base, warnings=(_NO_TOWERS,) if has_towers(original.source) else ())
        self._base_path, self._projector, self._warnings = base.base, base.projector, list(base.warnings)
        with self._explaining():
            self.base = read_base(base.base)
            self._matrices = match(self.base, original)
            if self._is_given:
                check_matrices(self.base, self._matrices, original)
                self._warnings += template_doubts(self.base, original.source)
            elif not is_mostly_found(self.base, self._matrices):
                raise UnfitBase("has most weights in a form that cannot be traced back to the model's")
        check_steps(self.base, original.source)
        self.pieces, self.container = self._matrices.pieces, Container(self.base)

    @classmethod
    def check_setup(cls, **options: Any) -> None:
        if options["base"] and options["converter"]:
            raise QuantplanError("With --base there is nothing to convert. Leave out --base or --converter.")
        if options["base"]:
            check_is_gguf(Path(options["base"]))
        else:
            given_script(options["converter"])

    @classmethod
    def foresight(cls, workshop: Workshop, **options: Any) -> Callable[[Source], None] | None:
        if options["base"]:
            return None
        conversion = Conversion(workshop, options["converter"])
        return lambda source: by_first_rank(lambda: conversion.foresee(source))

    @classmethod
    @contextmanager
    def opened(cls, path: Path, original: FloatModel, workshop: Workshop, **options: Any) -> Iterator["GgufWriter"]:
        if options["base"]:
            yield cls(path, original, Path(options["base"]))
            return
        with scratch_folder(workshop.folder) as scratch:  # unlike the workshop's own folder, it goes on Ctrl-C too
            conversion = Conversion(workshop, options["converter"])
            yield cls(path, original, by_first_rank(lambda: conversion.run(original, scratch, projector_name(path))))

    @property
    def companions(self) -> Sequence[str]:
        return [parts_pattern(self.path)] if self.container.may_be_split else []

    @property
    def copies(self) -> Mapping[str, Path]:
        return {self._projector.name: self._projector} if self._projector else {}

    def check_model(self, model: WorkingCopy) -> None:
        vectors = match_vectors(self.base, self.pieces, self.original, model.facts.graph)
        if self._is_given:
            with self._explaining():
                check_structure(self.base, self._matrices, vectors, self.original, model.facts)
        self._vectors = vectors.pieces
        self._found = {piece.parameter for pieces in self.pieces.values() for piece in pieces}
        self._found |= {piece.parameter for pieces in vectors.pieces.values() for piece in pieces}
        check_head(self.base, self._found, self.original.module)
        matrices = (each.name for each in self.base.tensors if len(each.shape) > 1 and not self.base.is_draft(each))
        # A matrix that was not found may be a missing layer in another form.
        are_all_found = all(self.pieces.get(name) or name in vectors.pieces for name in matrices)
        if are_all_found and not has_towers(self.original.source):
            check_layers(self._found, model.facts)
        self._tensors_read = list(tensors_read(model.facts.graph, self.original))

    def check(self, plan: Plan) -> None:
        LlamaCpp().check(plan)

    def fitted(self, plan: Plan) -> Plan:
        return fitted(plan, self.original.module, self.base, self.pieces)

    def size(self, plan: Plan) -> int:
        return self.container.size(_types(self._choices(plan)))

    def write(self, model: QuantizedModel, path: Path) -> list[str]:
        self.check(model.plan)
        choices, layers = self._choices(model.plan), self._quantized_layers(model.plan)
        notes: dict[str, list[str]] = defaultdict(list)
        # One layer may fill several tensors in a row.
        weight_of = lru_cache(maxsize=1)(lambda parameter: model.only_weight(layers[parameter]).to("cpu"))

        def content(tensor: BaseTensor) -> NDArray[np.uint8]:
            choice, pieces = choices[tensor.name], self.pieces.get(tensor.name, [])
            rows, was_filled_in = filled(tensor, choice, pieces, weight_of)
            if choice.note or (was_filled_in and pieces):
                notes[choice.note or _ROUNDED_AGAIN].append(tensor.name)
            return rows

        self.container.write(path, _types(choices), content)
        if self._projector:
            shutil.copyfile(self._projector, path.with_name(self._projector.name))
        notes[_ABSENT] = self._absent(model.plan)
        told = (f"{note}: {named(names, len(names))}." for note, names in notes.items() if names)
        return [*told, *self._warnings]

    def written_files(self, path: Path) -> list[Path]:
        return [*_parts(path), *map(path.with_name, self.copies)]

    @classmethod
    def written_size(cls, path: Path) -> int:
        return sum(part.stat().st_size for part in _parts(path))

    def measure(self, path: Path, trial: SideBySide) -> FileCheck:
        decoded = partial(self._decoded, path, trial)
        found = check_file(_parts(path)[0], self.base.path, self.original.module, trial, decoded)
        return replace(found, float_size=self.base.path.stat().st_size)

    @classmethod
    def judge(cls, path: Path, judged: Judged, **options: Any) -> FileCheck:
        """The model is converted only if the file's tensors must be decoded."""

        def decoded() -> tuple[Evaluation, list[str]]:
            with cls.opened(path, judged.original, judged.workshop, **options) as writer:
                writer.check_model(judged.copy)
                return writer._decoded(path, judged.trial)

        for part in _parts(path):
            tensors_in_file(part)  # refuses one that is damaged
        return check_file(_parts(path)[0], None, judged.original.module, judged.trial, decoded)

    def usage(self, files: Sequence[str], plan: Plan) -> list[Usage]:
        task: Task = "rank" if any(tensor.name.startswith("cls") for tensor in self.base.tensors) else "embed"
        task = "generate" if generates(self.original.module) else task
        return usage(files[:-1], files[-1], task) if self._projector else usage(files, None, task)

    def _decoded(self, path: Path, trial: SideBySide) -> tuple[Evaluation, list[str]]:
        """With the model's tensors that were not found."""
        file = FileTensors(_parts(path), self.base, self.pieces, self._vectors, self.original)
        evaluation = trial.reading(file.weight, lambda name: file.tensor(name) if name in self._tensors_read else None)
        return evaluation, [name for name in self._tensors_read if not file.is_whole(name)]

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except UnfitBase as fault:
            if self._is_given:
                base, cure = str(self._base_path), "Leave out --base, and one is made from the very weights."
            else:
                base, cure = "from llama.cpp's converter", "Check the model's weights, or give --base one in BF16."
            raise QuantplanError(f"The base {base} {fault}. {cure}") from fault

    def _quantized_layers(self, plan: Plan) -> dict[str, str]:
        """By parameter. A tied one goes by its first name, and its layers have one setting."""
        parameters = parameters_of(plan, self.original.module)
        return {parameters[name]: name for name in reversed(parameters) if plan.layers[name].quantized}

    def _absent(self, plan: Plan) -> list[str]:
        """Of a model with towers, the projector has what the base lacks, or else a warning tells of them."""
        if has_towers(self.original.source):
            return []
        parameters = parameters_of(plan, self.original.module)
        return [name for name, parameter in parameters.items() if parameter not in self._found]

    def _choices(self, plan: Plan) -> dict[str, Choice]:
        weights = {parameter: plan.layers[layer].weight for parameter, layer in self._quantized_layers(plan).items()}
        planned = {name: {weights.get(piece.parameter) for piece in pieces} for name, pieces in self.pieces.items()}
        return choose(self.base, planned)


def _types(choices: dict[str, Choice]) -> dict[str, Type]:
    return {name: choice.type for name, choice in choices.items()}


def _parts(path: Path) -> list[Path]:
    """A split file goes by its name without the numbers, or by any of its parts."""
    whole = path.with_stem(re.sub(r"-\d{5}-of-\d{5}$", "", path.stem))
    return [path] if whole == path and path.exists() else sorted(path.parent.glob(parts_pattern(whole)))
