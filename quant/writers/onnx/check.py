"""Runs an ONNX file or folder, ours or another tool's, and measures it against the float model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from analyzer import QuantplanError, analyze, capture
from analyzer.capture.inputs import Arguments
from analyzer.errors import listed

from ...evaluation import Evaluation, MetricChoice, outputs_of
from ...evaluation.whole_models import compare_models, facts_for, float_run
from ...execution.batches import evaluating, run_batch, succeeds
from ...execution.division import count
from ...extras import require
from ...targets.qnn import Qnn
from ..worker import CannotRun
from ..writer import FileCheck
from . import npu
from .feeding import Opened, calls_for, first_rows, first_session, fixed_length, opened, outputs_for
from .growth import find_growth
from .session import files_of, planned_layers, time_by_operator
from .signature import Selection
from .speed import Stopwatch, why_slower

_NOISE = 0.02  # of a time
_FOLLOWED_ROWS = 4  # every layer's input is in memory for them
_MOST_EMULATED_MACS = 6e10  # about a minute


def check_export(
    path: Path,
    model: nn.Module,
    batches: Sequence[Any],
    metric: MetricChoice,
    stopwatch: Callable[[Opened], Stopwatch],
) -> FileCheck:
    """Only our own files are timed, since only of those the float twin is known."""
    runner = opened(path)
    session, offered = first_session(runner), calls_for(runner, model, batches)
    calls, refusals = _served(runner, model, offered)
    evaluation = _compared(runner, model, calls, metric)
    method = f"running the file on ONNX Runtime {require('onnxruntime', 'onnx').__version__}"
    check = FileCheck(replace(evaluation.in_doubt(), choices=None) if refusals else evaluation, method, refusals)
    if session.is_ours:
        layers = planned_layers(path)
        in_float = [name for name, is_integer in layers.items() if not is_integer]
        if not session.settings.is_for_an_accelerator:
            check = _timed(check, path, runner, calls, stopwatch(runner), in_float if layers else None)
        elif isinstance(session.settings.target, Qnn):
            check = _on_npu(check, path, model, calls, metric)
        else:
            check = replace(check, method=f"{method}, as {session.settings.target.title} itself was not run")
        kernels = f"{len(layers) - len(in_float)} of {len(layers)} planned layers"
        check.rows["integer kernels"] = f"{kernels}; in float: {', '.join(in_float)}" if in_float else kernels
    if rises := find_growth(path, model, first_rows(runner, calls[0], _FOLLOWED_ROWS)):
        check.rows["error grows at"] = "; ".join(map(str, rises))
    check.figures["error_grows_at"] = [rise._asdict() for rise in rises]
    return check


def _served(runner: Opened, model: nn.Module, calls: list[Arguments]) -> tuple[list[Arguments], list[str]]:
    """Those that the file does not refuse, and a warning of the others."""
    if not (limits := first_session(runner).limits):
        return calls, []
    served = [call for call in calls if succeeds(partial(run_batch, partial(outputs_for, runner, model), call))]
    cure = f"as it needs {limits}. Export with an example of the sizes that you will use (--input)."
    if not served:
        raise QuantplanError(f"The file refuses all of the data, {cure}")
    refused = count(calls) - count(served)
    return served, [f"The file refuses {refused} of the {count(calls)} samples, {cure}"] if refused else []


def _compared(runner: Opened, model: nn.Module, calls: Sequence[Arguments], metric: MetricChoice) -> Evaluation:
    run, chosen = partial(outputs_for, runner, model), first_session(runner).settings.outputs
    reference = Selection(model, chosen) if chosen else model
    with evaluating(reference):
        expected, found = outputs_of(float_run(reference)(calls[0])), run_batch(run, calls[0])
    # Other tools keep fewer outputs or more, under any names.
    if all(map(torch.is_floating_point, expected.values())):
        found = {name: each for name, each in found.items() if each.is_floating_point()} or found
    shared = [name for name in expected if name in found]
    is_by_name = shared and (len(found) != len(expected) or len(shared) == len(found))
    sources = {name: name for name in shared} if is_by_name else dict(zip(expected, found, strict=False))
    for name, source in sources.items():
        if expected[name].shape[1:] != found[source].shape[1:]:  # the number of detections may differ
            raise QuantplanError(
                f"The file's output {source} has the shape {list(found[source].shape)}, and the model's "
                f"{list(expected[name].shape)}. Give the model that the file was made from."
            )
    if len(sources) < len(expected):
        reference = Selection(reference, list(sources))
    is_foreign = len(sources) == 1 and not first_session(runner).is_ours
    if is_foreign and all(_are_shares(found[b]) and not _are_shares(expected[a]) for a, b in sources.items()):
        reference = _WithSoftmax(reference)
    if reference is not model:  # its outputs are not those that the model's graph ends in
        metric = replace(metric, facts=facts_for(reference, calls[0], metric.wanted))

    def as_the_model(*args: Any, **kwargs: Any) -> list[object]:
        outputs = run(*args, **kwargs)
        return [outputs[source] for source in sources.values()]

    return compare_models(reference, as_the_model, calls, metric, keeps_padding=fixed_length(runner) is not None)


def _are_shares(rows: Tensor) -> bool:
    if rows.dim() != 2 or rows.shape[1] < 2:
        return False
    return bool((rows >= 0).all() and ((rows.sum(1) - 1).abs() < 0.05).all())


class _WithSoftmax(nn.Module):
    """As other tools often export a classifier."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return next(iter(outputs_of(self.model(*args, **kwargs)).values())).softmax(1)


