"""The file fits its inputs, and has the outputs that were asked for."""

import pytest
import torch
from torch import nn

import quant
from quant import QuantplanError
from quant.writers.onnx.session import Session
from tests import zoo
from tests.marks import needs_sound_exporter
from tests.runtime.support import calibrated, error, everything, run
from tests.zoo import Lambda

pytestmark = needs_sound_exporter


@pytest.fixture
def exported(tmp_path):
    def export(model, example, batches=None, **settings):
        prepared = calibrated(model.eval(), example, everything(), batches)
        quant.export_onnx(prepared, example, tmp_path / "model.onnx", **settings)
        return Session(tmp_path / "model.onnx")

    return export


class CachedGrid(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.shape = nn.Conv2d(3, 4, 3), None

    def forward(self, x):
        y = self.conv(x)
        if self.shape != y.shape:
            self.grid, self.shape = torch.arange(y.shape[-1]).float(), y.shape
        return y + self.grid


def test_a_grid_that_is_kept_by_shape_fixes_neither_batch_nor_image_size(exported):
    model, x = CachedGrid(), torch.rand(1, 3, 8, 8)
    session = exported(model, x, [x, torch.rand(2, 3, 8, 8)], dynamic_axes={"*": [0, 2, 3]})
    assert session.shapes == {"x": ["batch", 3, "height", "width"]}
    for each in (x, torch.rand(3, 3, 11, 14)):
        assert error(run(session, each), run(model, each)) < 0.01


def test_a_batch_that_the_code_fixes_is_the_examples(exported):
    model = Lambda(lambda m, x: torch.stack([m.fc(row) for row in x]), fc=nn.Linear(4, 4))
    with pytest.warns(UserWarning, match="fixes its batch size"):
        assert list(exported(model, torch.randn(1, 4)).shapes.values()) == [[1, 4]]


def test_an_input_of_width_one_keeps_it(exported):
    model = Lambda(lambda m, x, gain: m.fc(x) * gain, fc=nn.Linear(5, 8))
    x, gain = torch.randn(4, 6, 5), torch.rand(4, 6, 1)
    smaller = x[:3, :2], gain[:3, :2]
    assert error(run(exported(model, (x, gain)), smaller), run(model, smaller)) < 0.02


def two_heads():
    def forward(self, x):
        features = self.body(x)
        return {"logits": self.classes(features), "depth": self.depth(features)}

    return Lambda(forward, body=nn.Linear(4, 8), classes=nn.Linear(8, 3), depth=nn.Linear(8, 1)).eval()


def test_outputs_are_chosen_by_name_or_by_submodule(exported, tmp_path):
    model, x = two_heads(), torch.randn(16, 4)
    session = exported(model, x, outputs=["depth", "body"])
    assert session.outputs == ["depth", "body"]
    assert error(session(x)[1], model.body(x).detach()) < 0.02
    check = quant.evaluate(model, tmp_path / "model.onnx", [x])
    assert check.errors.keys() == {"depth", "body"}
    assert max(check.errors.values()) < 0.05


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"outputs": ["logit"]}, "no output 'logit'.* Did you mean 'logits'"),
        ({"outputs": "logits"}, "is a list"),
        ({"dynamic_axes": {"pixels": [0]}}, "no input 'pixels'"),
        ({"dynamic_axes": {"*": [2]}}, "no axis 2"),
        ({"dynamic_axes": {"*": [0, 1]}}, "fixes axis 1 of .* at 4"),
    ],
)
def test_what_cannot_be_declared_is_refused(exported, tmp_path, settings, message):
    with pytest.raises(QuantplanError, match=message):
        exported(two_heads(), torch.randn(2, 4), **settings)
    assert not list(tmp_path.iterdir())


def test_a_named_model_s_file_takes_the_inputs_that_its_data_has(tmp_path):
    zoo.bert(num_hidden_layers=1)[0].save_pretrained(tmp_path / "model")
    batches = [{"input_ids": zoo.tokens()["input_ids"]} for _ in range(3)]
    outcome = quant.quantize(str(tmp_path / "model"), batches, tmp_path / "model.onnx")
    assert (list(Session(outcome.path).shapes), outcome.evaluation.verdict) == (["input_ids"], "kept")
