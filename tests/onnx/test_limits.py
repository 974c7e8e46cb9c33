"""A file gives the model's result on an input, or refuses it."""

import warnings

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from transformers.models.whisper.modeling_whisper import WhisperEncoder

import quant
from quant.writers.onnx.files import export_float
from quant.writers.onnx.session import Session
from tests.marks import needs_sound_exporter
from tests.runtime.support import calibrated, everything
from tests.zoo import Lambda

pytestmark = needs_sound_exporter


def served(path, model, inputs):
    """The positions of the inputs that the file takes. On those it must be right."""
    session, taken = Session(path), []
    for position, tensors in enumerate(inputs):
        try:
            found = session(*tensors)[0]
        except Exception as error:
            assert "ONNXRuntimeError" in str(error)
            continue
        torch.testing.assert_close(found, model(*tensors))
        taken.append(position)
    return taken


def doubled_if(test):
    return lambda m, x: m.fc(x) * (2 if test(x.shape[1]) else 1)


@pytest.mark.parametrize(
    ("forward", "lengths"),
    [
        (doubled_if(lambda length: length % 16 == 0), set(range(1, 40)) - {16, 32}),
        (doubled_if(lambda length: length > 1), range(2, 40)),
        (doubled_if(lambda length: length % 2), range(1, 40, 2)),
        (doubled_if(lambda length: length == 37), set(range(1, 40)) - {37}),
        (lambda m, x: m.fc(x if x.shape[1] > 1 else x.clone()), range(1, 40)),
        (lambda m, x: F.pad(m.fc(x), (0, 0, 0, -(-x.shape[1] // 5) * 5 - x.shape[1])), range(1, 40)),
        (lambda m, x: m.fc(x) + (x.shape[1] - 8) // 3 + x.shape[1] // 2.5, range(1, 40)),
        (lambda m, x: m.fc(sum(each.sum(1) for each in x.split(4, 1))), range(5, 9)),  # a test inside torch
    ],
)
def test_each_length_is_served_rightly_or_refused(tmp_path, forward, lengths):
    model = Lambda(forward, fc=nn.Linear(4, 4))
    export_float(model, torch.randn(2, 5, 4), tmp_path / "model.onnx")
    taken = served(tmp_path / "model.onnx", model, [[torch.randn(3, length, 4)] for length in range(1, 40)])
    assert [position + 1 for position in taken] == sorted(lengths)


@pytest.mark.parametrize(
    ("test", "rows", "taken"),
    [
        (lambda rows, length: rows == 1 and length > 300, 2, [0, 1, 3, 4, 5]),
        (lambda rows, length: rows == 1 and length == 1, 2, [1, 2, 3, 4, 5]),
        (lambda rows, length: rows == 1, 1, [0, 1, 2]),
    ],
)
def test_a_path_for_one_row_is_followed_or_refused(tmp_path, test, rows, taken):
    model = Lambda(lambda m, x: m.fc(x) * (2 if test(*x.shape[:2]) else 1), fc=nn.Linear(4, 4))
    export_float(model, torch.randn(rows, 5, 4), tmp_path / "model.onnx")
    inputs = [[torch.randn(count, length, 4)] for count in (1, 3) for length in (1, 5, 400)]
    assert served(tmp_path / "model.onnx", model, inputs) == taken


@pytest.mark.parametrize(
    ("forward", "cure"),
    [
        (lambda m, x: m.fc(x).chunk(3, 0)[0], "--dynamic-axes none"),
        (lambda m, x: found[:3] if len(found := m.fc(x)[x[:, 0] > 0]) > 3 else found, "without the test"),
    ],
)
def test_code_that_cannot_be_followed_gets_a_cure(tmp_path, forward, cure):
    with pytest.raises(quant.QuantplanError, match=cure):
        export_float(Lambda(forward, fc=nn.Linear(4, 4)), torch.rand(10, 4), tmp_path / "model.onnx")


def test_a_size_that_the_code_insists_on_is_fixed(tmp_path):
    sizes = {"d_model": 16, "encoder_ffn_dim": 16, "num_mel_bins": 8, "max_source_positions": 6}
    config = transformers.WhisperConfig(encoder_layers=1, encoder_attention_heads=2, **sizes)
    model, sounds = WhisperEncoder(config).eval(), torch.randn(3, 8, 12)
    export_float(model, sounds[:2], tmp_path / "model.onnx")
    session = Session(tmp_path / "model.onnx")
    assert session.shapes == {"input_features": ["batch", 8, 12]} and not session.limits
    torch.testing.assert_close(session(sounds)[0], model(sounds)[0])


def test_sizes_that_were_equal_in_the_example_must_stay_so(tmp_path):
    model = Lambda(
        lambda m, x, y: m.fc(x.sum(1) + y.sum(1)) * (2 if x.shape[1] == y.shape[1] else 1), fc=nn.Linear(4, 4)
    )
    export_float(model, (torch.randn(2, 5, 4), torch.randn(2, 5, 4)), tmp_path / "model.onnx")
    inputs = [[torch.randn(2, length, 4) for length in lengths] for lengths in ((7, 7), (7, 6))]
    assert served(tmp_path / "model.onnx", model, inputs) == [0]


def by_count(few, test, others):
    def forward(m, x):
        found = m.fc(x)[x[:, 0] > 0]
        return others(found) if test(len(found)) else few(found)

    return forward


@pytest.mark.parametrize(
    ("forward", "counts"),
    [
        (by_count(torch.relu, lambda count: count > 4, torch.abs), range(5)),
        (by_count(torch.relu, lambda count: count == 0, lambda found: found.new_ones(1, 4)), range(1, 9)),
        (by_count(torch.relu, lambda count: count < 2, torch.abs), range(2, 9)),
        (by_count(torch.relu, lambda count: count == 0, torch.abs), range(9)),
    ],
)
def test_each_number_of_finds_is_served_rightly_or_refused(tmp_path, forward, counts):
    def with_finds(count):
        x = torch.randn(8, 4)
        x[:, 0] = torch.where(torch.arange(8) < count, 1.0, -1.0)
        return x

    model = Lambda(forward, fc=nn.Linear(4, 4))
    nn.init.constant_(model.fc.bias[:1], -9)
    export_float(model, with_finds(3), tmp_path / "model.onnx")
    assert served(tmp_path / "model.onnx", model, [[with_finds(count)] for count in range(9)]) == list(counts)


def test_the_runtimes_error_and_the_check_say_what_the_file_needs(tmp_path):
    model, path = Lambda(doubled_if(lambda length: length > 8), fc=nn.Linear(4, 4)), tmp_path / "model.onnx"
    short, long = torch.randn(4, 5, 4), torch.randn(4, 9, 4)
    with pytest.warns(UserWarning, match="only for sequence <= 8, so .* refuses other inputs"):
        quant.export_onnx(calibrated(model, short, everything()), short, path)
    with pytest.raises(Exception, match="This file needs sequence <= 8"):
        Session(path)(long)
    found = quant.evaluate(model, path, [short, long])
    assert found.verdict == "unknown" and "refuses 4 of the 8 samples" in found.warnings[0]
    with pytest.raises(quant.QuantplanError, match="refuses all of the data, as it needs sequence <= 8"):
        quant.evaluate(model, path, [long])


def test_a_model_whose_results_need_more_than_its_last_layer_is_cut_around_that(tmp_path):
    """As Mask R-CNN, whose last layer gives only the masks."""

    def both(m, x):
        boxes = m.boxes(x)
        return {"boxes": boxes, "masks": m.masks(F.relu(boxes))}

    def pasted(m, x):
        found = m.heads(m.body(x))
        return found["boxes"], found["masks"] * (2 if found["boxes"].sum() > 0 else 3)

    heads = Lambda(both, boxes=nn.Linear(4, 4), masks=nn.Linear(4, 6))
    model, x = Lambda(pasted, body=nn.Linear(4, 4), heads=heads), torch.randn(8, 4)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        quant.export_onnx(calibrated(model, x, everything()), x, tmp_path / "model.onnx")
    assert any("results of heads." in str(each.message) for each in said)
    for found, expected in zip(Session(tmp_path / "model.onnx")(x), heads(model.body(x)).values(), strict=True):
        torch.testing.assert_close(found, expected, atol=0.05, rtol=0)
