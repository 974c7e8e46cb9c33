import pytest
import torch
from torch import nn

import quant
from quant.formats.catalogue import LATTICE_FORMATS
from quant.formats.layout import Layout
from quant.formats.number_format import format_of
from quant.plans.specs import WeightSpec
from quant.rounding import statistics
from quant.rounding.feedback import Correlations
from quant.rounding.gptq import compensating_codes
from quant.rounding.patches import patches, pool_over_kernel
from quant.runtime.quantization import quantization_of
from tests import zoo
from tests.tuning.models import calibrated, chain


def smooth_noise(*shape):
    """Inputs that correlate along every axis but the first, as real ones do."""
    noise = torch.randn(shape)
    for axis in range(1, len(shape)):
        noise = noise.cumsum(axis)
    return noise / noise.std()


def weights_only(model, example, **weights):
    return quant.make_plan(model, example, {"skip": [], "activations": "none", "weights": weights})


LAYERS = {
    "linear": (lambda: nn.Linear(48, 24), (48,)),
    "conv1d": (lambda: nn.Conv1d(8, 8, 5, stride=2), (8, 20)),
    "strided": (lambda: nn.Conv2d(6, 8, (3, 2), stride=(2, 1), padding=(1, 0)), (6, 9, 9)),
    "dilated": (lambda: nn.Conv2d(6, 8, 3, dilation=2, padding="same"), (6, 9, 9)),
    "grouped": (lambda: nn.Conv2d(8, 12, 3, groups=2, padding=1, padding_mode="reflect"), (8, 9, 9)),
    "depthwise": (lambda: nn.Conv2d(16, 16, 5, groups=16), (16, 12, 12)),
    "conv3d": (lambda: nn.Conv3d(3, 6, 3, padding=1), (3, 5, 5, 5)),
}


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("granularity", ["tensor", "channel"])
def test_halves_the_error_on_new_data(kind, granularity):
    make, shape = LAYERS[kind]
    model, batches, new = nn.Sequential(make()), list(smooth_noise(512, *shape).split(128)), smooth_noise(64, *shape)
    errors = {}
    for how in ("nearest", "gptq"):
        prepared = calibrated(model, weights_only(model, new, bits=4, granularity=granularity, rounding=how), batches)
        errors[how] = (prepared(new) - model(new)).square().mean()
    assert errors["gptq"] < errors["nearest"] / 2


@pytest.mark.parametrize("kind", [kind for kind in LAYERS if kind not in ("linear", "grouped")])
def test_patches_are_what_the_convolution_reads(kind):
    make, shape = LAYERS[kind]
    conv, data = make(), torch.randn(2, *shape)
    given = {key: getattr(conv, key) for key in ("weight", "stride", "padding", "dilation", "groups")}
    rows = patches(data, given, 10**6, 0)
    ours = (conv.weight.reshape(conv.groups, -1, rows.shape[2]) @ rows.mT).flatten(0, 1) + conv.bias[:, None]
    torch.testing.assert_close(ours.sort().values, conv(data).transpose(0, 1).flatten(1).sort().values)


