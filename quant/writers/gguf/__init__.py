"""GGUF files for llama.cpp: a base file's metadata and small tensors, with our codes in place of its matrices."""

from ...extras import require

require("gguf", "gguf")

from .writer import GgufWriter  # noqa: E402

__all__ = ["GgufWriter"]
