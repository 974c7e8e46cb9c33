import errno
import json
import os
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import quant
from quant import QuantplanError
from quant.writers.checkpoint import WEIGHTS
from tests import zoo
from tests.runtime.support import calibrated, error, everything, run

SAMPLE = Path(__file__).parent / "format_1"


@pytest.mark.parametrize(
    ("make", "recipe"),
    [
        (zoo.residual, "onnx-cnn"),
        (zoo.residual, everything(weights={"bits": 3, "rounding": "gptq"})),
        (zoo.gpt2, "onnx-transformer"),
        (zoo.gpt2, everything(extends="fp8")),
        (zoo.gpt2, {"rules": [{"match": "lm_head", "weights": {"bits": 4, "rounding": "gptq"}}]}),
        (zoo.llama, {"extends": "int8-attention", "transforms": ["smooth"], "weights": {"bits": 5, "group_size": 8}}),
        (zoo.mixtral, "w8a8"),
        (
            partial(zoo.language, "RwkvForCausalLM", rescale_every=1),
            "onnx-transformer",
        ),  # it rescales on its first call
    ],
)
def test_a_trained_model_loads_to_the_same_outputs(tmp_path, make, recipe):
    model, example = make()
    prepared = calibrated(model, example, recipe)
    with torch.no_grad():
        for parameter in prepared.parameters():
            parameter.add_(torch.randn_like(parameter) / 100)
    quant.save(prepared, tmp_path / "out")
    loaded = quant.load(tmp_path / "out", make()[0], example)
    assert torch.equal(run(loaded, example), run(prepared, example))


@pytest.mark.parametrize("bits", range(2, 9))
def test_weights_are_packed(tmp_path, bits):
    model, x = nn.Linear(1001, 63, bias=False), torch.randn(2, 1001)
    prepared = calibrated(model, x, everything(weights={"bits": bits}))
    quant.save(prepared, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["plan.yaml", WEIGHTS]
    assert 0 < (tmp_path / WEIGHTS).stat().st_size - 1001 * 63 * bits / 8 < 1500
    assert torch.equal(run(quant.load(tmp_path, model, x), x), run(prepared, x))


def sample_model():
    model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.ReLU(), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))
    return model, torch.linspace(-1, 1, 8).reshape(1, 2, 4)


def test_a_folder_of_the_first_format_still_loads():
    model, x = sample_model()
    expected = [0.034373, -0.1152, 0.266729, -0.39742, 0.296162, -0.440671]
    assert run(quant.load(SAMPLE, model, x), x).flatten().tolist() == pytest.approx(expected, abs=1e-5)


def test_bad_folders_are_refused(tmp_path):
    model, x = zoo.residual()
    plan = quant.make_plan(model, x, "int8", "eager")
    with pytest.raises(QuantplanError, match="not calibrated: a, b"):
        quant.save(quant.prepare(model, plan, x), tmp_path / "out")
    assert not (tmp_path / "out").exists()

    quant.save(calibrated(model, x, "int8"), tmp_path)
    quant.make_plan(model, x, "int4", "eager").save(tmp_path / "plan.yaml")
    with pytest.raises(QuantplanError, match="does not fit its plan"):
        quant.load(tmp_path, model, x)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / WEIGHTS).items()}
    save_file(tensors, tmp_path / WEIGHTS, {"format": "quantplan-model/3"})
    with pytest.raises(QuantplanError, match="Upgrade"):
        quant.load(tmp_path, model, x)
    (tmp_path / WEIGHTS).write_bytes(b"cut short")
    with pytest.raises(QuantplanError, match="Cannot read"):
        quant.load(tmp_path, model, x)


def test_a_folder_of_the_second_format_still_loads():
    model, x = sample_model()
    expected = torch.tensor(json.loads((SAMPLE.with_name("format_2") / "outputs.json").read_text()))
    torch.testing.assert_close(run(quant.load(SAMPLE.with_name("format_2"), model, x), x), expected)


@pytest.mark.parametrize(
    "weights", [{"format": "nvfp4"}, {"format": "q4_1"}, {"bits": 3, "asymmetric": True, "scale_type": "float16"}]
)
def test_every_kind_of_scale_comes_back(tmp_path, weights):
    model, x = nn.Linear(64, 8), torch.randn(32, 64)
    prepared = calibrated(model, x, everything(weights={**weights, "rounding": "gptq"}))
    quant.save(prepared, tmp_path)
    assert torch.equal(run(quant.load(tmp_path, nn.Linear(64, 8), x), x), run(prepared, x))


@pytest.mark.parametrize(("saved", "loaded"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_it_loads_into_a_model_of_another_float_type(tmp_path, saved, loaded):
    model, x = zoo.residual()
    prepared = calibrated(model.to(saved), x.to(saved), "int8")
    quant.save(prepared, tmp_path)
    found = run(quant.load(tmp_path, zoo.residual()[0].to(loaded), x), x.to(loaded))
    assert found.dtype == loaded
    assert error(found.float(), run(prepared, x.to(saved)).float()) < 0.03


@pytest.mark.parametrize("from_the_end", [1, 700, 2500])
def test_one_damaged_bit_is_noticed(tmp_path, from_the_end):
    model, x = zoo.residual()
    quant.save(calibrated(model, x, "int8"), tmp_path)
    data = bytearray((tmp_path / WEIGHTS).read_bytes())
    data[-from_the_end] ^= 1
    (tmp_path / WEIGHTS).write_bytes(data)
    with pytest.raises(QuantplanError, match="is damaged"):
        quant.load(tmp_path, model, x)


def test_a_result_whose_copy_of_the_plan_is_damaged_can_be_replaced(tmp_path):
    model, x = zoo.residual()
    quant.save(prepared := calibrated(model, x, "int8"), tmp_path)
    (tmp_path / WEIGHTS).write_bytes((tmp_path / WEIGHTS).read_bytes().replace(b'"eJ', b'"AA', 1))
    with pytest.raises(QuantplanError, match="is damaged"):
        quant.load(tmp_path, model, x)
    quant.save(prepared, tmp_path)
    assert run(quant.load(tmp_path, model, x), x).equal(run(prepared, x))


@pytest.mark.parametrize("renames", [0, 1])
def test_a_save_that_is_killed_leaves_a_whole_model(tmp_path, monkeypatch, renames):
    model, x = zoo.residual()
    versions = calibrated(model, x, {"activations": {"bits": 3}}), calibrated(model, x, "int8")
    quant.save(versions[0], tmp_path)
    done, rename = [], os.replace

    def dying(source, target):
        if Path(target).parent == tmp_path:
            if len(done) == renames:
                raise KeyboardInterrupt
            done.append(target)
        rename(source, target)

    monkeypatch.setattr(os, "replace", dying)
    with pytest.raises(KeyboardInterrupt):
        quant.save(versions[1], tmp_path)
    assert torch.equal(run(quant.load(tmp_path, model, x), x), run(versions[renames], x))


def test_a_full_disk_is_a_short_error_and_leaves_nothing(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("quant.writers.checkpoint.write_safetensors", full)
    with pytest.raises(QuantplanError, match="No space left"):
        quant.save(calibrated(*zoo.residual(), "int8"), tmp_path / "out")
    assert not list(tmp_path.iterdir())
