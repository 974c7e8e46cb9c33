"""Judges a GGUF file: on llama.cpp if that is installed, and otherwise from its tensors."""

from collections.abc import Callable
from pathlib import Path

from torch import nn

from analyzer.errors import listed

from ...evaluation import Evaluation
from ...rounding.side_by_side import SideBySide
from ..worker import CannotRun
from ..writer import DECODED, FileCheck
from .runtime import can_judge, installed_version, on_llama_cpp

_BASE_AT_FAULT = (
    "The file's tensors are sound, so more bits will not help: llama.cpp runs the base as another model than yours. "
    "Leave out any --base, or give a current checkout of llama.cpp with --converter."
)
_INPUTS_AT_FAULT = (
    "The file's tensors are sound, but llama.cpp rounds each quantized layer's input to 8 bits, which this model "
    "cannot bear. Try the head in float, with the rule {role: last, action: skip}."
)


def check_file(
    path: Path,
    base: Path | None,
    model: nn.Module,
    trial: SideBySide,
    decoded: Callable[[], tuple[Evaluation, list[str]]],
) -> FileCheck:
    """`decoded` judges the tensors, and names those of the model that it could not find in the file.

    With the `base` that it was made from, a collapse is traced to its cause.
    """
    version, doubts = installed_version(), []
    if not version:
        cause = "llama-cpp-python is not installed"
    elif not (isinstance(trial.metric.wanted, str) and can_judge(model, trial.batches)):
        cause = "llama.cpp gives only the logits of text"
    else:
        try:
            evaluation = _on_runtime(path, model, trial)
            if base and evaluation.has_collapsed and not decoded()[0].has_collapsed:
                is_of_the_base = _on_runtime(base, model, trial).has_collapsed
                evaluation = evaluation.collapsed_by(_BASE_AT_FAULT if is_of_the_base else _INPUTS_AT_FAULT)
            return FileCheck(evaluation, f"running the file on llama.cpp (llama-cpp-python {version})")
        except CannotRun as error:
            cause = "llama.cpp could not run it"
            doubts.append(
                f"llama-cpp-python {version} cannot run the file ({error}). "
                "Upgrade it if the model is newer, or else give the --converter of its version."
            )
    evaluation, unseen = decoded()
    if unseen:
        cure = "Measure the file with llama-perplexity" if version else "Install quantplan[llama-cpp] to run the file"
        doubts.append(f"The check could not find {listed(unseen, 3)} in the file, and used the float model's. {cure}.")
    return FileCheck(evaluation.in_doubt() if doubts else evaluation, f"{DECODED}, as {cause}", doubts)


def _on_runtime(path: Path, model: nn.Module, trial: SideBySide) -> Evaluation:
    with on_llama_cpp(path, model, trial.batches) as run:
        return trial.running(run)
