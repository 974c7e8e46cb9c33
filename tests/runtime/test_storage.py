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
from tests.runtime.support import calibrated, everything, run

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
