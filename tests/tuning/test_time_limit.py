import math
from unittest import mock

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


def test_a_limit_is_timed_on_the_real_runtime_and_the_file_is_written(tmp_path):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))
    times, time = [], OnnxWriter.time
    with mock.patch.object(OnnxWriter, "time", lambda *arguments: times.append(time(*arguments)) or 0.5):
        outcome = quant.quantize(model, [torch.randn(24, 64)], tmp_path / "m.onnx", max_time=0.5)
    assert times and all(0 < each < math.inf for each in times)  # how fast it is belongs in the benchmarks
    assert outcome.plan.totals.quantized and outcome.evaluation.verdict == "kept"
