"""Respellings that change no result, and that ONNX Runtime runs faster. Beside integer kernels they count."""

import numpy as np
import onnx_ir as ir

from .editor import constant_of, replace


def respell(graph: ir.Graph) -> None:
    for node in graph:
        # The runtime fuses Add with LayerNormalization into a kernel that is several times slower than the two.
        if node.op_type == "Add" and any(reader.op_type == "LayerNormalization" for reader in node.successors()):
            node.op_type = "Sum"
        elif node.op_type == "Where" and (shares := node.inputs[2]) and _guards_in_vain(node, shares):
            replace(node.outputs[0], shares)


def pool_globally(graph: ir.Graph) -> None:
    """The exporter writes a global pool as a mean, which the runtime runs only in float, and in torch's layout."""
    for node in graph:
        if node.op_type == "ReduceMean" and len(node.inputs) == 2:
            keeps_axes = node.attributes.get_int("keepdims") != 0
            axes, shape = constant_of(node.inputs[1]), node.outputs[0].shape
            if keeps_axes and axes is not None and shape is not None and len(shape) == 4 and sorted(axes % 4) == [2, 3]:
                pool = ir.node("GlobalAveragePool", node.inputs[:1])
                ir.convenience.replace_nodes_and_values(graph, node, [node], [pool], node.outputs, pool.outputs)


def _guards_in_vain(node: ir.Node, shares: ir.Value) -> bool:
    """The exporter clears NaN from attention's softmax, for rows that are all masked. A finite mask gives none."""
    if _operands(node.inputs[0], "IsNaN") != [shares]:
        return False
    masks = [each for logits in _operands(shares, "Softmax") for each in _operands(logits, "Add")[1:]]
    fills = [constant_of(each) for mask in masks for each in _operands(mask, "Where")[1:]]
    return bool(fills) and all(fill is not None and np.isfinite(fill).all() for fill in fills)


def _operands(value: ir.Value | None, op: str) -> list[ir.Value | None]:
    """Those of the node that made the value, if it is such an op."""
    node = value.producer() if value is not None else None
    return list(node.inputs) if node is not None and node.op_type == op else []
