"""One file for each runtime, with what it can run. No module outside this package tests for a runtime's name."""

from .llama_cpp import LlamaCpp
from .mlx import Mlx
from .onnxruntime import OnnxRuntime
from .target import Target
from .vllm import Vllm, VllmOnly

TARGETS = {target.name: target for target in (Target(), OnnxRuntime(), Vllm(), VllmOnly(), LlamaCpp(), Mlx())}

__all__ = ["TARGETS", "Target"]
