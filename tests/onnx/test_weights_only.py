"""4-bit weights with zero points, one copy of a tied table, and a size that is never passed."""

from collections import Counter

import onnx
import pytest
import torch
from torch import nn

import quant
from quant.runtime.quantization import quantization_of
from quant.writers.onnx.writer import OnnxWriter
from tests import zoo
from tests.marks import needs_sound_exporter
from tests.onnx.test_export import Exported
from tests.runtime.support import error, run

pytestmark = needs_sound_exporter


def tied(width=64, tokens=512):
    model = nn.Sequential(
        nn.Embedding(tokens, width), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, tokens, bias=False)
    )
    model[3].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    "weights", [{}, {"bits": 8}, {"granularity": "channel"}, {"asymmetric": False, "scale_type": "bfloat16"}]
)
def test_a_tied_table_is_stored_once_as_the_plan_counts_it(tmp_path, weights):
    tokens = torch.randint(512, (4, 16))
    made = Exported(tmp_path, tied(), tokens, {"extends": "onnx-w4", "weights": weights})
    stored, planned = (
        sum(len(each.raw_data) for each in made.file.graph.initializer),
        quantization_of(made.prepared).plan,
    )
    assert (
        0 <= stored - planned.totals.bytes_after < (1400 if "granularity" in weights else 100)
    )  # a vector is repeated
    # The kernel rounds its inputs to 8 bits, which the prepared model does not.
    assert error(run(made.session, tokens), run(made.prepared, tokens)) < 0.015
    assert made.kernels()["MatMulNBits"] == 2 and not made.in_float()


def test_zero_points_in_layers_that_have_no_such_kernel_are_right_too(tmp_path):
    model = nn.Sequential(nn.Conv2d(8, 8, 2), nn.ConvTranspose2d(8, 4, 2), nn.Linear(6, 3))
    images, weights = torch.randn(4, 8, 6, 6), {"bits": 4, "asymmetric": True}
    made = Exported(tmp_path, model, images, {"skip": [], "weights": weights})
    assert made.gap(images) < 0.1


def test_a_language_model_gets_the_kernel_for_every_layer(tmp_path):
    model, example = zoo.llama(tie_word_embeddings=True, num_hidden_layers=1)
    outcome = quant.quantize(model, [zoo.tokens(16, 12)], tmp_path / "model.onnx", "onnx-w4", example=example)
    assert outcome.rows()["integer kernels"] == "9 of 9 planned layers" and not outcome.warnings[1:]
    assert Counter(node.domain for node in onnx.load(outcome.path).graph.node).keys() == {""}


def test_a_size_holds_where_the_file_has_more_than_the_estimate_knows(tmp_path):
    table = torch.randn(64, 256)  # neither a parameter nor a buffer
    model = zoo.Lambda(lambda m, x: m.body(x) @ table, body=nn.Sequential(*(nn.Linear(64, 64) for _ in range(6))))
    model.body[0], told = nn.Linear(2048, 64), []
    size, batches = 200_000, [torch.randn(48, 2048)]
    outcome = quant.quantize(
        model, batches, tmp_path / "model.onnx", "onnx-w4", size=size, cache=False, tell=told.append
    )
    assert outcome.size == outcome.path.stat().st_size <= size and any("solved again" in each for each in told)
    with pytest.raises(quant.QuantplanError, match=r"nearest possible is 1[45]\d{4}\."):
        quant.tune(model, batches, "onnx-w4", size=140_000, cache=False)


def test_a_size_below_the_estimate_is_met_if_the_real_file_meets_it(tmp_path):
    model, batches = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))), [torch.randn(48, 64)]
    size = quant.quantize(model, batches, tmp_path / "model.onnx", "onnx-w4", check=False).size
    assert quant.quantize(model, batches, tmp_path / "model.onnx", "onnx-w4", size=size, cache=False).size <= size
    with pytest.raises(quant.QuantplanError, match="the graph adds to that"):
        quant.tune(model, batches, "onnx-w4", size=5000)


def test_a_time_that_only_the_plain_recipe_meets_is_not_refused(monkeypatch):
    def time(self, model, batches):
        return 0.5 if all(layer.weight.rounding == "nearest" for layer in model.plan.layers.values()) else 0.6

    monkeypatch.setattr(OnnxWriter, "time", time)
    model, batches = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), [torch.randn(96, 1) * torch.randn(16)]
    plan = quant.tune(
        model, batches, {"target": "onnxruntime", "skip": [], "weights": {"bits": 4}}, max_time=0.55, cache=False
    )
    assert plan.measured.tuned.time == 0.5
