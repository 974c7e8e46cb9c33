"""llm-compressor's recipes, and the `quantization_config` of the compressed-tensors checkpoints that it saves."""

from .reader import recognises, replay
from .writer import adapt, write

FORMATS = ("yaml", "json")

__all__ = ["FORMATS", "adapt", "recognises", "replay", "write"]
