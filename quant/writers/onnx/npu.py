"""Runs a file on Qualcomm's back end, through the optional onnxruntime-qnn. Without an NPU, that is an emulation."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from ...extras import require
from .session import Session


def is_installed() -> bool:
    return find_spec("onnxruntime_qnn") is not None


class NpuSession(Session):
    """What the back end cannot take runs on the CPU provider, and `fallbacks` tells of that."""

    @property
    def description(self) -> str:
        how = "emulated on this CPU" if self.is_emulated else "on the NPU"
        return f"Qualcomm's back end (onnxruntime-qnn {version('onnxruntime-qnn')}, {how})"

    @property
    def is_emulated(self) -> bool:
        return all(each.device.type.name != "NPU" for each in _devices())

    def fallbacks(self) -> Counter[str]:
        parts = self.runtime.get_provider_graph_assignment_info()
        return Counter(node.op_type for part in parts if part.ep_name.startswith("CPU") for node in part.get_nodes())

    def _open(self, options: Any) -> Any:
        backend = require("onnxruntime_qnn", "qnn").get_qnn_htp_path()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        with _muted():
            options.add_provider_for_devices(
                _devices(), {"backend_path": backend, "offload_graph_io_quantization": "0"}
            )
            return require("onnxruntime", "onnx").InferenceSession(str(self.path), options, enable_fallback=False)


@cache
def _devices() -> list[Any]:
    runtime, plugin = require("onnxruntime", "onnx"), require("onnxruntime_qnn", "qnn")
    if all(each.ep_name != plugin.EP_NAME for each in runtime.get_ep_devices()):  # the user's program may have
        runtime.register_execution_provider_library(plugin.EP_NAME, plugin.get_library_path())
    return [each for each in runtime.get_ep_devices() if each.ep_name == plugin.EP_NAME]


@contextmanager
def _muted() -> Iterator[None]:
    """The library prints its configuration as it loads."""
    sys.stdout.flush()
    kept = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
