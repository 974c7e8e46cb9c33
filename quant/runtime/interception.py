"""Finds the plan's layers while the model runs.

A layer is recognised by its weight, wherever that is read and however it was sliced or transposed on the way.
So no module is replaced, and a parent that reads a child's weight is quantized like any other.
"""

import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from analyzer.ir import ops

from ..execution.interceptor import Call, Interceptor, Op, tensors_among
from ..execution.weight_store import holder_of
from .attention import open_attention, with_keys_and_values
from .integer_outputs import after_layer, between_layers
from .labels import Labels
from .quantization import PreparedLayer, Quantization, Tap
from .runners import Float, runner_for

PRODUCTS = frozenset({*ops.PRODUCTS, "einsum", ops.ATTENTION})

_ADDEND_FIRST = ops.names("addmm addmv baddbmm")
_JOINS = ops.names("cat stack")
_SAME_MEMORY = ops.names("data detach")

Reader = tuple[PreparedLayer, str]  # a layer, and its name for a weight


@dataclass
class Frame:
    """One call of a module's forward, or of another method from outside."""

    module: str
    is_forward: bool = True
    has_sites: bool = True  # false if the plan never saw this code
    counts: Counter[str] = field(default_factory=Counter)  # of the ops so far
    used_own_weight: bool = False


