"""One small language model, and how to write it in each format."""

import torch

import quant
from tests import llama_cpp

FORMATS = {"quantplan": "out", "onnx": "out.onnx", "gguf": "out.gguf", "compressed-tensors": "out"}


def language_model():
    """No two of its norms are alike, as in a trained model."""
    model, _ = llama_cpp.build("llama", tie_word_embeddings=False)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data.uniform_(0.5, 1.5)
    return model


def windows(count=15, length=16):
    return [{"input_ids": torch.randint(256, (1, length))} for _ in range(count)]


def options_for(format, model, folder):
    base = llama_cpp.write_base(folder / "base.gguf", model, "llama") if format == "gguf" else None
    return {"output": folder / FORMATS[format], "format": format, "base": base, "cache": False}


def written_as(format, model, batches, folder, **options):
    return quant.quantize(model, batches, **options_for(format, model, folder) | options)
