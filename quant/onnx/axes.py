"""Which sizes an exported file's inputs may have."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

LIMITS_KEY = "quantplan.limits"

_LEAST_TRACED = 2  # torch assumes this much of most axes, and the graph holds for 1 all the same


def describe_axes(model: ir.Model, ranges: Mapping[Any, Any]) -> None:
    """Names the free axes, fixes those that the model's code fixed, and notes the limits of the rest.

    `ranges` has the sizes for which the code takes the example's path. torch's own file says nothing of them.
    """
    graph, known = model.graph, {str(symbol): each for symbol, each in ranges.items()}
    sizes: dict[str, str | int] = {symbol: int(each.lower) for symbol, each in known.items() if each.is_singleton()}
    limits = []
    for value in graph.inputs:
        for axis, size in enumerate(value.shape or ()):
            if str(size).isdigit():  # torch 2.6 spells a fixed size as a symbol
                sizes[str(size)] = int(str(size))
            elif isinstance(size, ir.SymbolicDim) and size.value and size.value not in sizes:
                word = ("batch", "sequence", "width")[axis]
                # Only axes that the exporter proved equal share a name.
                sizes[size.value] = name = f"{value.name}_{word}" if word in sizes.values() else word
                if each := known.get(size.value):
                    limits += [f"{name} >= {each.lower}"] * bool(each.lower > _LEAST_TRACED)
                    limits += [f"{name} <= {each.upper}"] * bool(each.upper.is_Integer)
    for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape(
                [size if isinstance(size, int) else sizes.get(str(size), size) for size in value.shape]
            )
    if any(node.op_type in ("LSTM", "GRU", "RNN") for node in graph):
        # The exporter gives their results the example's length. The runtime can work the shapes out itself.
        for value in (output for node in graph for output in node.outputs):
            value.shape = value.shape and ir.Shape([None if isinstance(size, int) else size for size in value.shape])
    if limits:
        model.metadata_props[LIMITS_KEY] = " and ".join(limits)
