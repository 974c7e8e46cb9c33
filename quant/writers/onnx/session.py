"""Runs an ONNX file on ONNX Runtime, and asks the runtime what it made of the file."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from analyzer import QuantplanError
from analyzer.capture.inputs import tensors_in

from ...extras import require
from ...files import PathLike
from ...outputs.scratch import scratch_folder
from .names import FILES, LIMITS_KEY, SETTINGS_KEY, WEIGHTS_KEY
from .settings import Settings

_INTEGER_KERNELS = {
    "QLinearConv", "ConvInteger", "QGemm", "QLinearMatMul", "MatMulInteger", "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul", "MatMulNBits", "Gather",
}  # fmt: skip
_TYPES = {"float": torch.float32, "double": torch.float64}  # the others have torch's names
_PROFILED_RUNS = 5


class Session:
    """Is called as the model was, and returns a list of tensors. It uses as many threads as torch does."""

    def __init__(self, path: PathLike, **options: object) -> None:
        self.path = Path(path)
        self.runtime = self._open(session_options(**options))
        self.metadata: dict[str, str] = self.runtime.get_modelmeta().custom_metadata_map
        self.settings = Settings.parse(self.metadata.get(SETTINGS_KEY, "{}"))
        if self.settings.is_for_an_accelerator:
            # The CPU's integer kernels saturate on such weights. In float, each pair does just what it says.
            unfused = session_options(**options)
            unfused.add_session_config_entry("session.disable_quant_qdq", "1")
            self.runtime = self._open(unfused)
        self.shapes = {each.name: each.shape for each in self.runtime.get_inputs()}  # a free axis has a name
        self.outputs = [each.name for each in self.runtime.get_outputs()]
        self._types = {each.name: each.type.removeprefix("tensor(")[:-1] for each in self.runtime.get_inputs()}

    @property
    def is_ours(self) -> bool:
        return SETTINGS_KEY in self.metadata

    @property
    def limits(self) -> str:
        """What its inputs must meet, or it refuses them."""
        return self.metadata.get(LIMITS_KEY, "")

    def __call__(self, *args: object, **kwargs: Any) -> list[Tensor]:
        if not all(name in kwargs for name in self.shapes):
            kwargs = dict(zip(self.shapes, tensors_in((args, kwargs)), strict=True))
        return list(self.run(kwargs).values())

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """By name. Inputs that the file does not take are ignored."""
        if missing := [name for name in self.shapes if name not in inputs]:
            raise QuantplanError(
                f"{self.path} takes {', '.join(missing[:3])}, which the model does not. Give a file made from it."
            )
        results = self._results({name: self._array(name, inputs[name]) for name in self.shapes})
        return dict(zip(self.outputs, map(torch.as_tensor, results), strict=True))

    def _results(self, arrays: dict[str, Any]) -> list[Any]:
        return self.runtime.run(None, arrays)  # type: ignore[no-any-return]

    def _open(self, options: Any) -> Any:
        return on_the_cpu(str(self.path), options)

    def _array(self, name: str, tensor: Tensor) -> Any:
        return tensor.to(_TYPES.get(self._types[name]) or getattr(torch, self._types[name])).numpy(force=True)


def session_options(**settings: object) -> Any:
    options = require("onnxruntime", "onnx").SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4  # errors are raised anyway
    # Idle threads would spin, and be counted in the time of whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    for name, value in settings.items():
        setattr(options, name, value)
    return options


def on_the_cpu(model: str | bytes, options: Any) -> Any:
    return require("onnxruntime", "onnx").InferenceSession(model, options, providers=["CPUExecutionProvider"])


def files_of(path: PathLike) -> list[Path]:
    """The ONNX files of a folder, or the file itself."""
    return [file for name in FILES if (file := Path(path, name)).exists()] if Path(path).is_dir() else [Path(path)]


def size_of(path: PathLike) -> int:
    """With the weights that a large model keeps beside it."""
    files = [Path(f"{file}{ending}") for file in files_of(path) for ending in ("", ".data", "_data")]
    return sum(file.stat().st_size for file in files if file.exists())


def outline_of(file: PathLike) -> Any:
    """Without the weights that lie beside it."""
    return require("onnx", "onnx").load(file, format="protobuf", load_external_data=False)


def planned_layers(path: PathLike) -> dict[str, bool]:
    """The layers that one of our files quantizes, and whether each is on an integer kernel.

    The CPU provider tells that by the graph that it has optimized. An accelerator goes by the pairs in the file.
    """
    integer: dict[str, bool] = {}
    for file in files_of(path):
        with scratch_folder() as folder:
            session = Session(file, optimized_model_filepath=str(optimized := folder / "optimized.onnx"))
            is_unfused = session.settings.is_for_an_accelerator
            nodes = outline_of(file if is_unfused else optimized).graph.node
        kernels = {"DequantizeLinear"} if is_unfused else _INTEGER_KERNELS
        # The runtime adds to the name of a weight that it repacks.
        read = "\n".join(name for node in nodes if node.op_type in kernels for name in node.input)
        for layer, names in json.loads(session.metadata.get(WEIGHTS_KEY, "{}")).items():
            integer[layer] = integer.get(layer, True) and all(name in read for name in names)
    return integer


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
