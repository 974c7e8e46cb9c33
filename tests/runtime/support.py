"""Plans written by hand, and quantization written out in the plainest way, to compare with."""

import torch

import quant
from analyzer.capture.inputs import read_example, tensors_in


def everything(**settings):
    return {"skip": [], **settings}


def calibrated(model, example, recipe, batches=None):
    prepared = quant.prepare(model, quant.make_plan(model, example, recipe, "eager"), example)
    quant.calibrate(prepared, batches or [example])
    return prepared


def run(model, example):
    with torch.no_grad():
        return tensors_in(read_example(example)(model))[0]


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def symmetric(tensor, bits, axes=()):
    """`axes` are those that one scale spans; none means all."""
    scale = tensor.abs().amax(axes, keepdim=True) / (2 ** (bits - 1) - 1)
    return (tensor / scale).round() * scale


def affine(tensor, bits, axes=()):
    low, high = tensor.amin(axes, keepdim=True).clamp(max=0), tensor.amax(axes, keepdim=True).clamp(min=0)
    scale = (high - low) / (2**bits - 1)
    zero = (-low / scale).round()
    return (((tensor / scale).round() + zero).clamp(0, 2**bits - 1) - zero) * scale
