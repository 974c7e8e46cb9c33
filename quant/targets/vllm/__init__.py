"""vLLM 0.36 on NVIDIA GPUs, serving a compressed-tensors folder."""

from .target import Vllm, VllmOnly

__all__ = ["Vllm", "VllmOnly"]
