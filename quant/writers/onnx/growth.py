"""Finds the layers after which a file's error grows.

A layer's input in the float model is held against the most alike of the tensors before the file's own layers. So
neither names nor the spelling of the quantizers matter, and any tool's file can be followed.
"""

import re
from collections import defaultdict
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from analyzer.capture.inputs import Arguments, tensors_in

from ...evaluation.whole_models import float_run
from ...execution.batches import evaluating
from .decoding import Decoder
from .feeding import opened, outputs_for
from .tapping import Tapped

_LAYER = re.compile("Conv|MatMul|Gemm|Attention|LSTM|GRU")  # with their integer and fused forms
_STEPS_BACK = 6  # from a layer's operand, past the longest spelling of a quantizer
_ELEMENTS = 4096  # that stand for a tensor
_NEGLIGIBLE = 1 / 8  # of the largest error
_NOTABLE_GROWTH, _MOST_NAMED = 1.5, 3


class Growth(NamedTuple):
    layers: list[str]  # between two measured tensors
    before: float  # relative errors
    after: float

    def __str__(self) -> str:
        return f"{' and '.join(self.layers)} ({self.before:.1%} to {self.after:.1%})"


class _Sketch(NamedTuple):
    elements: int  # of the whole tensor
    direction: Tensor  # of some of them, whatever their scale and zero point


def find_growth(path: Path, model: nn.Module, call: Arguments) -> list[Growth]:
    """The steepest rises on this one call, in the order in which they happen."""
    found: dict[int, list[Tensor]] = defaultdict(list)

    def keep(name: str, tensor: Tensor) -> None:
        if sketch := _sketch(tensor):
            found[sketch.elements].append(sketch.direction)

    runner = opened(path, partial(Tapped, choose=_before_layers, watch=keep))
    runner.start(**call.kwargs) if isinstance(runner, Decoder) else call(partial(outputs_for, runner, model))
    steps: list[tuple[list[str], float]] = []
    pending: list[str] = []
    for layers, sketch in _float_steps(model, call):
        pending += layers
        if pending and sketch.elements in found:
            likeness = (torch.stack(found[sketch.elements]) @ sketch.direction).max().clamp(0, 1)
            steps.append((list(dict.fromkeys(pending)), float((1 - likeness**2).sqrt())))
            pending = []
    return _steepest(steps)


def _steepest(steps: list[tuple[list[str], float]]) -> list[Growth]:
    errors = [error for _, error in steps]
    # A real error is passed on. One that stands alone is that of a tensor which the file lays out in another way.
    errors = [min(error, 2 * max(errors[at + 1 :], default=error)) for at, error in enumerate(errors)]
    rises = [Growth(layers, max(errors[:at], default=0.0), errors[at]) for at, (layers, _) in enumerate(steps)]
    floor = _NEGLIGIBLE * max(errors, default=0.0)

    def ratio(rise: Growth) -> float:
        return rise.after / max(rise.before, floor, 1e-4)  # float32 resolves no smaller error

    notable = [rise for rise in rises if ratio(rise) >= _NOTABLE_GROWTH]
    return notable[:_MOST_NAMED] or [rise for rise in sorted(rises, key=ratio)[-1:] if ratio(rise) > 1]


def _float_steps(model: nn.Module, call: Arguments) -> list[tuple[list[str], _Sketch]]:
    """Each new tensor that a layer reads, and then the first output, with the layers that are first seen in it."""
    steps: list[tuple[list[str], _Sketch]] = []
    ran: list[str] = []  # and have not been seen yet
    origins = _Origins()

    def note(tensor: Tensor | None) -> None:
        sketch = _sketch(tensor) if tensor is not None and tensor.is_floating_point() else None
        if sketch and not any(
            own.elements == sketch.elements and own.direction.equal(sketch.direction) for _, own in steps
        ):
            behind = origins.of(tensor)
            steps.append(([name for name in ran if name in behind], sketch))
            ran[:] = [name for name in ran if name not in behind]

    def before(module: nn.Module, args: object, kwargs: object) -> None:
        note(next(iter(tensors_in((args, kwargs))), None))

    def after(name: str, module: nn.Module, args: object, result: object) -> None:
        ran.append(name)
        origins.add(result, {name})

    with ExitStack() as hooks, evaluating(model), origins:
        for name, module in model.named_modules():
            if any(each.dim() > 1 for each in module.parameters(recurse=False)) and (name or not module._modules):
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(partial(after, name or "the model")))
        note(next(iter(tensors_in(float_run(model)(call))), None))
    return steps


class _Origins(TorchFunctionMode):
    """Follows which layers each tensor was made from."""

    def __init__(self) -> None:
        super().__init__()
        self._layers = WeakIdKeyDictionary()

    def of(self, tensors: object) -> set[str]:
        return set().union(*(self._layers.get(each, ()) for each in tensors_in(tensors)))

    def add(self, tensors: object, layers: set[str]) -> None:
        for each in tensors_in(tensors):
            self._layers[each] = self.of(each) | layers

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.add(args[0] if func is Tensor.__setitem__ else result, self.of((args, kwargs)))
        return result


def _before_layers(graph: Any) -> set[str]:
    varying = {each.name for each in graph.input} - {each.name for each in graph.initializer}
    makers: dict[str, Any] = {}
    for node in graph.node:
        if not varying.isdisjoint(node.input) and "Sequence" not in node.op_type:
            varying.update(node.output)
            makers |= dict.fromkeys(node.output, node)
    found: set[str] = set()
    names = {node.input[0] for node in graph.node if _LAYER.search(node.op_type)}
    names |= {each.name for each in graph.output}  # a tool may have put a softmax after the scores
    for _ in range(_STEPS_BACK):
        found |= (names := names & makers.keys())
        names = {makers[name].input[0] for name in names if not _LAYER.search(makers[name].op_type)}
    return found


def _sketch(tensor: Tensor) -> _Sketch | None:
    if tensor.numel() < 2:
        return None
    values = torch.from_numpy(tensor.numpy(force=True).ravel()[_places(tensor.numel())].astype("float64"))
    values = values.nan_to_num(0, 0, 0)
    return _Sketch(tensor.numel(), nn.functional.normalize(values - values.mean(), dim=0))


@cache
def _places(count: int) -> Any:
    generator = torch.Generator().manual_seed(0)
    return (
        torch.randint(count, (_ELEMENTS,), generator=generator) if count > _ELEMENTS else torch.arange(count)
    ).numpy()
