"""What one ONNX file computes: its inputs, their free axes, and its outputs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor, nn

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments, tensors_in
from analyzer.errors import suggest

from ...evaluation.outputs import Outputs, outputs_of
from ...execution.batches import without_cache
from .settings import EVERY_INPUT, DynamicAxes

SUBMODULE = "module:"  # before a name that an output of the model has too
_COLOURS = 3

Axes = dict[int, str | None]


@dataclass(frozen=True)
class Signature:
    function: Callable[[list[Tensor]], Outputs]
    inputs: dict[str, Tensor]  # the example
    declared: dict[str, Axes]  # these inputs have these free axes and no others
    lone_images: frozenset[str] = frozenset()  # inputs without a batch axis
    sums: Mapping[str, Sequence[str]] = field(default_factory=dict)  # an axis that is as long as these together

    def free_axes(self, name: str) -> list[int]:
        """Unless it is declared otherwise, an image keeps its size."""
        if name in self.declared:
            return list(self.declared[name])
        if not self.is_image(name):
            return list(range(self.inputs[name].dim()))
        return [] if name in self.lone_images else [0]

    def is_image(self, name: str) -> bool:
        return name in self.lone_images or self.inputs[name].dim() > 3


class Selection(nn.Module):
    """The model, with its outputs by name. A chosen name may also be a submodule's, whose result is then an output."""

    def __init__(self, model: nn.Module, chosen: Sequence[str] | None = None, stops_early: bool = False) -> None:
        """With `stops_early`, the run ends once the chosen submodules have been called as often as on the first run."""
        super().__init__()
        self.model, self.chosen, self.stops_early = model, chosen, stops_early
        self.calls = 0  # how many the first run made, if no output needs the rest of it

    def forward(self, *args: object, **kwargs: object) -> Outputs:
        modules = dict(self.model.named_modules(remove_duplicate=False))
        paths = [name.removeprefix(SUBMODULE) for name in self.chosen or ()]
        results: dict[str, list[object]] = {path: [] for path in paths if path and path in modules}
        own: Outputs = {}
        with ExitStack() as hooks, suppress(_Done):
            for name in results:
                hooks.enter_context(modules[name].register_forward_hook(partial(self._keep, results, name)))
            own = _named(self.model(*args, **kwargs))
        if self.chosen is None:
            return own
        outputs: Outputs = {}
        needs_own = False
        for name, path in zip(self.chosen, paths, strict=True):
            found = {key: each for key, each in own.items() if key == name or key.startswith(f"{name}.")}
            needs_own |= bool(found)
            if not found and (calls := results.get(path)):
                found = outputs_of({path: calls if len(calls) > 1 else calls[0]})
            if not found:
                raise QuantplanError(
                    f"The model has no output {name!r}, and no submodule of that name that runs."
                    f"{suggest(name, [*own, *modules])} Its outputs are {', '.join(list(own)[:8])}."
                )
            outputs |= found
        if not (self.calls or needs_own):
            self.calls = sum(map(len, results.values()))
        return outputs

    def _keep(self, results: dict[str, list[object]], name: str, module: nn.Module, args: object, made: object) -> None:
        tensors = [tensor.clone() for tensor in outputs_of(made).values()]  # the model may write to them
        results[name].append(tensors[0] if len(tensors) == 1 else tensors)
        if self.stops_early and sum(map(len, results.values())) == self.calls:
            raise _Done


class _Done(Exception):
    """Every chosen output is known."""


def _named(result: object) -> Outputs:
    is_one_image = isinstance(result, list) and len(result) == 1 and isinstance(result[0], Mapping)
    return outputs_of(result[0] if is_one_image else result)  # type: ignore[index]


def signature_of(
    model: nn.Module, call: Arguments, dynamic_axes: DynamicAxes | None = None, outputs: Sequence[str] | None = None
) -> Signature:
    """The model's own: the example's tensors in, and no cache out."""
    if outputs is not None and (isinstance(outputs, str) or not outputs):
        raise QuantplanError("`outputs` is a list with at least one name, such as ['logits'].")
    call = without_cache(model, call)
    selection = Selection(model, outputs and list(dict.fromkeys(outputs)), stops_early=True)

    def function(tensors: list[Tensor]) -> Outputs:
        given = iter(tensors)
        return call.map(lambda _: next(given))(selection)  # type: ignore[no-any-return]

    inputs = dict(call.named_tensors(model))
    return Signature(function, inputs, _declared(dynamic_axes or {}, inputs), _lone_images(call, inputs))


def _lone_images(call: Arguments, inputs: dict[str, Tensor]) -> frozenset[str]:
    """Colour images that come in a list, as detectors take them."""
    in_lists = tensors_in([each for each in (*call.args, *call.kwargs.values()) if isinstance(each, list | tuple)])
    images = {id(each) for each in in_lists if each.is_floating_point() and each.dim() == 3 and len(each) == _COLOURS}
    return frozenset(name for name, tensor in inputs.items() if id(tensor) in images)


def _declared(dynamic_axes: DynamicAxes, inputs: dict[str, Tensor]) -> dict[str, Axes]:
    declared: dict[str, Axes] = {}
    for name, given in dynamic_axes.items():
        axes: Axes = dict(given) if isinstance(given, Mapping) else dict.fromkeys(given)
        if name != EVERY_INPUT and name not in inputs:
            raise QuantplanError(f"The model has no input {name!r} to give dynamic axes.{suggest(name, inputs)}")
        rank = inputs[name].dim() if name in inputs else max(tensor.dim() for tensor in inputs.values())
        if wrong := [axis for axis in axes if not (isinstance(axis, int) and 0 <= axis < rank)]:
            owner = name if name in inputs else "The largest input"
            raise QuantplanError(f"{owner} has no axis {wrong[0]!r}. Give numbers from 0 to {rank - 1}.")
        if name in inputs:
            declared[name] = axes
        else:
            own = {key: {axis: axes[axis] for axis in axes if axis < each.dim()} for key, each in inputs.items()}
            declared = own | declared
    return declared
