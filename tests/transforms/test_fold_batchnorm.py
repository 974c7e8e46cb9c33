import pytest
import torch
from torch import nn
from torch.nn import functional as F

import quant
from analyzer import capture
from tests import zoo
from tests.transforms.checks import transformed
from tests.transforms.families import randomised


class NormThenFunction(nn.BatchNorm2d):
    def forward(self, x):
        return F.hardswish(super().forward(x))


class NormWithSkip(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        y = super().forward(x)
        return self.act(y) + x


def norm_act(channels):
    from timm.layers import BatchNormAct2d

    return BatchNormAct2d(channels, act_layer=nn.SiLU)


def frozen(channels):
    from torchvision.ops import FrozenBatchNorm2d

    norm = FrozenBatchNorm2d(channels)
    norm.weight.normal_(), norm.bias.normal_()
    return norm


def gpt2_linear(inputs, outputs):
    from transformers.pytorch_utils import Conv1D

    return Conv1D(outputs, inputs)


MAP = (2, 4, 5, 5)
FOLDS = {
    "1d": (lambda: [nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6)], (2, 4, 7)),
    "3d": (lambda: [nn.Conv3d(4, 6, 1, bias=False), nn.BatchNorm3d(6, eps=0.1)], (2, 4, 3, 3, 3)),
    "grouped": (lambda: [nn.Conv2d(4, 6, 3, groups=2), nn.BatchNorm2d(6, affine=False)], MAP),
    "reflect": (lambda: [nn.Conv2d(4, 6, 3, padding="same", padding_mode="reflect"), nn.SyncBatchNorm(6)], MAP),
    "transposed": (lambda: [nn.ConvTranspose2d(4, 4, 2, 2), nn.BatchNorm2d(4)], MAP),
    "grouped transposed": (lambda: [nn.ConvTranspose2d(4, 6, 2, groups=2, bias=False), nn.BatchNorm2d(6)], MAP),
    "after linear": (lambda: [nn.Linear(4, 6), nn.Dropout(), nn.BatchNorm1d(6)], (3, 4)),
    "before linear": (lambda: [nn.BatchNorm1d(4), nn.Linear(4, 6, bias=False)], (3, 4)),
    "both sides": (lambda: [nn.BatchNorm1d(4), nn.Linear(4, 4), nn.BatchNorm1d(4)], (3, 4)),
    "flattened": (lambda: [nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(100, 3)], MAP),
    "transposed weight": (lambda: [nn.BatchNorm1d(4), gpt2_linear(4, 6), nn.BatchNorm1d(6)], (3, 4)),
    "with activation": (lambda: [nn.Conv2d(4, 6, 3), norm_act(6)], MAP),
    "with function": (lambda: [nn.Conv2d(4, 6, 3), NormThenFunction(6)], MAP),
    "frozen": (lambda: [nn.Conv2d(4, 6, 3, bias=False), frozen(6)], MAP),
}


@pytest.mark.parametrize("name", FOLDS)
def test_it_folds(name):
    layers, shape = FOLDS[name]
    model, example = randomised(nn.Sequential(*layers())), torch.randn(shape)
    result = transformed(model, example, "fold_batchnorm")
    assert result.steps[0].edits and not result.steps[0].declined
    assert not capture(result.model, example).find("batch_norm", "rsqrt")
    assert name == "with function" or not list(result.model.buffers())


def pair(function=lambda m, x: m.norm(m.conv(x)), norm=None, wrap=lambda conv: conv, **parts):
    return zoo.Lambda(function, conv=wrap(nn.Conv2d(4, 4, 1)), norm=norm or nn.BatchNorm2d(4), **parts)


def tied():
    model = pair(lambda m, x: m.other(m.norm(m.conv(x))), other=nn.Conv2d(4, 4, 1))
    model.other.weight = model.conv.weight
    return model


DECLINES = [
    (lambda: pair(lambda m, x: m.norm(y := m.conv(x)) + y), "another reader"),
    (lambda: pair(lambda m, x: (m.norm(y := m.conv(x)), y)), "another reader"),
    (lambda: pair(norm=NormWithSkip(4)), "another reader"),
    (lambda: pair(lambda m, x: m.conv(m.norm(m.conv(x)))), "second call without the norm"),
    (lambda: pair(lambda m, x: m.norm(m.conv(x)) + m.norm(x)), "no convolution or linear"),
    (lambda: pair(lambda m, x: m.norm(m.conv(x).relu())), "no convolution or linear"),
    (lambda: pair(lambda m, x: m.norm(m.conv(x)) * m.conv.weight.sum()), "also used elsewhere"),
    (lambda: pair(norm=nn.BatchNorm2d(4, track_running_stats=False)), "no running statistics"),
    (lambda: pair(wrap=nn.utils.parametrizations.weight_norm), "computed"),
    (lambda: pair(lambda m, x: m.conv(x)), "does not run"),
    (tied, "tied"),
    (
        lambda: zoo.Lambda(lambda m, x: m.norm(m.fc(x[:, 0])), fc=nn.Linear(4, 4), norm=nn.BatchNorm1d(4)),
        "another axis",
    ),
    (lambda: zoo.Lambda(lambda m, x: m.fc(m.norm(x[:, 0])), fc=nn.Linear(4, 4), norm=nn.BatchNorm1d(4)), "no conv"),
]


@pytest.mark.parametrize(("build", "reason"), DECLINES)
def test_it_declines(build, reason):
    result = quant.transform(randomised(build()), torch.randn(2, 4, 4, 4), "fold_batchnorm")
    assert reason in result.declined["fold_batchnorm"]["norm"] and not result.touched["fold_batchnorm"]


def test_it_declines_in_training_mode():
    result = quant.transform(pair(), torch.randn(MAP), "fold_batchnorm")
    assert "model.eval()" in result.declined["fold_batchnorm"]["norm"]


def test_a_pair_that_runs_twice_and_a_norm_that_serves_two_layers():
    model = pair(lambda m, x: m.norm(m.conv(m.norm(m.conv(x)))) + m.norm(m.other(x)), other=nn.Conv2d(4, 4, 1))
    result = transformed(randomised(model), torch.randn(MAP), "fold_batchnorm")
    assert result.steps[0].edits == [["conv", "other", "norm"]]


def test_the_norms_hooks_stay():
    model = randomised(pair())
    model.norm.register_forward_hook(lambda module, args, output: output.relu())
    assert transformed(model, torch.randn(MAP), "fold_batchnorm").steps[0].edits


def test_every_norm_of_a_resnet_folds():
    model, example = zoo.vision()
    result = transformed(randomised(model), example, "fold_batchnorm", other=torch.randn(2, 3, 40, 48))
    assert len(result.steps[0].edits) == 20 and not list(result.model.buffers())