class Interception(Interceptor):
    """One call of a prepared model, or of a part of it."""

    def __init__(self, quantization: Quantization) -> None:
        super().__init__()
        self.quantization, self.runner = quantization, runner_for(quantization)
        self.frames = [Frame("", is_forward=False, has_sites=False)]
        self.is_training = torch.is_grad_enabled()
        self._rounded: dict[tuple[str, str, int], Tensor] = {}
        self._readers: dict[int, list[Reader]] = {}
        self._noticed: list[Tensor] = []  # so that no id is used again
        self._aliases: Labels[Tensor] = Labels()
        self.notice(quantization.model, "")

    def notice(self, module: nn.Module, path: str) -> None:
        """Learns which tensors are the weights now, in the model or in a replica of a part of it."""
        quantization, prefix = self.quantization, f"{path}." if path else ""
        for layer in quantization.layers.values():
            for name in layer.place.weights:
                if module is quantization.model:
                    weight = quantization.parameter_of(name)
                elif name.startswith(prefix):
                    weight = getattr(*holder_of(module, name.removeprefix(prefix)))
                else:
                    continue
                if (layer, name) not in (readers := self._readers.setdefault(id(weight), [])):
                    readers.append((layer, name))
                    self._noticed.append(weight)

    @contextmanager
    def inside(self, frame: Frame) -> Iterator[None]:
        self.frames.append(frame)
        try:
            yield
        finally:
            self.frames.pop()
            if not self.frames[-1].is_forward:
                self._rounded.clear()  # between two calls of forward, a method may train the weights
        layer = self.quantization.layers.get(frame.module)
        if frame.is_forward and layer and layer.weights and not frame.used_own_weight and layer.place.is_own:
            warnings.warn(
                f"{frame.module or 'The model'} ran without its planned weight, so it may have used a float copy. "
                "If it caches its weight, clear that cache.",
                stacklevel=2,
            )

    def opens(self, composite: str) -> bool:
        return composite == "multi_head_attention_forward"

    def intercept(self, op: Op, call: Call) -> Any:
        frame = self.frames[-1]
        site = frame.module, op.name, frame.counts[op.name]
        frame.counts[op.name] += 1

        tensors = call.tensors
        written = len(list(tensors_among(*call.args[:1]))) if op.in_place else 0
        stored = {
            position: weight
            for position, each in enumerate(tensors)
            if position >= written and (weight := self._stored(each)) is not None
        }
        if stored and op.name in _SAME_MEMORY:  # a write through the result must reach the weight itself
            self._aliases.set(result := call(), stored[0])
            return result
        rounded = {position: self._weight(weight, op.name) for position, weight in stored.items()}
        if rounded := {position: weight for position, weight in rounded.items() if weight is not None}:
            call = call.replacing(rounded)
            tensors = call.tensors
        if layers := [layer for each in tensors for layer in self.quantization.from_weights.get(each) or ()]:
            return self._with_weights(list(dict.fromkeys(layers)), op.name, call)
        if frame.has_sites and site in self.quantization.sites:
            return self._product(self.quantization.sites[site], op.name, call)
        if op.name == "add":
            self.runner.before_add(call)
        return between_layers(self.runner, op, call) if self.runner.sees_outputs else call()

    def _stored(self, tensor: Tensor) -> Tensor | None:
        """The planned weight that a tensor is, if it is one."""
        if id(tensor) not in self._readers and isinstance(tensor, nn.Parameter) and tensor.dim() > 1:
            self.notice(self.quantization.model, "")  # it may have been loaded on demand
            self._readers.setdefault(id(tensor), [])
            self._noticed.append(tensor)
        return tensor if self._readers.get(id(tensor)) else self._aliases.get(tensor)

    def _weight(self, parameter: Tensor, op: str) -> Tensor | None:
        """A tied parameter stands for the layer that reads it here, and so may be quantized in several ways."""
        frame = self.frames[-1]

        def fit(reader: Reader) -> tuple[bool, bool]:
            place = reader[0].place
            return frame.module in place.scopes, (place.kind == "embedding") == op.startswith("embedding")

        layer, name = max(self._readers[id(parameter)], key=fit)
        computes = op in ops.MOVES or op in _JOINS or op in PRODUCTS or op in layer.place.ops or layer.place.computed
        if not (frame.is_forward or computes):
            return None  # such a method may be saving or training the weight
        key = layer.name, name, id(parameter)
        if key not in self._rounded or not frame.is_forward:
            given = self.runner.weight(layer, name, parameter)
            rounded = given.view_as(given)  # a label of its own, if tied
            self.quantization.from_weights.set(rounded, [layer])
            if given is parameter and isinstance(self.runner, Float):
                return rounded  # if it were kept, so would be the weights of a block that has been emptied
            self._rounded[key] = rounded
        return self._rounded[key]

    def _with_weights(self, layers: list[PreparedLayer], op: str, call: Call) -> Any:
        place, tensors, from_weights = layers[-1].place, call.tensors, self.quantization.from_weights
        first = 1 if op in _ADDEND_FIRST else 0
        operands = tensors[first:]
        is_layer = op in place.ops or (op in PRODUCTS and op != ops.ATTENTION and not place.computed)
        if not (is_layer and len(operands) > 1 and any(map(from_weights.get, operands))):
            result = call()
            is_moved = op in _JOINS or (op in ops.MOVES and from_weights.get(tensors[0]))
            if is_moved or (place.computed and op not in ops.MOVES):
                for each in tensors_among(result):
                    from_weights.set(each, layers)
            return result

        self._check_recomputation(layers[-1].name, any(layer.weights or layer.input.quantizer for layer in layers))
        self.frames[-1].used_own_weight |= any(layer.name == self.frames[-1].module for layer in layers)
        position = next((index for index, each in enumerate(operands) if not from_weights.get(each)), 0)
        data = operands[position]
        axis = _channel_axis(op, operands, position, place.channel_axis)
        if data.is_floating_point():
            # Weights that were joined for one product read one input, so one quantizer has to do.
            versions = [self.runner.activation(layer.input, data, axis) for layer in layers]
            data = next((each for each in versions if each is not data), data)
            call = call.replacing({first + position: data})
        result = self.runner.call(layers[-1], data, axis, call)
        return after_layer(self.runner, layers[0], result) if self.runner.sees_outputs and len(layers) == 1 else result

    def _product(self, names: list[str], op: str, call: Call) -> Any:
        pairs = [self.quantization.products[name] for name in names]
        if not any(tap.quantizer for pair in pairs for tap in pair):
            return self.runner.product(call)
        self._check_recomputation(names[0], True)

        def quantized(taps: tuple[Tap, Tap], left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
            axis = -1 if op in ("linear", "inner", "einsum") or right.dim() == 1 else -2
            return self.runner.activation(taps[0], left, -1), self.runner.activation(taps[1], right, axis)

        if op == ops.ATTENTION and not any(left.quantizer for left, _ in pairs):  # as for a KV cache
            return self.runner.product(
                with_keys_and_values(call, *(partial(self.runner.activation, right) for _, right in pairs))
            )
        if op == ops.ATTENTION:
            return open_attention(partial(quantized, pairs[0]), partial(quantized, pairs[1]), *call.args, **call.kwargs)
        first = 1 if op in _ADDEND_FIRST else 0
        return call.replacing(dict(enumerate(quantized(pairs[0], *call.tensors[first : first + 2]), first)))()

    def _check_recomputation(self, name: str, is_quantized: bool) -> None:
        if self.is_training and is_quantized and _is_in_checkpointed_function():
            warnings.warn(
                f"Gradient checkpointing will compute {name or 'the model'} again in float, so its gradients are "
                "wrong. Give `checkpoint` a module or one of its methods, not a lambda or a plain function.",
                stacklevel=2,
            )


def _channel_axis(op: str, operands: list[Tensor], position: int, usual: int) -> int:
    data = operands[position]
    if op == "convolution":
        return data.dim() - operands[1].dim() + 1  # there may be no batch axis
    if op in ops.PRODUCTS and op not in ("tensordot", "linear", "inner"):
        return -2 if position == 1 and data.dim() > 1 else -1
    return usual


def _is_in_checkpointed_function() -> bool:
    """Whether torch's checkpointing is nearer on the stack than any method that would start a run of its own."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") != f"{__package__}.scopes":
        if frame.f_globals is vars(torch.utils.checkpoint):
            return True
        frame = frame.f_back
    return False
