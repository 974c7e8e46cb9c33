"""Times a file against the float model, and says why it is slower if it is."""

import statistics
from collections.abc import Callable, Sequence
from operator import methodcaller
from pathlib import Path
from typing import Any

from torch import nn

from analyzer.capture.inputs import Arguments
from analyzer.errors import listed

from ...outputs.scratch import scratch_folder
from .decoding import Decoder
from .feeding import Opened, calls_for, feed_for, first_session, opened
from .files import export_float
from .session import size_of
from .timing import shares, timed_rounds

_TIMED_BATCHES = 8
_TIMED_RUNS = 24
_PROMPT_TOKENS, _GENERATED_TOKENS = 4, 28
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Transpose")


class Stopwatch:
    """Times files or folders against the float model, which it exports once, in the way that `like` was."""

    def __init__(self, model: nn.Module, example: Any, like: Opened) -> None:
        self._model = model
        with scratch_folder() as folder:
            export_float(model, example, reference := Path(folder, "float"), first_session(like).settings)
            self.float_size, self._float = size_of(reference), opened(reference)
        self.tokens = _tokens_to_generate(model) if isinstance(self._float, Decoder) else 0

    def time(self, runner: Opened, batches: Sequence[Any]) -> tuple[float, float]:
        """As a share of the float model's, and in seconds."""
        calls = calls_for(runner, self._model, batches)[:_TIMED_BATCHES]
        jobs = [self.job(runner, call) for call in calls]
        rounds = timed_rounds([self._float, runner], jobs, _TIMED_RUNS)
        return shares(rounds)[1], statistics.median(each[1] for each in rounds)

    def job(self, runner: Opened, call: Arguments) -> Callable[[Any], object]:
        """What is timed, of this runner or one like it. One with a cache generates for a sample, with its encoder."""
        if not isinstance(runner, Decoder):
            return methodcaller("run", feed_for(runner, self._model, call))
        inputs = {name: tensor[:1] for name, tensor in call.kwargs.items() if runner.encoder or name == "input_ids"}
        inputs[runner.prompt_name] = inputs[runner.prompt_name][:, :_PROMPT_TOKENS]
        return methodcaller("generate", self.tokens, **inputs)


def _tokens_to_generate(model: nn.Module) -> int:
    positions = getattr(model.config, "max_position_embeddings", None) or _PROMPT_TOKENS + _GENERATED_TOKENS
    return min(_GENERATED_TOKENS, positions - _PROMPT_TOKENS)


def why_slower(time: float, in_float: list[str], operators: dict[str, float]) -> str:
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
