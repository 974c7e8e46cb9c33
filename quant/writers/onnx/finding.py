"""Runs a model and its ONNX graph as if every selection by a mask had found no more than so many things."""

from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from analyzer.errors import raise_if_out_of_memory

from .axes import Function, attempt
from .marks import mark_index
from .session import on_the_cpu, session_options

_SELECTIONS = (torch.ops.aten.nonzero.default, torch.ops.aten.index.Tensor, torch.ops.aten.masked_select.default)

Results = tuple[Tensor, ...] | None  # None if the run failed


def finding(most: int, model: Function, exported: ir.Model, inputs: list[Tensor]) -> tuple[Results, Results]:
    """The model's results, and the graph's. That is run as ONNX, whose operators take empty tensors more gladly."""
    with _Finding(most):
        expected = attempt(model, inputs)
    feed = {value.name: tensor.numpy() for value, tensor in zip(exported.graph.inputs, inputs, strict=True)}
    try:
        found = on_the_cpu(_cut_short(exported, most).SerializeToString(), session_options()).run(None, feed)
    except Exception as error:  # the runtime's own errors have no common base
        raise_if_out_of_memory(error)
        return expected, None
    return expected, tuple(map(torch.as_tensor, found))


class _Finding(TorchDispatchMode):
    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SELECTIONS:
            *others, masks = args
            args = *others, list(map(self._first, masks)) if isinstance(masks, list | tuple) else self._first(masks)
        return func(*args, **kwargs or {})

    def _first(self, mask: Tensor | None) -> Tensor | None:
        if mask is None or mask.dtype != torch.bool:
            return mask
        return mask & (mask.flatten().cumsum(0) <= self._most).view(mask.shape)


def _cut_short(exported: ir.Model, most: int) -> onnx.ModelProto:
    """In float. The runtime sorts the nodes itself."""
    model: onnx.ModelProto = ir.to_proto(exported)
    ends = {"start#": [0], "end#": [most], "axis#": [1]}
    model.graph.initializer.extend(
        onnx.helper.make_tensor(name, onnx.TensorProto.INT64, [1], ends[name]) for name in ends
    )
    for node, own in zip(list(model.graph.node), exported.graph, strict=True):
        if mark_index(own) is not None:
            node.op_type = "Identity"
            node.ClearField("attribute")
        elif node.op_type == "NonZero":
            name, node.output[0] = node.output[0], f"{node.output[0]}#all"
            model.graph.node.append(onnx.helper.make_node("Slice", [node.output[0], *ends], [name]))
    return model
