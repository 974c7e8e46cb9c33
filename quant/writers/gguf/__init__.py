"""GGUF files for llama.cpp: a base file's metadata and small tensors, with our codes in place of its matrices."""

from .writer import GgufWriter

__all__ = ["GgufWriter"]
