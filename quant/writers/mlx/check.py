"""Judges an MLX folder: on mlx-lm where that is installed and fast enough, and otherwise from its tensors."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from torch import nn

from analyzer import QuantplanError
from analyzer.capture.inputs import read_example

from ...evaluation import Evaluation, MetricChoice
from ...rounding.side_by_side import SideBySide
from ...sources.data.tokens import are_text_alone, tokens_of
from ..writer import DECODED, FileCheck
from . import runtime
from .reading import CannotDecode

_LEAST_TOKENS = 16
_MOST_SHARE, _NOISE = 1.5, 0.01  # of the decoded tensors' KL on a few tokens. The noise is that of 16-bit sums.

_ANOTHER_MODEL = (
    "The folder's tensors are sound, so more bits will not help: mlx-lm runs it as another model than transformers "
    "does. Upgrade mlx-lm, or choose another --format."
)

Judge = Callable[[SideBySide], Evaluation]


def check_folder(folder: Path, model: nn.Module, trial: SideBySide, decoded: Judge) -> FileCheck:
    """`decoded` judges the tensors. It may fail on a folder from another tool."""
    cause, doubts = "mlx-lm is not installed", []
    if runtime.is_installed():
        mlx_lm = runtime.name_and_version()
        cause = f"{mlx_lm} gives only the logits of text"
        try:
            if isinstance(trial.metric.wanted, str) and are_text_alone(model, trial.batches):
                return _with_mlx_lm(folder, model, trial, decoded)
        except runtime.CannotLoad as error:
            cause = "mlx-lm could not run it"
            doubts.append(f"{mlx_lm} cannot run the folder ({error}). Upgrade it, or choose another --format.")
    try:
        evaluation = decoded(trial)
    except CannotDecode as error:
        cure = doubts[0] if doubts else "Install quantplan[mlx], and give data of text."
        raise QuantplanError(f"{folder} cannot be judged: {error}, and {cause}. {cure}") from error
    return FileCheck(evaluation.in_doubt() if doubts else evaluation, f"{DECODED}, as {cause}", doubts)


def _with_mlx_lm(folder: Path, model: nn.Module, trial: SideBySide, decoded: Judge) -> FileCheck:
    logits, mlx_lm = runtime.loaded(folder), runtime.name_and_version()

    def ran(trial: SideBySide) -> Evaluation:
        return trial.running(lambda batch: {"logits": logits(tokens_of(model, batch))})

    tokens = [tokens_of(model, batch) for batch in trial.batches]
    affordable = runtime.affordable_tokens(sum(each.numel() for each in model.parameters()))
    if sum(each.numel() for each in tokens) <= affordable:
        evaluation = ran(trial)
        with suppress(CannotDecode):  # then the cause stays open
            if evaluation.has_collapsed and not decoded(trial).has_collapsed:
                evaluation = evaluation.collapsed_by(_ANOTHER_MODEL)
        return FileCheck(evaluation, f"running the folder on {mlx_lm}")

    few = read_example({"input_ids": tokens[0][:1, : max(affordable, _LEAST_TOKENS)]})
    short, slow = SideBySide(trial.blockwise, [few], MetricChoice("kl", None)), f"{mlx_lm}, which is slow on a CPU"
    on_mlx, method = ran(short), f"{DECODED}, and running a few tokens on {slow}"
    try:
        alike = decoded(short)
        if alike.damage > _MOST_SHARE * on_mlx.damage + _NOISE:
            raise CannotDecode("its tensors are not the model's as transformers has them")
    except CannotDecode as error:
        doubt = f"Only a few tokens were judged, as {error}. For more, run this where MLX has a GPU."
        return FileCheck(on_mlx.in_doubt(), f"running a few tokens on {slow}", [doubt])
    evaluation = decoded(trial)
    if evaluation.has_collapsed or on_mlx.damage <= _MOST_SHARE * alike.damage + _NOISE:
        return FileCheck(evaluation, method)
    if on_mlx.has_collapsed:
        return FileCheck(evaluation.collapsed_by(_ANOTHER_MODEL), method)
    return FileCheck(evaluation.in_doubt(), method, [_ANOTHER_MODEL])
