import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import quant
from analyzer import analyze, capture
from analyzer.passes.scaling import find_scalings
from tests import zoo
from tests.transforms.families import randomised


def pairs(model, example, frontend="eager"):
    return {each.producer: list(each.consumers) for each in find_scalings(analyze(capture(model, example, frontend)))}


class Spelled(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.gamma, self.beta = function, nn.Parameter(torch.rand(4)), nn.Parameter(torch.rand(4))

    def forward(self, x):
        return self.function(self, x * x.square().mean(-1, keepdim=True).rsqrt())


def block(function, norm=None):
    parts = {"norm": norm or nn.LayerNorm(4), "a": nn.Linear(4, 4), "b": nn.Linear(4, 4)}
    return randomised(zoo.Lambda(lambda m, x: function(m, m.norm(x)), **parts))


def assert_smooths(model, example):
    """By the real model, on other data."""
    smoothed, other = quant.transform(model, example, "smooth", verify=False).model, torch.randn_like(example)
    torch.testing.assert_close(smoothed(other), model(other), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("frontend", ["eager", "jit"])
@pytest.mark.parametrize(
    ("norm", "found"),
    [
        (lambda: nn.RMSNorm(4), True),
        (lambda: Spelled(lambda m, x: x * m.gamma + m.beta), True),
        (lambda: Spelled(lambda m, x: ((1 + m.gamma.double()).view(1, 1, 4) * x).float()), True),
        (lambda: Spelled(lambda m, x: F.layer_norm(x, (4,), m.gamma + 1, m.beta)), True),
        (lambda: nn.LayerNorm(4, elementwise_affine=False), False),
        (lambda: nn.GroupNorm(2, 4), False),  # its channels are another axis of the same size
        (lambda: Spelled(lambda m, x: x * m.gamma.exp()), False),
        (lambda: Spelled(lambda m, x: x * m.gamma + m.gamma), False),
        (lambda: Spelled(lambda m, x: x * m.gamma + 1), False),
        (lambda: Spelled(lambda m, x: x * m.gamma + m.beta[:, None]), False),
        (lambda: Spelled(lambda m, x: (x + m.beta) * m.gamma + m.beta), False),
    ],
)
def test_a_norm_is_known_by_what_it_does(norm, found, frontend):
    model, example = block(lambda m, y: m.a(y).tanh() + m.b(y), norm()), torch.randn(2, 4, 4)
    assert pairs(model, example, frontend) == ({"norm": ["a", "b"]} if found else {})
    assert_smooths(model, example)


def written_through_view(m, y):
    y[..., 0].add_(1)
    return m.a(y)


@pytest.mark.parametrize("frontend", ["eager", "jit"])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, y: m.b(F.leaky_relu(m.a(y)) / 3), {"norm": ["a"], "a": ["b"]}),
        (lambda m, y: m.b(F.gelu(m.a(y))), {"norm": ["a"]}),
        (lambda m, y: m.b(F.relu6(m.a(y))), {"norm": ["a"]}),
        (lambda m, y: m.b(m.a(y).square()), {"norm": ["a"]}),
        (lambda m, y: m.a(y.mean(1) + y[:, 0]), {"norm": ["a"]}),
        (lambda m, y: m.a(F.pad(y, (0, 0, 1, 0)).roll(1, 1)), {"norm": ["a"]}),
        (lambda m, y: m.a(y) + y, {}),
        (lambda m, y: (m.a(y), y), {}),
        (lambda m, y: m.a(y * y), {}),
        (lambda m, y: m.a(y.mT), {}),
        (lambda m, y: m.a(y.roll(1, 2)), {}),
        (lambda m, y: m.a(y.flip(2)), {}),
        (lambda m, y: m.a(y.masked_fill(torch.eye(4) > 0, 1.0)), {}),
        (lambda m, y: m.a(y @ y), {}),
        (lambda m, y: m.a(m.a(y).tanh()), {}),
        (lambda m, y: m.a(y) * m.a.weight.sum(), {}),
        (lambda m, y: m.a(y) * y.max().item(), {}),
        (written_through_view, {}),
    ],
)
def test_a_scale_passes_only_where_it_changes_nothing(function, expected, frontend):
    model, example = block(function), torch.randn(2, 4, 4)
    assert pairs(model, example, frontend) == expected
    assert_smooths(model, example)


def test_a_tied_consumer_holds_the_others_back():
    model = block(lambda m, y: m.a(y) + m.b(y))
    model.spare = nn.Linear(4, 4)
    model.spare.weight = model.b.weight
    assert pairs(model, torch.randn(2, 4)) == {}


SHUFFLES = [
    lambda y: y.transpose(-1, -2),
    lambda y: y.movedim(0, -1),
    lambda y: y.flatten(-2).unsqueeze(0),
    lambda y: y.unflatten(-1, (2, -1)) if y.shape[-1] % 2 == 0 else y,
    lambda y: y.reshape(-1, 3) if y.numel() % 3 == 0 else y,
    lambda y: y.chunk(2, -1)[-1],
    lambda y: y[..., ::2],
    lambda y: y[..., -2:],
    lambda y: y.select(-2, -1).unsqueeze(0),
    lambda y: y.unbind(-1)[0].unsqueeze(0),
    lambda y: y.repeat_interleave(2, -1),
    lambda y: y.unsqueeze(-2).expand(*y.shape[:-1], 2, -1).flatten(-2),
    lambda y: y.tile(2),
    lambda y: torch.cat([y, y]),
    lambda y: y.sum(0, keepdim=True),
]


@given(st.lists(st.sampled_from(SHUFFLES), max_size=5))
def test_channels_are_followed_through_any_shuffle(shuffles):
    def shuffled(y):
        for shuffle in shuffles:
            y = shuffle(y)
        return y

    torch.manual_seed(0)
    example = torch.randn(2, 3, 4)
    width = shuffled(torch.ones(2, 3, 12)).shape[-1]
    assert_smooths(zoo.Lambda(lambda m, x: m.b(shuffled(m.a(x))), a=nn.Linear(4, 12), b=nn.Linear(width, 3)), example)


class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.router = nn.LayerNorm(4), nn.Linear(4, 3)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 4)) for _ in range(3))

    def forward(self, x):
        y, result = self.norm(x), torch.zeros_like(x)
        choice = self.router(y).argmax(-1)
        for index, expert in enumerate(self.experts):
            if (mask := choice == index).any():
                result[mask] = expert(y[mask])
        return x + result


def test_experts_that_never_ran_are_consumers_too():
    model, one, many = randomised(Looped()), torch.randn(1, 4), torch.randn(200, 4)
    inner = {f"experts.{i}.0": [f"experts.{i}.2"] for i in range(3)}
    assert pairs(model, one) == pairs(model, many) == {"norm": ["router", *inner], **inner}
    result = quant.transform(model, one, "smooth", batches=[many])
    assert len(result.steps[0].edits) == 4
    torch.testing.assert_close(result.model(many), model(many))
