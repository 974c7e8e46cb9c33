"""Judges an MLX folder: on mlx-lm where that is installed and fast enough, and otherwise from its tensors."""

from collections.abc import Callable
from pathlib import Path

from torch import nn

from analyzer.capture.inputs import read_example

from ...evaluation import Evaluation, MetricChoice
from ...rounding.side_by_side import SideBySide
from ...sources.data.tokens import are_text_alone, tokens_of
from ..writer import DECODED, FileCheck
from . import runtime

_LEAST_TOKENS = 16
_MOST_SHARE, _NOISE = 1.5, 0.01  # of the decoded tensors' KL on a few tokens. The noise is that of 16-bit sums.

_ANOTHER_MODEL = (
    "The folder's tensors are sound, so more bits will not help: mlx-lm runs it as another model than transformers "
    "does. Upgrade mlx-lm, or choose another --format."
)

Judge = Callable[[SideBySide], Evaluation]


def check_folder(folder: Path, model: nn.Module, trial: SideBySide, decoded: Judge) -> FileCheck:
    if not runtime.is_installed():
        return FileCheck(decoded(trial), f"{DECODED}, as mlx-lm is not installed")
    try:
        return _with_mlx_lm(folder, model, trial, decoded)
    except runtime.CannotLoad as error:
        doubt = f"{runtime.name_and_version()} cannot run the folder ({error}). Upgrade it, or choose another --format."
        return FileCheck(decoded(trial).in_doubt(), f"{DECODED}, as mlx-lm could not run it", [doubt])


def _with_mlx_lm(folder: Path, model: nn.Module, trial: SideBySide, decoded: Judge) -> FileCheck:
    logits, mlx_lm = runtime.loaded(folder), runtime.name_and_version()

    def ran(trial: SideBySide) -> Evaluation:
        return trial.running(lambda batch: {"logits": logits(tokens_of(model, batch))})

    if not (isinstance(trial.metric.wanted, str) and are_text_alone(model, trial.batches)):
        return FileCheck(decoded(trial), f"{DECODED}, as {mlx_lm} gives only the logits of text")
    tokens = [tokens_of(model, batch) for batch in trial.batches]
    affordable = runtime.affordable_tokens(sum(each.numel() for each in model.parameters()))
    if sum(each.numel() for each in tokens) <= affordable:
        evaluation = ran(trial)
        if evaluation.has_collapsed and not decoded(trial).has_collapsed:
            evaluation = evaluation.collapsed_by(_ANOTHER_MODEL)
        return FileCheck(evaluation, f"running the folder on {mlx_lm}")

    few = read_example({"input_ids": tokens[0][:1, : max(affordable, _LEAST_TOKENS)]})
    evaluation, short = decoded(trial), SideBySide(trial.blockwise, [few], MetricChoice("kl", None))
    on_mlx, method = ran(short), f"{DECODED}, and running a few tokens on {mlx_lm}, which is slow on a CPU"
    if evaluation.has_collapsed or on_mlx.damage <= _MOST_SHARE * decoded(short).damage + _NOISE:
        return FileCheck(evaluation, method)
    if on_mlx.has_collapsed:
        return FileCheck(evaluation.collapsed_by(_ANOTHER_MODEL), method)
    return FileCheck(evaluation.in_doubt(), method, [_ANOTHER_MODEL])
