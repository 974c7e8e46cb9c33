"""Respellings that change no result, and that a runtime takes better."""

import numpy as np
import onnx_ir as ir

from ..editor import GraphEditor, constant_of


def sum_before_norms(graph: ir.Graph) -> None:
    for node in graph:
        # The runtime fuses Add with LayerNormalization into a kernel that is several times slower than the two.
        if node.op_type == "Add" and any(reader.op_type == "LayerNormalization" for reader in node.successors()):
            node.op_type = "Sum"


def pool_globally(graph: ir.Graph) -> None:
    """The exporter writes a global pool as a mean, which the runtime runs only in float, and in torch's layout."""
    for node in graph:
        if node.op_type == "ReduceMean" and len(node.inputs) == 2:
            keeps_axes = node.attributes.get_int("keepdims") != 0
            axes, shape = constant_of(node.inputs[1]), node.outputs[0].shape
            if keeps_axes and axes is not None and shape is not None and len(shape) == 4 and sorted(axes % 4) == [2, 3]:
                pool = ir.node("GlobalAveragePool", node.inputs[:1])
                ir.convenience.replace_nodes_and_values(graph, node, [node], [pool], node.outputs, pool.outputs)


def reshape_whole_gathers(graph: ir.Graph) -> None:
    """The exporter spells a change of strides as a gather of every element, on which Qualcomm's back end aborts."""
    for node in graph:
        shape = node.inputs[0].shape if node.op_type == "Gather" and node.inputs[0] else None
        indices = constant_of(node.inputs[1]) if shape is not None and len(shape) == 1 else None
        if shape and indices is not None and indices.ndim and indices.size == shape[0] and _are_in_order(indices):
            node.op_type = "Reshape"
            node.attributes.clear()
            node.replace_input_with(1, GraphEditor(graph, f"{node.name}.").constant(indices.shape))


def _are_in_order(indices: np.ndarray) -> bool:
    return np.array_equal(indices.ravel(), np.arange(indices.size))
