"""Runs a file on Qualcomm's back end, in a process of its own: that library aborts on some graphs.

python npu_worker.py FILE CHIP

It first writes a line of JSON on where the operators run. Then it answers each set of inputs with the outputs. Both are
safetensors, after a line with their length.
"""

import json
import os
import sys
from typing import IO, Any

import numpy as np
from safetensors.numpy import load, save


def send(stream: IO[bytes], arrays: dict[str, Any]) -> None:
    data = save({name: np.asarray(array, order="C") for name, array in arrays.items()})
    stream.write(b"%d\n%b" % (len(data), data))
    stream.flush()


def receive(stream: IO[bytes]) -> dict[str, Any] | None:
    return load(stream.read(int(length))) if (length := stream.readline()) else None


def main(path: str, chip: str) -> None:
    out = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing which the library prints gets among the results
    import onnxruntime as runtime
    import onnxruntime_qnn as plugin

    runtime.register_execution_provider_library(plugin.EP_NAME, plugin.get_library_path())
    devices = [each for each in runtime.get_ep_devices() if each.ep_name == plugin.EP_NAME]
    settings = {"backend_path": plugin.get_qnn_htp_path(), "offload_graph_io_quantization": "0", "soc_model": chip}
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_provider_for_devices(devices, settings)
    session = runtime.InferenceSession(path, options, enable_fallback=False)
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name != plugin.EP_NAME]
    found = {
        "fallbacks": [node.op_type for part in parts for node in part.get_nodes()],
        "is_emulated": all(each.device.type.name != "NPU" for each in devices),
    }
    out.write(json.dumps(found).encode() + b"\n")
    out.flush()
    names = [each.name for each in session.get_outputs()]
    while inputs := receive(sys.stdin.buffer):
        send(out, dict(zip(names, session.run(None, inputs), strict=True)))


if __name__ == "__main__":
    main(*sys.argv[1:])
