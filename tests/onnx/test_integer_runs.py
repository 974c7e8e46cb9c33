"""What stays in 8 bits between convolutions, and what stays in float because that is faster."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import quant
from quant.runtime.quantization import quantization_of
from quant.writers.onnx.speed import why_slower
from tests import zoo
from tests.marks import needs_sound_exporter
from tests.onnx.test_export import Exported
from tests.runtime.support import calibrated, error, run


class Mobile(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.squeeze, self.excite = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 4, 1), nn.Conv2d(4, 8, 1)
        self.half_way, self.down, self.head = nn.Conv2d(4, 4, 1), nn.Conv2d(8, 8, 2, 2), nn.Conv2d(16, 4, 1)

    def forward(self, x):
        x = F.hardswish(self.stem(x), inplace=True)
        x = x * F.hardsigmoid(self.excite(self.squeeze(F.adaptive_avg_pool2d(x, 1)).relu()))
        kept, changed = x.chunk(2, 1)
        x = torch.cat([kept, changed + F.silu(self.half_way(changed))], 1)
        coarse = F.interpolate(F.leaky_relu(self.down(x), 0.1), scale_factor=2.0)
        return self.head(torch.cat([x, coarse], 1))


@needs_sound_exporter
def test_gates_pools_and_joins_stay_in_8_bits_and_are_simulated(tmp_path):
    images = 3 * torch.randn(8, 3, 8, 8)
    made = Exported(tmp_path, Mobile().eval(), images[:1], "onnx-cnn", [images])
    kernels = made.kernels()
    assert (kernels["QuantizeLinear"], kernels["DequantizeLinear"]) == (1, 1)
    assert (kernels["QLinearConv"], kernels["QLinearMul"], kernels["QLinearConcat"]) == (6, 3, 2)
    assert made.gap(images) < 0.5
    assert error(run(made.session, images), run(made.model, images)) < 0.1


def test_such_a_model_trains():
    images = torch.randn(4, 3, 8, 8)
    prepared = calibrated(Mobile().eval(), images, "onnx-cnn")
    prepared(images).square().sum().backward()
    assert prepared.stem.weight.grad.abs().sum() > 0


def test_a_plan_says_which_ops_stay_and_one_that_does_not_keeps_to_sums(tmp_path):
    model, images = Mobile().eval(), torch.randn(1, 3, 8, 8)
    quant.make_plan(model, images, "onnx-cnn").save(tmp_path / "plan.yaml")
    plan = quant.load_plan(tmp_path / "plan.yaml")

    def ops_of(plan):
        return {result.op for result in quantization_of(quant.prepare(model, plan, images)).runs.results.values()}

    assert ops_of(plan) >= {"hardswish", "silu", "mul", "cat", "global_pool", "leaky_relu", "add"}
    assert ops_of(quant.Plan(**plan.model_dump(exclude={"integer_ops"}))) == {"layer"}


def test_a_factor_that_is_no_gate_is_not_taken_for_one():
    def forward(self, x, gain):
        y = self.a(x)
        return self.b(y * gain.sigmoid()) + self.c(y * gain)

    model = zoo.Lambda(forward, a=nn.Conv2d(4, 4, 1), b=nn.Conv2d(4, 4, 1), c=nn.Conv2d(4, 4, 1)).eval()
    example = torch.randn(4, 4, 4, 4), 5 * torch.randn(4, 4, 1, 1)
    assert error(run(calibrated(model, example, "onnx-cnn"), example), run(model, example)) < 0.1


@pytest.mark.parametrize(
    ("settings", "skipped"),
    [
        ({}, ["0"]),
        ({"only_if_faster": False}, []),
        ({"rules": [{"match": "0", "action": "quantize"}]}, []),
    ],
)
def test_a_convolution_that_would_cost_more_than_it_saves_stays_in_float(settings, skipped):
    model = nn.Sequential(
        nn.Conv2d(24, 24, 3, groups=24), nn.GELU(), nn.Conv2d(24, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3)
    )
    plan = quant.make_plan(model.eval(), torch.randn(1, 24, 96, 96), {"extends": "onnx-cnn", **settings}, "eager")
    assert [name for name, layer in plan.layers.items() if layer.why.startswith("faster in float")] == skipped
    assert plan.totals.skipped == len(skipped)


def test_a_slower_result_names_its_cause():
    assert "8 bits takes 40%" in why_slower(1.3, [], {"QLinearConv": 0.6, "QuantizeLinear": 0.25, "Transpose": 0.15})
    assert "Conv takes 90%" in why_slower(1.3, [], {"QLinearConv": 0.9, "Transpose": 0.1})
    assert "no integer kernel for up" in why_slower(1.3, ["up"], {})


def test_only_a_plan_that_ties_rows_together_says_so():
    model, x = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.Linear(16, 4)).eval(), torch.randn(6, 3, 16)
    tied = {"extends": "onnx-transformer", "activations": {"granularity": "tensor", "mode": "dynamic"}}
    for recipe, depends in (("onnx-transformer", False), (tied, True)):
        prepared = calibrated(model, x, recipe)
        assert (error(torch.cat([run(prepared, row[None]) for row in x]), run(prepared, x)) > 1e-4) == depends
        assert ("batch" in " ".join(quantization_of(prepared).plan.warnings)) == depends


def test_static_convolutions_stand_beside_dynamic_linears():
    model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.GELU(), nn.Linear(6, 6))
    layers = quant.make_plan(model, torch.randn(1, 4, 8), "onnx-mixed", "eager").layers
    assert [(each.input.mode, each.input.granularity) for each in layers.values()] == [
        ("static", "tensor"),
        ("dynamic", "token"),
    ]
