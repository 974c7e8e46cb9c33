"""A small model for each format, and how to write it."""

import torch
from torch import nn

import quant
from tests import llama_cpp, zoo

FORMATS = {"quantplan": "out", "onnx": "out.onnx", "gguf": "out.gguf", "compressed-tensors": "out", "mlx": "out"}


def language_model():
    """No two of its norms are alike, as in a trained model."""
    model, _ = llama_cpp.build("llama", tie_word_embeddings=False)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data.uniform_(0.5, 1.5)
    return model


def windows(count=15, length=16):
    return [{"input_ids": torch.randint(256, (1, length))} for _ in range(count)]


def model_for(format):
    """torch takes long to export even a small language model."""
    if format != "onnx":
        return language_model()
    layers = [nn.Linear(64, 64) for _ in range(6)]
    model = zoo.Lambda(forward, body=nn.Sequential(*layers), norm=nn.LayerNorm(64), head=nn.Linear(64, 10))
    model.norm.weight.data.uniform_(0.5, 1.5)
    return model.eval()


def forward(self, x):
    return {"logits": self.head(self.norm(self.body(x)))}


def data_for(format):
    return list(torch.randn(9, 8, 64)) if format == "onnx" else windows()


def options_for(format, model, folder):
    base = llama_cpp.write_base(folder / "base.gguf", model, "llama") if format == "gguf" else None
    return {"output": folder / FORMATS[format], "format": format, "base": base, "cache": False}


def written_as(format, model, batches, folder, **options):
    return quant.quantize(model, batches, **options_for(format, model, folder) | options)
