"""A model whose norms are folded trains as the original does with its norms frozen."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import quant
from quant.writers.onnx.session import Session
from tests.marks import needs_sound_exporter
from tests.runtime.support import calibrated, error, run


def with_large_weights():
    """As training under a BatchNorm often leaves them."""
    model = nn.Sequential(
        *(
            part
            for width in (3, 8)
            for part in (nn.Conv2d(width, 8, 3, bias=False), nn.BatchNorm2d(8, momentum=None), nn.ReLU())
        ),
        nn.Flatten(),
        nn.Linear(128, 10),
    )
    model[0].weight.data *= 30
    model[3].weight.data *= 30
    model(torch.randn(64, 3, 8, 8))
    return model.eval()


def trained(model, make_optimizer, images, labels, in_closure=False):
    def work_out_gradients():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()

    optimizer = make_optimizer(model.parameters())
    for _ in range(4):
        if not in_closure:
            work_out_gradients()
        optimizer.step(work_out_gradients if in_closure else None)
    return model


@pytest.mark.parametrize("in_closure", [False, True])
@pytest.mark.parametrize("make", [partial(torch.optim.SGD, lr=0.01, momentum=0.9), partial(torch.optim.Adam, lr=0.003)])
def test_folded_weights_move_as_the_originals_would(make, in_closure):
    model, images, labels = with_large_weights(), torch.randn(32, 3, 8, 8), torch.randint(10, (32,))
    prepared = copy.deepcopy(calibrated(model, images, "onnx-cnn")).train()
    start = prepared[3].weight.detach().clone()
    gain = start / model[3].weight.detach()
    for norm in (model[1], model[4]):
        norm.weight.requires_grad_(False)
    original = trained(copy.deepcopy(model), make, images, labels)
    expected = (original[3].weight - model[3].weight) * gain
    assert gain.max() < 0.2
    assert (
        error(trained(prepared, make, images, labels, in_closure)[3].weight.detach() - start, expected.detach()) < 0.35
    )


def test_a_small_step_changes_no_code_that_gptq_chose():
    model, batch = nn.Sequential(nn.Linear(64, 64)), torch.randn(256, 64) @ torch.randn(64, 64)
    prepared = calibrated(model, batch, {"skip": [], "weights": {"bits": 4, "rounding": "gptq"}, "activations": "none"})
    before = run(prepared, batch)
    prepared[0].weight.data += 0.003 * torch.randn(64, 64).sign()  # a sixth of a step
    assert run(prepared, batch).equal(before)


@needs_sound_exporter
def test_a_trained_model_is_exported_as_it_was_saved(tmp_path):
    model, images, labels = with_large_weights(), torch.randn(32, 3, 8, 8), torch.randint(10, (32,))
    prepared = trained(calibrated(model, images, "onnx-cnn"), partial(torch.optim.Adam, lr=0.003), images, labels)
    quant.save(prepared, tmp_path / "trained")
    outcome = quant.quantize(model, [images], tmp_path / "model.onnx", plan=tmp_path / "trained")
    learned = error(run(prepared, images), run(model, images))
    assert error(run(Session(outcome.path), images), run(prepared, images)) < 0.001 < 0.1 < learned
    assert outcome.evaluation.errors["output"] == pytest.approx(learned, rel=0.01)

    told = []
    quant.quantize(model, [images], tmp_path / "anew", plan=tmp_path / "trained/plan.yaml", tell=told.append)
    assert told[0].startswith("The model is rounded anew")
    with pytest.raises(quant.QuantplanError, match="GGUF cannot take the weights"):
        quant.quantize(model, [images], tmp_path / "model.gguf", plan=tmp_path / "trained")
