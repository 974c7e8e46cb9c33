"""Models with a known weak spot, and ways to judge a plan that do not go through the tuner."""

import torch
from torch import nn

import quant


def chain():
    """Five equal layers. Layer `4` has huge weights on dead inputs, so few bits erase its others."""
    torch.manual_seed(0)
    layers = [nn.Linear(32, 32) for _ in range(5)]
    with torch.no_grad():
        for layer in layers:
            nn.init.orthogonal_(layer.weight, 1.4)
        layers[1].bias[:4] = -100
        layers[2].weight[:, :4] = 6
    model = nn.Sequential(*(each for layer in layers for each in (layer, nn.ReLU())))[:-1]
    return model.eval(), list(torch.randn(16, 8, 32))


def calibrated(model, plan, batches):
    prepared = quant.prepare(model, plan, batches[0])
    quant.calibrate(prepared, batches)
    return prepared


@torch.no_grad()
def kl(model, prepared, inputs):
    wanted, given = (each(inputs).double().log_softmax(-1) for each in (model, prepared))
    return float((wanted.exp() * (wanted - given)).sum(-1).mean())


def average_bits(plan):
    layers = plan.layers.values()
    bits = [
        layer.weight.bits + 32 / (layer.weight.group_size or torch.inf) if layer.quantized else 32 for layer in layers
    ]
    return sum(width * layer.size.params for width, layer in zip(bits, layers, strict=True)) / sum(
        layer.size.params for layer in layers
    )
