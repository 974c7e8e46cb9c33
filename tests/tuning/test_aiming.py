import pytest
import torch
from torch import nn

import quant
from quant.execution.interceptor import Call
from quant.formats.layout import Layout
from quant.rounding import recall, sightings
from quant.rounding.aiming import Aim
from quant.rounding.feedback import Correlations
from quant.rounding.statistics import CallRows
from quant.runtime.quantization import quantization_of
from tests import zoo
from tests.tuning.models import calibrated

RECIPE = {"skip": [], "activations": "none", "weights": {"bits": 3, "rounding": "gptq"}}


def aim_for(inputs, misses, is_at_output):
    halves = torch.stack([x.T @ m for x, m in zip(inputs.chunk(2), misses.chunk(2), strict=True)]) / len(inputs)
    return Aim(Correlations((inputs.T @ inputs / len(inputs))[None], len(inputs)), halves[:, None], is_at_output)


@pytest.mark.parametrize("is_at_output", [False, True])
def test_a_miss_that_follows_from_the_input_is_mended_as_least_squares_would(is_at_output):
    inputs, weight = torch.randn(20_000, 12), torch.randn(5, 12)
    in_float = inputs + inputs @ (0.1 * torch.randn(12, 12)) + 0.05 * torch.randn_like(inputs)
    misses = (in_float - inputs) @ weight.T if is_at_output else in_float - inputs
    corrected = aim_for(inputs, misses, is_at_output).corrected(weight, Layout((5, 12), (1,)))
    best = torch.linalg.lstsq(inputs, in_float @ weight.T).solution.T
    assert (corrected - best).norm() < 0.05 * (weight - best).norm()


def test_a_miss_that_is_only_noise_is_left_alone():
    inputs, misses, weight = torch.randn(200, 64), torch.randn(200, 64), torch.randn(64, 64)
    corrected = aim_for(inputs, misses, True).corrected(weight, Layout((64, 64), (1,)))
    assert (corrected - weight).norm() < 0.1 * torch.linalg.lstsq(inputs, misses).solution.norm()


@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_s_sampled_outputs_are_those_of_its_sampled_patches(groups):
    data, weight = torch.randn(2, 4, 40, 40), torch.randn(6, 4 // groups, 3, 3)
    call = Call(torch.conv2d, (data, weight, None, 2, 1, 1, groups), {})
    rows = CallRows(call, 1, weight[0].numel(), seed=3)
    patches = rows.of_input(data)
    assert patches.shape[1] < 2 * 20 * 20
    torch.testing.assert_close(patches @ weight.view(groups, 6 // groups, -1).mT, rows.of_output(call()))


class Tower(nn.Module):
    def __init__(self, make, depth=4):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(make(), nn.GELU(), make()) for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


def as_one_block():
    layers = {f"l{number}": nn.Linear(16, 16) for number in range(12)}

    def forward(self, x):
        for name in layers:
            x = x + nn.functional.linear(x.tanh(), getattr(self, name).weight)
        return x

    return zoo.Lambda(forward, **layers)


MODELS = {
    "linear": (lambda: Tower(lambda: nn.Linear(16, 16)), (64, 16)),
    "convolution": (lambda: Tower(lambda: nn.Conv2d(8, 8, 3, padding=1, groups=2)), (4, 8, 8, 8)),
    "no stream": (
        lambda: nn.Sequential(*(each for _ in range(6) for each in (nn.Linear(16, 16), nn.Tanh()))),
        (64, 16),
    ),
    "one deep block": (as_one_block, (64, 16)),
}


def error_of(model, batches, new, folder, recipe=RECIPE, **options):
    outcome = quant.quantize(model, batches, folder / "out", recipe, check=False, **options)
    with torch.no_grad():
        return (quant.load(outcome.path, model, new)(new) - model(new)).square().mean()


@pytest.mark.parametrize("kind", MODELS)
def test_aiming_brings_the_model_closer_on_new_data(kind, tmp_path):
    make, shape = MODELS[kind]
    model, (new, *batches) = make().eval(), torch.randn(37, *shape)
    assert error_of(model, batches, new, tmp_path) < 0.85 * error_of(model, batches, new, tmp_path, quick=True)


@pytest.mark.parametrize("noise", [0, 0.05])
@pytest.mark.parametrize("batch_size", [1, 5])
def test_copies_of_a_few_samples_are_not_taken_for_agreement(noise, batch_size, tmp_path):
    convolutions = (each for width in (3, 64, 64) for each in (nn.Conv2d(width, 64, 3, 2, 1), nn.ReLU()))
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10)).eval()
    for weight in (each for each in model.parameters() if each.dim() > 1):
        nn.init.kaiming_normal_(weight)
    copies = torch.randn(4, 3, 12, 12)[torch.randint(4, (90,))] + noise * torch.randn(90, 3, 12, 12)
    batches, new = list(copies.split(batch_size)), torch.randn(256, 3, 12, 12)
    aimed, plain = (error_of(model, batches, new, tmp_path, quick=quick) for quick in (False, True))
    assert aimed < 1.25 * plain


def test_a_layer_that_writes_to_the_stream_mends_the_stream(tmp_path):
    """The second branch is all but silent, so there is nothing to gain from its own result."""
    model = zoo.Lambda(lambda self, x: (y := self.a(x)) + self.b(y), a=nn.Linear(16, 16), b=nn.Linear(16, 16)).eval()
    model.b.weight.data *= 1e-3
    rules = [{"match": "a", "weights": {"bits": 2, "rounding": "nearest"}}]
    recipe, (new, *batches) = (
        RECIPE | {"weights": {"bits": 7, "rounding": "gptq"}, "rules": rules},
        torch.randn(37, 64, 16),
    )
    mended, plain = (error_of(model, batches, new, tmp_path, recipe, quick=quick) for quick in (False, True))
    assert mended < 0.5 * plain


def codes_of(model, batches, recipe=RECIPE):
    quantization = quantization_of(calibrated(model, quant.make_plan(model, batches[0], recipe), batches))
    weights = quantization.stored_weights().items()
    return {each.name: own.tensor(quantization.parameter_of(each.parameter)).codes for own, each in weights}


def test_products_that_are_recalled_are_those_that_would_be_computed(monkeypatch):
    model, batches = zoo.llama()[0], [zoo.tokens(16, 4) for _ in range(5)]
    recalled = codes_of(model, batches)
    monkeypatch.setattr(recall, "MAX_BYTES", 0)
    assert all(codes.equal(recalled[name]) for name, codes in codes_of(model, batches).items())


def test_a_loader_that_shuffles_is_held_to_one_order():
    class Shuffling(list):
        def __iter__(self):
            return iter([self[index] for index in torch.randperm(len(self))])

    model, (new, *batches) = as_one_block().eval(), torch.randn(25, 64, 16)
    plan = quant.make_plan(model, new, RECIPE)
    errors = [(calibrated(model, plan, each)(new) - model(new)).norm() for each in (batches, Shuffling(batches))]
    assert errors[1] < 1.1 * errors[0]


def test_rows_that_the_model_picks_are_not_aimed(monkeypatch):
    """Other rows are picked once `a` is rounded, and a fit of one set to the other would shrink `b`."""
    model = zoo.Lambda(lambda self, x: self.b(x[self.a(x)[:, 0].argsort()]), a=nn.Linear(16, 16), b=nn.Linear(16, 16))
    batches = list(torch.randn(8, 64, 16))
    usual = codes_of(model.eval(), batches)
    monkeypatch.setattr(sightings, "_stages", lambda *_: [])
    assert usual["b.weight"].equal(codes_of(model, batches)["b.weight"])
