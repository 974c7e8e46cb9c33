"""Runs an ONNX file on ONNX Runtime's CPU provider, and asks the runtime what it made of the file."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from analyzer.capture.inputs import tensors_in

from ...extras import require
from ...files import PathLike
from ...outputs.scratch import scratch_folder
from .names import FILES, WEIGHTS_KEY

_INTEGER_KERNELS = {
    "QLinearConv", "ConvInteger", "QGemm", "QLinearMatMul", "MatMulInteger", "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul", "MatMulNBits", "Gather",
}  # fmt: skip
_PROFILED_RUNS = 5


class Session:
    """Is called as the model was, and returns a list of tensors. It uses as many threads as torch does."""

    def __init__(self, path: PathLike, **options: object) -> None:
        self.runtime = _open(path, options)
        self.shapes = {each.name: each.shape for each in self.runtime.get_inputs()}  # a free axis has a name
        self.outputs = [each.name for each in self.runtime.get_outputs()]

    def __call__(self, *args: object, **kwargs: Any) -> list[Tensor]:
        if not all(name in kwargs for name in self.shapes):
            kwargs = dict(zip(self.shapes, tensors_in((args, kwargs)), strict=True))
        return list(self.run(kwargs).values())

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """By name. Inputs that the file does not take are ignored."""
        results = self.runtime.run(None, {name: _array(inputs[name]) for name in self.shapes})
        return dict(zip(self.outputs, map(torch.from_numpy, results), strict=True))


def files_of(path: PathLike) -> list[Path]:
    """The ONNX files of a folder, or the file itself."""
    return [file for name in FILES if (file := Path(path, name)).exists()] if Path(path).is_dir() else [Path(path)]


def integer_layers(path: PathLike) -> set[str]:
    """The layers that this machine's runtime puts on integer kernels, read from the graphs that it optimized."""
    integer: dict[str, bool] = {}
    for file in files_of(path):
        with scratch_folder() as folder:
            optimized = str(Path(folder, "optimized.onnx"))
            metadata = _open(file, {"optimized_model_filepath": optimized}).get_modelmeta().custom_metadata_map
            nodes = require("onnx", "onnx").load(optimized, load_external_data=False).graph.node
        # The runtime adds to the name of a weight that it repacks.
        read = "\n".join(name for node in nodes if node.op_type in _INTEGER_KERNELS for name in node.input)
        for layer, names in json.loads(metadata.get(WEIGHTS_KEY, "{}")).items():
            integer[layer] = integer.get(layer, True) and all(name in read for name in names)
    return {layer for layer, is_integer in integer.items() if is_integer}


def time_by_operator(path: PathLike, call: Callable[[Session], object]) -> dict[str, float]:
    """Each operator's share of the file's time, the largest first."""
    with scratch_folder() as folder:
        session = Session(path, enable_profiling=True, profile_file_prefix=str(Path(folder, "profile")))
        for _ in range(_PROFILED_RUNS):
            call(session)
        events = json.loads(Path(session.runtime.end_profiling()).read_bytes())
    least: dict[tuple[str, str], float] = {}  # of each node's runs, as other processes only ever add to one
    for event in events:
        if event["cat"] == "Node" and "op_name" in event["args"]:
            node = event["args"]["op_name"], event["name"]
            least[node] = min(event["dur"], least.get(node, event["dur"]))
    times: Counter[str] = Counter()
    for (operator, _), duration in least.items():
        times[operator] += int(duration)
    return {operator: duration / (times.total() or 1) for operator, duration in times.most_common()}


def _open(path: PathLike, settings: Mapping[str, object]) -> Any:
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4  # errors are raised anyway
    # Idle threads would spin, and be counted in the time of whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    for name, value in settings.items():
        setattr(options, name, value)
    return runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def _array(tensor: Tensor) -> Any:
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)
