"""Runs an exported file or folder, and measures it against the float model."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from analyzer.capture.inputs import Arguments, read_example, sample_count, tensors_in
from analyzer.errors import listed

from ...evaluation import Evaluation, MetricChoice, evaluate
from ...evaluation.whole_models import compare_models
from ...files import PathLike
from ...outputs.scratch import scratch_folder
from ...plans.plan import Plan
from .decoding import Decoder, has_cache
from .files import Settings, write_model
from .session import Session, files_of, integer_layers, time_by_operator
from .signature import Selection
from .timing import shares, timed_rounds

_TIMED_BATCHES = 8
_TIMED_RUNS = 24
_PROMPT_TOKENS, _GENERATED_TOKENS = 4, 28
_NOISE = 0.02  # of a time
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Transpose")


Opened = Session | Decoder


@dataclass(frozen=True)
class Check:
    fidelity: Evaluation
    size: int  # in bytes
    float_size: int
    time: float  # as a share of the float ONNX model's
    seconds_per_token: float | None  # of a model that generates with its cache
    on_integer_kernels: list[str]  # of the layers that the plan quantizes
    on_float_kernels: list[str]
    warnings: list[str]  # beside those of `fidelity`

    def rows(self) -> dict[str, str]:
        """What the runtime showed, in words."""
        integer, others = self.on_integer_kernels, self.on_float_kernels
        kernels = f"{len(integer)} of {len(integer) + len(others)} planned layers"
        per_token = f", at {1000 * self.seconds_per_token:.1f} ms per generated token" if self.seconds_per_token else ""
        return {
            "time": f"{self.time:.2f} of the float ONNX model's{per_token}",
            "integer kernels": f"{kernels}; in float: {', '.join(others)}" if others else kernels,
        }


class Stopwatch:
    """Times files or folders against the float model, which it exports once, in the way that `like` was."""

    def __init__(self, model: nn.Module, example: Any, like: Opened) -> None:
        self._model = model
        with scratch_folder() as folder:
            export_float(model, example, reference := Path(folder, "float"), _settings_of(like))
            self.float_size, self._float = size_of(reference), opened(reference)
        self.tokens = _tokens_to_generate(model) if isinstance(self._float, Decoder) else 0

    def time(self, runner: Opened, batches: Sequence[Any]) -> tuple[float, float]:
        """As a share of the float model's, and in seconds."""
        calls = calls_for(runner, self._model, batches)[:_TIMED_BATCHES]
        jobs: Sequence[Callable[[Any], object]] = calls
        if self.tokens:
            jobs = [partial(_generate, call, self.tokens) for call in calls]
        rounds = timed_rounds([self._float, runner], jobs, _TIMED_RUNS)
        return shares(rounds)[1], statistics.median(each[1] for each in rounds)


def check_export(
    path: PathLike,
    model: nn.Module,
    plan: Plan,
    example: Any,
    batches: Sequence[Any],
    metric: MetricChoice,
    stopwatch: Stopwatch | None = None,
) -> Check:
    """`model` is the float model that was prepared with `plan`. A `stopwatch` from tuning saves exporting it again."""
    runner = opened(path)
    settings = _settings_of(runner)
    calls = calls_for(runner, model, batches)
    if settings.outputs:  # they are not those that the model's graph ends in
        fidelity = evaluate(Selection(model, settings.outputs), runner, calls, metric.wanted)
    else:
        fidelity = compare_models(model, runner, calls, metric)
    stopwatch = stopwatch or Stopwatch(model, example, runner)
    time, seconds = stopwatch.time(runner, calls)
    planned, integer = [name for name, layer in plan.layers.items() if layer.quantized], integer_layers(path)
    in_float, notes = [name for name in planned if name not in integer], []
    if planned and time > 1 + _NOISE:
        operators = {} if stopwatch.tokens else time_by_operator(files_of(path)[0], calls[0])
        notes.append(_why_slower(time, in_float, operators))
    return Check(
        fidelity=fidelity,
        size=size_of(path),
        float_size=stopwatch.float_size,
        time=time,
        seconds_per_token=seconds / stopwatch.tokens if stopwatch.tokens else None,
        on_integer_kernels=[name for name in planned if name in integer],
        on_float_kernels=in_float,
        warnings=notes,
    )


def opened(path: PathLike) -> Opened:
    return Decoder(path) if has_cache(path) else Session(files_of(path)[0])


def calls_for(runner: Opened, model: nn.Module, batches: Sequence[Any]) -> list[Arguments]:
    calls = map(read_example, batches)
    if isinstance(runner, Decoder):
        return [Arguments((), dict(call.named_tensors(model))) for call in calls]
    return [part for call in calls for part in _fitted(call, runner)]


def export_float(model: nn.Module, example: Any, path: PathLike, settings: Settings | None = None) -> None:
    write_model(model, read_example(example), Path(path), settings or Settings())


def size_of(path: PathLike) -> int:
    """With the weights that a large model keeps beside it."""
    files = [each for file in files_of(path) for each in (file, Path(f"{file}.data"))]
    return sum(file.stat().st_size for file in files if file.exists())


def _settings_of(runner: Opened) -> Settings:
    return Settings.of(runner.first if isinstance(runner, Decoder) else runner)


def _fitted(call: Arguments, session: Session) -> Iterator[Arguments]:
    """A batch in the pieces that a file takes whose batch size is fixed. Samples that fill no piece are left out."""
    tensors, sizes = tensors_in((call.args, call.kwargs)), [shape[0] for shape in session.shapes.values() if shape]
    count = len(session.shapes)
    if len(call.args) == 1 and isinstance(images := call.args[0], list) and len(images) == len(tensors) > count:
        for start in range(0, len(images) - count + 1, count):
            yield Arguments((images[start : start + count],), call.kwargs)
    elif sizes and isinstance(size := sizes[0], int) and sample_count(call) > size:
        for start in range(0, sample_count(call) - size + 1, size):
            yield call.map(partial(Tensor.narrow, dim=0, start=start, length=size))
    else:
        yield call


def _tokens_to_generate(model: nn.Module) -> int:
    positions = getattr(model.config, "max_position_embeddings", None) or _PROMPT_TOKENS + _GENERATED_TOKENS
    return min(_GENERATED_TOKENS, positions - _PROMPT_TOKENS)


def _generate(call: Arguments, count: int, decoder: Decoder) -> None:
    """For one sample, from the encoder's run to the last token."""
    inputs = {name: tensor[:1] for name, tensor in call.kwargs.items() if decoder.encoder or name == "input_ids"}
    decoder.generate(count, **inputs | {decoder.prompt_name: inputs[decoder.prompt_name][:, :_PROMPT_TOKENS]})


def _why_slower(time: float, in_float: list[str], operators: dict[str, float]) -> str:
    converting = sum(operators.get(name, 0) for name in _CONVERSIONS)
    causes = []
    if converting >= 1 - 1 / time:
        causes.append(f"converting between float and 8 bits takes {converting:.0%} of its time")
    elif operators:
        slowest, share = next(iter(operators.items()))
        causes.append(f"{slowest} takes {share:.0%} of its time, and conversions {converting:.0%}")
    if in_float:
        causes.append(f"the runtime has no integer kernel for {listed(in_float)}")
    cause = ", and ".join(causes) or "its layers are too small to repay the conversions to 8 bits"
    return (
        f"The result is SLOWER than float here ({time:.2f} of its time): {cause}. "
        "Skip the smallest layers in the recipe, or use the float model."
    )
