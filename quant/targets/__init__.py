"""One file for each runtime, with what it can run."""

from .llama_cpp import LlamaCpp
from .mlx import Mlx
from .onnx_target import OnnxTarget
from .onnxruntime import OnnxRuntime
from .qnn import Qnn
from .target import Target
from .tensorrt import TensorRt
from .vllm import Vllm, VllmOnly

TARGETS = {each.name: each() for each in (Target, OnnxRuntime, TensorRt, Qnn, Vllm, VllmOnly, LlamaCpp, Mlx)}


def onnx_target(name: str) -> OnnxTarget:
    """What an ONNX file is written for, if its plan has this target."""
    target = TARGETS[name]
    return target if isinstance(target, OnnxTarget) else OnnxRuntime()


__all__ = ["TARGETS", "Target", "onnx_target"]
