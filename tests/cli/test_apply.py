import re
import sys

import numpy as np
import pytest
import torch

import quant
from quant.sources.models.loading import load_model
from quant.writers.onnx.session import Session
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

class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes, self.boxes = nn.Linear(8, 10), nn.Linear(8, 4, bias=False)

    def forward(self, input):
        return {"logits": self.classes(input), "boxes": self.boxes(input)}

def two_heads():
    return TwoHeads(), torch.randn(16, 8)

def any_size():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()), torch.randn(1, 3, 8, 8)

def mixed_sizes():
    return [torch.randn(1, 3, side, side) for side in (8, 9)]

def larger():
    return [torch.randn(1, 3, 11, 11) for _ in range(3)]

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
    assert status == 1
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
        ("w8a8", ["-o", "plan.yaml/"], MODEL, "Cannot write"),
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


def test_every_output_is_checked_on_data_set_aside_from_large_batches(apply, cli, tmp_path):
    source = load_model("models.py:two_heads")
    recipe = {"skip": [], "rules": [{"match": "boxes", "weights": {"bits": 2, "granularity": "tensor"}}]}
    quant.make_plan(source.model, source.example, recipe).save("two.yaml")
    np.savez("rows.npz", input=torch.randn(96, 8).numpy())
    status, out, err = cli("apply", "models.py:two_heads", "--plan", "two.yaml", "--data", "rows.npz", "-o", "out")
    assert status == ("COLLAPSED" in err)
    assert float(re.search(r"output error +([\d.]+)%", out)[1]) < 5
    assert float(re.search(r"at worst ([\d.]+)%, in boxes", out)[1]) > 25
    assert "COLLAPSED" in err or "off: boxes" in err
    assert "calibration did not see" in err


@needs_sound_exporter
def test_the_file_takes_images_of_the_datas_size(apply, cli, tmp_path):
    assert cli("plan", "models.py:any_size", "-r", "onnx-cnn", "-o", "any.yaml")[0] == 0
    command = "apply", "models.py:any_size", "--plan", "any.yaml", "-o", "any.onnx", "--data"
    status, _, err = cli(*command, "models.py:mixed_sizes")
    assert (status, "3x8x8, 3x9x9" in err, (tmp_path / "any.onnx").exists()) == (2, True, False)
    assert cli(*command, "models.py:larger")[0] == 0
    assert run(Session("any.onnx"), torch.randn(2, 3, 11, 11)).shape == (2, 4)
