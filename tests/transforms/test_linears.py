"""merge_linears, fuse_bias and div_to_mul."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import quant
from analyzer import capture
from tests import zoo
from tests.transforms.checks import assert_close, run, transformed
from tests.transforms.families import randomised


def siblings(function):
    return randomised(zoo.Lambda(function, a=nn.Linear(4, 6), b=nn.Linear(4, 2, bias=False), c=nn.Linear(4, 6)))


def test_siblings_become_one_product_with_the_same_gradients():
    model = siblings(lambda m, x: m.a(x).relu_().view(-1).sum() * m.c(x).sum() + m.b(input=x))
    example = torch.randn(2, 3, 4)
    merged = transformed(model, example, "merge_linears").model
    assert len(capture(merged, example).find("linear")) == 1
    for each in (model, merged):
        each(example).square().sum().backward()
    assert_close([p.grad for p in merged.parameters()], [p.grad for p in model.parameters()])


def test_a_merged_layer_still_works_alone():
    model, x, y = siblings(lambda m, x: m.a(x) * m.c(x)), torch.randn(2, 4), torch.randn(2, 4)
    merged = quant.transform(model, x, "merge_linears").model
    assert_close([merged.a(x), merged.c(y), merged.c(x)], [model.a(x), model.c(y), model.c(x)])


def test_layers_are_not_merged_across_a_write_or_with_a_router():
    model = siblings(lambda m, x: m.a(y := x.clone()) * m.c(y.relu_()))
    assert not quant.transform(model, torch.randn(2, 4), "merge_linears").steps[0].edits
    result = quant.transform(*zoo.mixtral(), "merge_linears")
    assert [len(edit) for edit in result.steps[0].edits] == [3, 3]


def test_a_bias_becomes_the_last_column():
    model = siblings(lambda m, x: m.b(m.a(x)[..., :4]))
    result = transformed(model, torch.randn(2, 3, 4), "fuse_bias")
    assert result.touched == {"fuse_bias": ["a"]} and result.model.a.bias is None
    assert torch.equal(result.model.a.weight, torch.cat([model.a.weight, model.a.bias[:, None]], 1))


def test_biases_that_others_read_stay():
    model = randomised(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    result = transformed(model, torch.randn(1, 3, 8), "fuse_bias")
    assert set(result.declined["fuse_bias"]) == {"self_attn.in_proj_weight", "self_attn.out_proj", "linear1", "linear2"}


def dividing(function):
    model = zoo.Lambda(lambda m, x: function(m, m.fc(x)), fc=nn.Linear(4, 4), learned=nn.Parameter(torch.tensor(3.0)))
    model.register_buffer("std", torch.rand(4) + 0.5)
    return model.eval()


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda m, x: x / 3, 0),
        (lambda m, x: x / math.sqrt(x.shape[-1] - 1), 0),
        (lambda m, x: torch.div(x, other=7.0).true_divide(m.std), 0),
        (lambda m, x: (x.div_(3), x)[1], 0),
        (lambda m, x: x / torch.tensor(3), 0),
        (lambda m, x: F.normalize(x) / 3 / m.learned, 2),
        (lambda m, x: x + (x / 4).floor(), 0),
        (lambda m, x: x / 3 + (x / 49).floor(), 1),
        (lambda m, x: x + (x / 49).long(), 1),
        (lambda m, x: x + torch.div(x, 3, rounding_mode="floor"), 1),
        (lambda m, x: x + (x.detach() / 0).tanh(), 1),
    ],
)
@pytest.mark.parametrize("frontend", ["eager", "jit"])
def test_only_safe_divisions_by_constants_go(function, left, frontend):
    example = torch.randn(2, 4)
    result = transformed(dividing(function), example, "div_to_mul")
    assert len(capture(result.model, example, frontend).find("div")) == left


@pytest.mark.parametrize("build", [zoo.gpt2, zoo.llama, zoo.mixtral])
def test_generate_survives_everything(build):
    model, example = build()
    everything = [{"smooth": {"cache": True}}, "merge_linears", "fuse_bias", "div_to_mul"]
    result = transformed(randomised(model), example, everything)
    assert_close(run(result.model, longer := zoo.tokens(13, 3)), run(model, longer))
    settings = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(result.model.generate(**example, **settings), model.generate(**example, **settings))
