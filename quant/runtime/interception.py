"""Finds the plan's layers while the model runs.

A layer is recognised by its weight, wherever that is read and however it was sliced or transposed on the way.
So no module is replaced, and a parent that reads a child's weight is quantized like any other.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, Generic, TypeVar

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from analyzer.ir import ops

from ..transforms.sites import Forward, opened
from .attention import open_attention
from .places import CLAMPS, KEEP_GRID
from .quantization import PreparedLayer, Quantization, Tap
from .runners import runner_for

_ALIASES = {
    **dict.fromkeys(ops.names("float half bfloat16 double type cpu cuda"), "to"),
    "T": "numpy_T",
    "getitem": "index",
    "iadd": "add",
    "grouped_mm": "_grouped_mm",
}
_PRODUCTS = frozenset({*ops.PRODUCTS, "einsum"})
_ADDEND_FIRST = ops.names("addmm addmv baddbmm")
_READS_CONTENT = ops.names("numpy_T mT data")

Label = TypeVar("Label")


class Scoped(Forward):
    """A module's `forward`. The outermost one turns interception on, so nothing outlives a call."""

    def __init__(self, module: nn.Module, name: str, quantization: Quantization) -> None:
        super().__init__(module, vars(module).get("forward"))
        self.name, self.quantization = name, quantization

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        run = _RUN.get()
        if run is not None and run.quantization is self.quantization:
            return run.enter(self.name, self.__wrapped__, args, kwargs)
        run = _Run(self.quantization)
        token = _RUN.set(run)
        try:
            with run:
                return run.enter(self.name, self.__wrapped__, args, kwargs)
        finally:
            _RUN.reset(token)


