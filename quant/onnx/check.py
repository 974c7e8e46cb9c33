"""Runs an exported file, and measures it against the float model."""

import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments, read_example
from analyzer.errors import brief

from ..evaluation import Evaluation, evaluate
from ..files import PathLike
from ..planning.plan import Plan
from .export import write
from .session import Session, integer_layers
from .tracing import trace

_TIMED_BATCHES = 8
_TIMED_RUNS = 24


@dataclass(frozen=True)
class Check:
    fidelity: Evaluation
    size: int  # in bytes
    float_size: int
    time: float  # as a share of the float ONNX model's
    on_integer_kernels: list[str]  # of the layers that the plan quantizes
    on_float_kernels: list[str]


def check_export(path: PathLike, model: nn.Module, plan: Plan, example: Any, batches: Sequence[Any]) -> Check:
    """`model` is the float model that was prepared with `plan`."""
    calls = [read_example(batch) for batch in batches]
    with tempfile.TemporaryDirectory() as folder:
        reference = Path(folder, "float.onnx")
        export_float(model, example, reference)
        try:
            sessions = Session(reference), Session(path)
            fidelity = evaluate(model, sessions[1], calls)
            _, ratio = relative_times(sessions, calls[:_TIMED_BATCHES], _TIMED_RUNS)
        except Exception as error:
            raise QuantplanError(f"{path} was written, but ONNX Runtime cannot run it ({brief(error)}).") from error
        float_size = size_of(reference)
    integer = integer_layers(path)
    planned = [name for name, layer in plan.layers.items() if layer.quantized]
    return Check(
        fidelity=fidelity,
        size=size_of(path),
        float_size=float_size,
        time=ratio,
        on_integer_kernels=[name for name in planned if name in integer],
        on_float_kernels=[name for name in planned if name not in integer],
    )


def export_float(model: nn.Module, example: Any, path: PathLike) -> None:
    write(trace(model, read_example(example))[0], path)


def size_of(path: PathLike) -> int:
    """With the weights that a large model keeps beside it."""
    return sum(file.stat().st_size for file in (Path(path), Path(f"{path}.data")) if file.exists())


def relative_times(models: Sequence[Callable[..., Any]], calls: Sequence[Arguments], runs: int) -> list[float]:
    """Each model's CPU time as a share of the first one's: the median over runs that take turns on one input."""

    def seconds(model: Callable[..., Any], call: Arguments) -> float:
        call(model)  # its weights are in the cache, as they are when it runs alone
        start = time.process_time()
        call(model)
        return max(time.process_time() - start, 1e-9)

    rounds = [[seconds(model, calls[run % len(calls)]) for model in models] for run in range(runs)]
    return [statistics.median(each[index] / each[0] for each in rounds) for index in range(len(models))]
