"""A folder in the compressed-tensors format, which vLLM and transformers load."""

from .writer import CompressedTensorsWriter

__all__ = ["CompressedTensorsWriter"]
