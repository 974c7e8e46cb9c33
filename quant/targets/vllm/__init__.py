"""vLLM 0.35 on NVIDIA GPUs, serving a compressed-tensors folder."""

from .target import Vllm

__all__ = ["Vllm"]