def _timed(
    check: FileCheck, path: Path, runner: Opened, calls: list[Arguments], watch: Stopwatch, in_float: list[str] | None
) -> FileCheck:
    """`in_float` is None if the file quantizes nothing."""
    time, seconds = watch.time(runner, calls)
    check.figures["time"], check.rows["time"] = time, f"{time:.2f} of the float ONNX model's"
    if watch.tokens:
        check.figures["seconds_per_token"] = seconds / watch.tokens
        check.rows["time"] += f", at {1000 * seconds / watch.tokens:.1f} ms per generated token"
    if in_float is not None and time > 1 + _NOISE:
        operators = {} if watch.tokens else time_by_operator(files_of(path)[0], watch.job(runner, calls[0]))
        check.warnings.append(why_slower(time, in_float, operators))
    return replace(check, float_size=watch.float_size)


def _on_npu(check: FileCheck, path: Path, model: nn.Module, calls: list[Arguments], metric: MetricChoice) -> FileCheck:
    if not npu.is_installed():
        doubt = "Qualcomm's back end is not known to take the file. Install quantplan[qnn] to have that tried."
        return replace(
            check, method=f"{check.method}, as onnxruntime-qnn is not installed", warnings=[*check.warnings, doubt]
        )
    try:
        with npu.on_npu(files_of(path)[0]) as session:
            return _with_npu(check, session, model, calls, metric)
    except CannotRun as error:
        fault = f"Qualcomm's back end cannot run the file ({error}). For a part of the model, use --outputs."
        return replace(check, evaluation=check.evaluation.in_doubt(), warnings=[*check.warnings, fault])


def _with_npu(
    check: FileCheck, session: npu.NpuSession, model: nn.Module, calls: list[Arguments], metric: MetricChoice
) -> FileCheck:
    """An emulation is slow, so it may get only the first samples. The CPU provider's figures on all then stand."""
    if session.needs_newer_chip:
        check.warnings.append(f"Older chips cannot build the file. It was run as for a {npu.NEWER_CHIP}.")
    if fallbacks := session.fallbacks:
        check.warnings.append(
            f"Qualcomm's back end leaves {fallbacks.total()} operators to the CPU, such as {listed(fallbacks, 3)}. "
            "For a file without them, name the modules that come before that code with --outputs."
        )
    check.figures["cpu_fallbacks"] = fallbacks.total()
    check.rows["left to the CPU"] = f"{fallbacks.total()} operators" if fallbacks else "nothing"
    few = calls[: _affordable(model, calls[0])] if session.is_emulated else calls
    on_npu, method = _compared(session, model, few, metric), f"running the file on {session.description}"
    if len(few) == len(calls):
        return replace(check, evaluation=on_npu, method=method)
    part = f"{count(few)} of the samples"
    check.rows["on the NPU"] = f"{on_npu.metric} {on_npu.damage:.3g} on {part}"
    if on_npu.has_collapsed and not _compared(opened(session.path), model, few, metric).has_collapsed:
        return replace(check, evaluation=on_npu, method=f"{method}, on {part}")
    return replace(check, method=f"{check.method}, and {part} on {session.description}")


def _affordable(model: nn.Module, call: Arguments) -> int:
    """How many such calls."""
    facts = analyze(capture(model, call, "eager"))
    return max(int(_MOST_EMULATED_MACS / (sum(layer.macs for layer in facts.layers.values()) or 1)), 1)
