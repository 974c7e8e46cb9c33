"""Runs an ONNX file on ONNX Runtime's CPU provider."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from analyzer.capture.inputs import tensors_in

from ..extras import require
from ..files import PathLike

_INTEGER_KERNELS = {
    "QLinearConv", "ConvInteger", "QGemm", "QLinearMatMul", "MatMulInteger", "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul", "MatMulNBits", "Gather",
}  # fmt: skip


class Session:
    """Is called as the model was, and returns a list of tensors. It uses as many threads as torch does."""

    def __init__(self, path: PathLike) -> None:
        self._session = _open(path)
        self._names = [each.name for each in self._session.get_inputs()]

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        named = all(name in kwargs for name in self._names)
        tensors = [kwargs[name] for name in self._names] if named else tensors_in((args, kwargs))
        feed = {name: _array(tensor) for name, tensor in zip(self._names, tensors, strict=True)}
        return [torch.from_numpy(each) for each in self._session.run(None, feed)]


def integer_layers(path: PathLike) -> set[str]:
    """The layers that this machine's runtime puts on integer kernels, read from the graph that it optimized."""
    from .lowering import WEIGHTS_KEY

    with tempfile.TemporaryDirectory() as folder:
        optimized = Path(folder, "optimized.onnx")
        weights = json.loads(_open(path, optimized).get_modelmeta().custom_metadata_map[WEIGHTS_KEY])
        nodes = require("onnx", "onnx").load(optimized, load_external_data=False).graph.node
    # The runtime adds to the name of a weight that it repacks.
    read = "\n".join(name for node in nodes if node.op_type in _INTEGER_KERNELS for name in node.input)
    return {layer for layer, names in weights.items() if all(name in read for name in names)}


def _open(path: PathLike, optimized: Path | None = None) -> Any:
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    # Idle threads would spin, and be counted in the time of whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if optimized:
        options.optimized_model_filepath = str(optimized)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    return runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def _array(tensor: Tensor) -> Any:
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)