@pytest.mark.parametrize("groups", [1, 2])
def test_pooling_brings_the_moments_of_few_patches_closer_to_those_of_many(groups):
    mixing, given = torch.randn(32, 32, 1, 1), {"weight": torch.empty(2, 32 // groups, 3, 3), "groups": groups}

    def moments(images):
        blurred = nn.functional.avg_pool2d(torch.randn(images, 32, 7, 7), 3, stride=1)
        rows = patches(nn.functional.conv2d(blurred, mixing), given, 10**6, 0)
        return rows.mT @ rows / rows.shape[1], rows.shape[1]

    (truth, _), (few, rows) = moments(2000), moments(8)
    pooled = few.clone()
    assert pool_over_kernel(pooled, 9, rows) == 9 * rows
    assert (pooled - truth).norm() < 0.8 * (few - truth).norm()
    torch.testing.assert_close(pooled.diagonal(0, 1, 2).sum(1), few.diagonal(0, 1, 2).sum(1))


def test_matches_the_method_step_by_step():
    """Optimal Brain Quantization: round one column, solve for the rest, and repeat."""
    inputs, weight = smooth_noise(4000, 80), torch.randn(5, 80)
    known = Correlations((inputs.T @ inputs / len(inputs))[None], len(inputs)).feedback(Layout((5, 80), (1,)))
    number_format = format_of(WeightSpec(bits=7))
    grid = number_format.grid(number_format.fit(weight))
    [codes] = compensating_codes([(weight, grid)], number_format, known)

    carry, step = known.carry[0].double(), grid.scale.double()
    hessian, left = carry @ carry.T, weight[:, known.order].double()
    for column in range(80):
        inverse = hessian[column:, column:].inverse()[0]
        rounded = (left[:, column, None] / step).round().clamp(-64, 63) * step
        left[:, column:] -= (left[:, column, None] - rounded) * inverse / inverse[0]
    assert torch.equal(codes[:, known.order], (left / step).round().float())


@pytest.mark.parametrize("weights", [{"bits": 2}, {"bits": 3, "group_size": 16}, {"format": "fp8"}])
def test_codes_stay_on_the_grid_and_survive_saving(weights, tmp_path):
    model, batches = chain()
    prepared = calibrated(model, weights_only(model, batches[0], rounding="gptq", **weights), batches)
    quantization = quantization_of(prepared)
    codes = quantization.layers["0"].weights["0.weight"].tensor(quantization.parameter_of("0.weight")).codes.float()
    assert 3 < len(codes.unique()) <= 2 ** weights.get("bits", 8)
    quant.save(prepared, tmp_path / "saved")
    torch.testing.assert_close(quant.load(tmp_path / "saved", model, batches[0])(batches[1]), prepared(batches[1]))


def test_several_passes_and_a_generator_give_the_same(monkeypatch):
    model, batches = chain()
    plan = weights_only(model, batches[0], bits=3, rounding="gptq")
    wanted = calibrated(model, plan, batches)(batches[0])
    monkeypatch.setattr(statistics, "MAX_STATISTICS_BYTES", 1)
    prepared = quant.prepare(model, plan, batches[0])
    quant.calibrate(prepared, iter(batches))
    assert torch.equal(prepared(batches[0]), wanted)


@pytest.mark.parametrize("make", [zoo.gpt2, zoo.mixtral])
def test_helps_whole_language_models(make):
    model, example = make()
    batches, new = [zoo.tokens(32, 8) for _ in range(2)], zoo.tokens(32, 4)
    errors = [
        (
            calibrated(model, weights_only(model, example, bits=3, rounding=how), batches)(**new).logits
            - model(**new).logits
        )
        .square()
        .mean()
        for how in ("gptq", "nearest")
    ]
    assert errors[0] < 0.8 * errors[1]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Linear(8, 8), (4, 8)), (nn.ConvTranspose2d(4, 4, 3, groups=2), (2, 4, 5, 5)), (nn.GRU(8, 8), (3, 2, 8))],
)
def test_silent_inputs_and_kinds_without_statistics_stay_close(layer, shape):
    model, new = zoo.Lambda(lambda self, x: self.layer(x)[0], layer=layer), torch.randn(shape)
    prepared = calibrated(model, weights_only(model, new, bits=6, rounding="gptq"), [torch.zeros(shape)])
    assert 0 < (prepared(new) - model(new)).norm() < 0.1 * model(new).norm()


@pytest.mark.parametrize("name", LATTICE_FORMATS)
def test_feedback_halves_a_lattice_s_error_and_its_codes_survive_saving(name, tmp_path):
    model, (new, *batches) = nn.Sequential(nn.Linear(256, 16)), smooth_noise(5, 1024, 256)
    errors = {}
    for how in ("nearest", "gptq"):
        prepared = calibrated(model, weights_only(model, new, format=name, rounding=how), batches)
        errors[how] = (prepared(new) - model(new)).square().mean()
    assert errors["gptq"] < errors["nearest"] / 2
    quant.save(prepared, tmp_path / "saved")
    assert quant.load(tmp_path / "saved", model, new)(new).equal(prepared(new))


def test_layers_that_are_rounded_together_get_the_codes_that_each_would_alone(monkeypatch):
    layers = {name: nn.Linear(48, height) for name, height in (("a", 24), ("b", 8))}
    model = zoo.Lambda(lambda self, x: torch.cat([self.a(x), self.b(x)], 1), **layers)
    batches = list(smooth_noise(4, 128, 48))
    plan = weights_only(model, batches[0], bits=3, rounding="gptq")
    together = calibrated(model, plan, batches)(batches[0])
    monkeypatch.setattr("quant.rounding.weights._ELEMENTS_ON_A_CPU", 5 * 48)
    torch.testing.assert_close(calibrated(model, plan, batches)(batches[0]), together)
