import re
import sys

import numpy as np
import pytest
import torch

import quant
from quant.onnx.session import Session
from quant.sources.models import load_model
from tests.marks import needs_sound_exporter
from tests.runtime.support import error, run

FACTORIES = """
import torch
from torch import nn

def small():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.ConvTranspose2d(8, 4, 1), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(144, 10))
    model[5].weight.data *= 50
    return model, torch.randn(1, 3, 8, 8)

def other():
    return nn.Linear(4, 4), torch.randn(1, 4)
"""
MODEL = "models.py:small"


@pytest.fixture
def apply(cli, tmp_path):
    (tmp_path / "models.py").write_text(FACTORIES)
    np.savez(tmp_path / "data.npz", input=torch.randn(60, 3, 8, 8).numpy())

    def invoke(recipe, *arguments, model=MODEL):
        source = load_model(MODEL)
        quant.make_plan(source.model, source.example, recipe, "eager").save("plan.yaml")
        return cli("apply", model, "--plan", "plan.yaml", *arguments)

    return invoke


@needs_sound_exporter
def test_onnx_is_written_run_and_reported(apply):
    recipe = {"extends": "onnx-cnn", "rules": [{"kind": "conv_transpose", "action": "quantize"}]}
    status, out, err = apply(recipe, "--data", "data.npz", "-o", "model.onnx", "--show-transforms")
    assert status == 0
    source = load_model(MODEL)
    aside = torch.from_numpy(np.load("data.npz")["input"][1::3])
    measured = error(run(Session("model.onnx"), aside), run(source.model, aside))
    assert float(re.search(r"output error +([\d.]+)%", out)[1]) == pytest.approx(100 * measured, abs=0.01)
    assert re.search(r"agreement +(95|100)\.0% of 20 predictions\nKL +0\.0", out)
    assert re.search(r"size +[\d.]+ kB \(float: [\d.]+ kB\)\ntime +[\d.]+ of the float", out)
    assert "2 of 3 planned layers; in float: 3\n" in out
    assert "fold_batchnorm" in out
    assert "calibration did not see" in err
    assert "COLLAPSED" not in err


def test_a_folder_loads_back_and_a_collapse_is_loud(apply):
    recipe = {"skip": [], "weights": {"bits": 2, "granularity": "tensor"}, "activations": {"bits": 2}}
    status, _, err = apply(recipe, "--data", "data.npz", "-o", "out")
    assert status == 0
    assert "QUALITY HAS COLLAPSED" in err
    source = load_model(MODEL)
    loaded = quant.load("out", source.model, source.example)
    assert error(run(loaded, source.example), run(source.model, source.example)) > 0.5


def test_dynamic_inputs_need_no_data(apply):
    status, out, err = apply("w8a8", "-o", "out")
    assert status == 0
    assert "agreement" in out
    assert "the example alone" in err


@pytest.mark.parametrize(
    ("recipe", "arguments", "model", "message"),
    [
        ("int8", ["-o", "out"], MODEL, "needs calibration data, for 3. Add --data"),
        ("fp8", ["-o", "out.onnx"], MODEL, "fp8 weights (3)"),
        ("w8a8", ["-o", "out"], "models.py:other", "made for another model"),
        ("w8a8", ["-o", "models.py"], MODEL, "it is a file"),
        ("w8a8", ["-o", "out/deeper/model.onnx"], MODEL, "there is no folder"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(apply, tmp_path, recipe, arguments, model, message):
    status, _, err = apply(recipe, *arguments, model=model)
    assert status == 2
    assert message in err
    assert not list(tmp_path.glob("out*"))


def test_without_the_extra_the_error_names_it(apply, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, _, err = apply("w8a8", "-o", "out.onnx")
    assert status == 2
    assert "quantplan[onnx]" in err