class _Labels(Generic[Label]):
    """Notes on tensors, which do not keep them alive."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Tensor], Label]] = {}

    def get(self, tensor: Any) -> Label | None:
        known = self._known.get(id(tensor))
        return known[1] if known and known[0]() is tensor else None

    def set(self, tensor: Tensor, label: Label) -> None:
        self._known[id(tensor)] = weakref.ref(tensor), label

    def drop(self, tensor: Any) -> None:
        self._known.pop(id(tensor), None)


class _Run(TorchFunctionMode):
    def __init__(self, quantization: Quantization) -> None:
        super().__init__()
        self.quantization, self.runner = quantization, runner_for(quantization)
        self._frames: list[tuple[str, Counter[str]]] = []
        self._readers: dict[int, list[tuple[PreparedLayer, str]]] = defaultdict(list)
        for layer in quantization.layers.values():
            for name in layer.place.weights:
                self._readers[id(quantization.parameter_of(name))].append((layer, name))
        self._rounded: dict[tuple[str, str], Tensor] = {}
        self._weights: _Labels[list[PreparedLayer]] = _Labels()
        self._outputs: _Labels[Tap] = _Labels()  # tensors on an integer kernel's grid
        self._before_norm: _Labels[Tap] = _Labels()

    def enter(self, name: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._frames.append((name, Counter()))
        try:
            return forward(*args, **kwargs)
        finally:
            self._frames.pop()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op, in_place = _op_of(func)
        if not op:
            return func(*args, **kwargs)
        if func is functional.multi_head_attention_forward:
            with self:
                return opened(func)(*args, **kwargs)
        scope, counts = self._frames[-1]
        site = scope, op, counts[op]
        counts[op] += 1

        tensors = list(_tensors(args, kwargs))
        if stored := [each for each in tensors[in_place:] if id(each) in self._readers]:
            args, kwargs = _swapped(args, kwargs, {id(each): self._weight(each, op) for each in stored})
            tensors = list(_tensors(args, kwargs))
        if layers := [layer for each in tensors for layer in self._weights.get(each) or ()]:
            return self._with_weights(list(dict.fromkeys(layers)), op, tensors, func, args, kwargs)
        if site in self.quantization.sites:
            return self._product(self.quantization.sites[site], op, tensors, func, args, kwargs)
        if self.runner.sees_outputs and tensors:
            return self._between_kernels(op, in_place, tensors, func, args, kwargs)
        return func(*args, **kwargs)

    def _weight(self, parameter: Tensor, op: str) -> Tensor:
        """A tied parameter stands for the layer that reads it here, and so may be quantized in several ways."""
        scope = self._frames[-1][0]
        layer, name = max(
            self._readers[id(parameter)],
            key=lambda reader: (
                scope in reader[0].place.scopes,
                (reader[0].place.kind == "embedding") == op.startswith("embedding"),
            ),
        )
        if (layer.name, name) not in self._rounded:
            rounded = self.runner.weight(layer, name, parameter)
            self._rounded[layer.name, name] = rounded = rounded.view_as(rounded)  # a label of its own, if tied
            self._weights.set(rounded, [layer])
        return self._rounded[layer.name, name]

    def _with_weights(
        self, layers: list[PreparedLayer], op: str, tensors: list[Tensor], func: Any, args: Any, kwargs: Any
    ) -> Any:
        place = layers[-1].place
        operands = tensors[op in _ADDEND_FIRST :]
        data = next((each for each in operands if not self._weights.get(each)), operands[0])
        is_layer = op in place.ops or (op in _PRODUCTS and not place.computed)
        if not (is_layer and len(operands) > 1 and any(map(self._weights.get, operands))):
            result = func(*args, **kwargs)
            moves = op in ("cat", "stack") or (op in ops.MOVES and self._weights.get(tensors[0]))
            if moves or (place.computed and op not in ops.MOVES):
                for each in _tensors((result,), {}):
                    self._weights.set(each, layers)
            return result

        axis = place.channel_axis
        if op in _PRODUCTS and op not in ("einsum", "tensordot", "linear", "inner"):
            axis = -2 if data is operands[1] and data.dim() > 1 else -1
        elif op == "convolution":
            axis = data.dim() - operands[1].dim() + 1  # there may be no batch axis
        given = data
        if data.is_floating_point():
            # Weights that were joined for one product read one input, so one quantizer has to do.
            versions = [self.runner.activation(layer.input, data, axis) for layer in layers]
            given = next((each for each in versions if each is not data), data)
            args, kwargs = _swapped(args, kwargs, {id(data): given}, skip=op in _ADDEND_FIRST, once=True)
        result = self.runner.call(layers[-1], given, axis, func, args, kwargs)
        tap = self.quantization.outputs.get(f"{layers[-1].name}/output")
        if not (self.runner.sees_outputs and tap and tap.quantizer and len(layers) == 1):
            return result
        if self.quantization.results[tap.name].after_norm:
            self._before_norm.set(result, tap)
            return result
        return self._written(tap, result)

    def _product(self, names: list[str], op: str, tensors: list[Tensor], func: Any, args: Any, kwargs: Any) -> Any:
        pairs = [self.quantization.products[name] for name in names]
        if not any(tap.quantizer for pair in pairs for tap in pair):
            return func(*args, **kwargs)

        def quantized(taps: tuple[Tap, Tap], left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
            axis = -1 if op in ("linear", "inner", "einsum") or right.dim() == 1 else -2
            return self.runner.activation(taps[0], left, -1), self.runner.activation(taps[1], right, axis)

        if op == ops.ATTENTION:
            return open_attention(partial(quantized, pairs[0]), partial(quantized, pairs[1]), *args, **kwargs)
        first = int(op in _ADDEND_FIRST)
        changed = iter([*tensors[:first], *quantized(pairs[0], *tensors[first : first + 2]), *tensors[first + 2 :]])
        args, kwargs = _mapped(args, kwargs, lambda _: next(changed))
        return func(*args, **kwargs)

    def _between_kernels(
        self, op: str, in_place: bool, tensors: list[Tensor], func: Any, args: Any, kwargs: Any
    ) -> Any:
        """Follows the results of integer kernels as `find_results` does on the graph."""
        sources = [self._outputs.get(each) for each in tensors]
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        if op == "batch_norm" and (tap := self._before_norm.get(tensors[0])):
            return self._written(tap, result)
        if sources[0] and op in KEEP_GRID:
            return self._written(sources[0], result)
        if sources[0] and op in CLAMPS:
            self._outputs.set(result, sources[0])
        elif op == "add" and all(sources):
            self._outputs.drop(result)
            tap = self.quantization.sums.get(tuple(sorted(each.name for each in sources if each)))
            if tap and tap.quantizer:
                result = result.copy_(self._written(tap, result.clone())) if in_place else self._written(tap, result)
                self._outputs.set(result, tap)
        elif in_place:
            self._outputs.drop(result)
        return result

    def _written(self, tap: Tap, tensor: Tensor) -> Tensor:
        tensor = self.runner.output(tap, tensor)
        self._outputs.set(tensor, tap)
        return tensor


_RUN: ContextVar[_Run | None] = ContextVar("run", default=None)


@cache
def _op_of(func: Any) -> tuple[str, bool]:
    """The analyzer's name for a function, and whether it writes to its first operand. No name if it reads no data."""
    name = getattr(getattr(func, "overloadpacket", func), "_qualified_op_name", None) or getattr(func, "__name__", "")
    if name == "__get__":
        name = _ALIASES.get(name := getattr(func.__self__, "__name__", ""), name)
        return name if name in _READS_CONTENT else "", False
    name = name.removeprefix("aten::")
    is_operator = name.startswith("__")
    in_place = name in ("__setitem__", "__set__", "__iadd__", "__imul__") or (name.endswith("_") and not is_operator)
    name = name.strip("_") if is_operator else name.removesuffix("_")
    name = _ALIASES.get(name, name)
    return "" if ops.SHAPE_ONLY.get(name) == "self" and not in_place else ops.SPELLINGS.get(name, name), in_place


def _tensors(args: Any, kwargs: dict[str, Any]) -> Iterator[Tensor]:
    for arg in (*args, *kwargs.values()):
        if isinstance(arg, Tensor):
            yield arg
        elif isinstance(arg, list | tuple):
            yield from (each for each in arg if isinstance(each, Tensor))


def _mapped(args: Any, kwargs: dict[str, Any], change: Callable[[Tensor], Tensor]) -> tuple[Any, dict[str, Any]]:
    def mapped(arg: Any) -> Any:
        if type(arg) in (list, tuple):
            return type(arg)(change(each) if isinstance(each, Tensor) else each for each in arg)
        return change(arg) if isinstance(arg, Tensor) else arg

    return tuple(map(mapped, args)), {key: mapped(arg) for key, arg in kwargs.items()}


def _swapped(
    args: Any, kwargs: dict[str, Any], new: dict[int, Tensor], skip: int = 0, once: bool = False
) -> tuple[Any, dict[str, Any]]:
    rest, kwargs = _mapped(args[skip:], kwargs, lambda each: (new.pop if once else new.get)(id(each), each))
    return (*args[:skip], *rest), kwargs
