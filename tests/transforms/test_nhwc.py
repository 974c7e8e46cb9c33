from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import quant
from analyzer import capture
from quant.transforms import nhwc_ops
from tests import zoo
from tests.transforms.checks import assert_close, transformed
from tests.transforms.families import randomised

OPS = torch.ops.quantplan


def convolution(op, order, groups, stride, padding):
    weight, bias = torch.randn(8, 4 // groups, 3, 2, requires_grad=True), torch.randn(8, requires_grad=True)
    settings = stride, padding, [1, 2], groups
    stored = weight.detach().permute(order).contiguous().requires_grad_()
    return op, (stored, bias, *settings), lambda x: F.conv2d(x, weight, bias, *settings)


def instance_norm(mean=None, var=None):
    weight, bias = torch.randn(2, 4).unbind()
    args = weight.clone().requires_grad_(), bias, mean, var, 1e-3
    return (
        OPS.instance_norm_nhwc.default,
        args,
        lambda x: F.instance_norm(x, *deepcopy((mean, var)), weight, bias, mean is None, eps=1e-3),
    )


def plain(op, original, *args):
    return op.default, args, lambda x: original(x, *args)


CALLS = {
    "conv": lambda: convolution(OPS.conv2d_nhwc.default, nhwc_ops.TO_OHWI, 2, [2, 1], [1, 0]),
    "conv same": lambda: convolution(OPS.conv2d_nhwc.padding, nhwc_ops.TO_OHWI, 1, [1, 1], "same"),
    "depthwise": lambda: convolution(OPS.depthwise_conv2d_nhwc.default, nhwc_ops.TO_1HWO, 4, [1, 2], [0, 1]),
    "depthwise valid": lambda: convolution(OPS.depthwise_conv2d_nhwc.padding, nhwc_ops.TO_1HWO, 4, [1, 1], "valid"),
    "max": lambda: plain(OPS.max_pool2d_nhwc, F.max_pool2d, [3, 2], [2, 2], [1, 0], [1, 1], True),
    "avg": lambda: plain(OPS.avg_pool2d_nhwc, F.avg_pool2d, [3, 2], [2, 1], [1, 1], True, False, None),
    "max by default": lambda: plain(OPS.max_pool2d_nhwc, F.max_pool2d, [2, 2]),
    "adaptive": lambda: plain(OPS.adaptive_avg_pool2d_nhwc, F.adaptive_avg_pool2d, [1, 1]),
    "instance": instance_norm,
    "instance tracked": lambda: instance_norm(torch.randn(4), torch.rand(4) + 0.5),
    "to size": lambda: plain(OPS.upsample_nearest2d_nhwc, F.interpolate, [9, 11], None),
    "by scale": lambda: plain(OPS.upsample_nearest2d_nhwc, F.interpolate, None, [1.5, 2.0]),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_op_equals_its_original_and_passes_opcheck(name):
    op, args, original = CALLS[name]()
    x = torch.randn(2, 6, 7, 4, requires_grad=True)
    found, expected = op(x, *args), original(x.permute(0, 3, 1, 2).contiguous()).permute(0, 2, 3, 1)
    gradient = torch.randn_like(expected)
    assert_close(
        [found, *torch.autograd.grad(found, x, gradient)], [expected, *torch.autograd.grad(expected, x, gradient)]
    )
    assert set(torch.library.opcheck(op, (x, *args)).values()) == {"SUCCESS"}


class Mixed(nn.Module):
    """Has every op, and code that reads NCHW shapes and strides."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect")
        self.depthwise = nn.Conv2d(4, 8, (3, 5), padding="same", groups=4)
        self.norm = nn.InstanceNorm2d(8, affine=True)
        self.kernel = nn.Parameter(torch.randn(4, 8, 1, 1))
        self.up, self.head = nn.ConvTranspose2d(8, 2, 1), nn.Linear(8, 3)

    def forward(self, x):
        fine = self.stem(x).relu_()
        coarse = F.conv2d(self.norm(self.depthwise(F.max_pool2d(fine, 2))), self.kernel)
        y = torch.cat([fine, F.interpolate(F.avg_pool2d(coarse, 2), size=fine.shape[-2:])], 1)
        y[:, :2] -= 1
        y = self.up(y * y.size(1))
        return self.head(F.adaptive_avg_pool2d(y, 2).view(len(y), -1)), F.interpolate(fine, scale_factor=2)


def test_a_model_keeps_its_outputs_and_gradients():
    model, example = randomised(Mixed()), torch.randn(1, 3, 8, 8)
    result = transformed(model, example, "to_nhwc", other=torch.randn(2, 3, 12, 17))
    assert result.declined == {"to_nhwc": {"up": "there is no channels-last transposed convolution"}}
    converted = result.model
    assert converted.stem.weight.shape == (4, 3, 3, 3) and converted.depthwise.weight.shape == (1, 3, 5, 8)
    for frontend in ("eager", "jit"):
        assert sum("nhwc" in node.op for node in capture(converted, example, frontend)) == 9
    for each in (model, converted):
        scores, maps = each(example)
        (scores.square().sum() + maps.view(-1).square().sum()).backward()
    assert_close([converted.stem.weight.grad.permute(0, 3, 1, 2)], [model.stem.weight.grad], 1e-4)
    assert_close([converted.stem(example), converted.stem(example[0])], [model.stem(example), model.stem(example[0])])


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small"])
@pytest.mark.parametrize("frontend", ["eager", "jit"])
def test_only_the_first_and_last_layout_changes_remain(name, frontend):
    model, example = zoo.vision(name)
    converted = quant.transform(model, example, ["fold_batchnorm", "to_nhwc"]).model
    assert len(capture(converted, example, frontend).find("permute")) == 2
