import pytest
import torch
from torch import nn

import quant
from quant.writers.onnx.writer import OnnxWriter


@pytest.fixture
def tune(monkeypatch):
    """Against a clock for which a layer in 8 bits takes half the time."""

    def time(self, model, batches):
        return 1 - model.plan.totals.quantized / 16

    monkeypatch.setattr(OnnxWriter, "time", time)
    model, batches = nn.Sequential(*(nn.Linear(16, 16) for _ in range(8))), [torch.randn(12, 16)]
    return lambda limit, recipe="onnx-transformer": quant.tune(model, batches, recipe, max_time=limit, cache=False)


@pytest.mark.parametrize(("limit", "quantized"), [(0.5, 8), (0.78, 4), (1, 0)])
def test_no_more_is_quantized_than_the_time_asks_for(tune, tmp_path, limit, quantized):
    tune(limit).save(tmp_path / "plan.yaml")
    plan = quant.load_plan(tmp_path / "plan.yaml")
    assert (plan.totals.quantized, plan.measured.goal) == (quantized, "max_time")
    assert plan.measured.tuned.time == 1 - quantized / 16


def test_a_time_that_cannot_be_met_or_measured_is_refused(tune):
    with pytest.raises(quant.QuantplanError, match=r"nearest possible is 0\.50"):
        tune(0.3)
    with pytest.raises(quant.QuantplanError, match="measured on ONNX Runtime"):
        tune(0.7, "w8a8")
