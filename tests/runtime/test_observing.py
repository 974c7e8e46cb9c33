import pickle
from math import inf, nan

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import quant
from quant import QuantplanError
from quant.runtime.observers import Observer
from quant.runtime.quantization import quantization_of
from tests import zoo
from tests.runtime.support import calibrated, error, everything, run
from tests.zoo import Lambda


def ranges(prepared):
    return {tap.name: tap.quantizer.range for tap in quantization_of(prepared).taps() if tap.quantizer}


def test_percentile_and_mse_leave_out_what_minmax_covers():
    model, x = nn.Linear(100, 4), torch.randn(2000, 100)
    x[0, 0] = 50
    made = {
        name: calibrated(model, x, everything(activations={"bits": 4, "observer": name}), x.split(100))
        for name in ("minmax", "percentile", "mse")
    }
    assert ranges(made["minmax"])[""][1] == pytest.approx(50)
    assert ranges(made["percentile"])[""][1] == pytest.approx(
        float(max(x.quantile(0.9999), -x.quantile(0.0001))), rel=0.01
    )
    errors = {name: error(run(each, x), run(model, x)) for name, each in made.items()}
    assert errors["mse"] < errors["percentile"] < errors["minmax"] / 4


def test_observers_add_up_exactly_and_do_not_grow():
    parts = [torch.randn(50, 4) * 10**power for power in range(-3, 4)]
    whole, piecewise, single = Observer(), Observer(), Observer()
    whole.update(torch.cat(parts), "x", -1)
    single.update(parts[0], "x", -1)
    for part in reversed(parts):
        piecewise.update(part, "x", -1)
    assert (piecewise.low, piecewise.high) == (whole.low, whole.high)
    assert torch.equal(piecewise.counts, whole.counts)
    assert torch.equal(piecewise.channel_peaks, whole.channel_peaks)
    assert len(pickle.dumps(piecewise)) == pytest.approx(len(pickle.dumps(single)), abs=50)


def test_bounds_tighten_what_was_observed():
    model, x = nn.Linear(4, 4), torch.randn(100, 4) * 5
    plan = quant.make_plan(model, x, everything(activations={"asymmetric": True}), "eager")
    plan.layers[""].input_range = (0.0, 2.0)
    prepared = quant.prepare(model, plan, x)
    with pytest.warns(UserWarning, match="outside the range that the plan gives them"):
        quant.calibrate(prepared, [x])
    assert ranges(prepared)[""] == pytest.approx((0, 2))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("recipe", [everything(), "onnx-cnn"])
def test_data_that_takes_another_path_than_the_example_is_reported(recipe):
    parts = {"a": nn.Conv1d(4, 4, 1), "b": nn.Conv1d(4, 4, 1), "c": nn.Conv1d(4, 4, 1)}
    model = zoo.Lambda(lambda s, x: s.b(s.a(x).relu()) + s.c(x.relu() if s.clamps else x), **parts, clamps=True)
    prepared = calibrated(model, torch.randn(1, 4, 9), recipe)
    prepared.clamps = False
    with pytest.warns(UserWarning, match=r"are clipped: c \(-[^,]*\)\. "):
        quant.calibrate(prepared, [torch.randn(2, 4, 9)])


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_does_not_set_ranges(side):
    model, example = zoo.bert(num_hidden_layers=1)
    model.bert.embeddings.word_embeddings.weight.data[1, 0] = 100
    rows = [zoo.tokens(length) for length in (3, 8, 5)]

    def padded(name, value):
        lines = [row[name][0] for row in rows]
        return nn.utils.rnn.pad_sequence(lines, batch_first=True, padding_value=value, padding_side=side)

    batch = {"input_ids": padded("input_ids", 1), "attention_mask": padded("attention_mask", 0)}
    expected = ranges(calibrated(model, example, "int8-attention", rows))
    assert ranges(calibrated(model, example, "int8-attention", [batch])) == expected
    assert ranges(calibrated(model, example, "int8-attention", [tuple(batch.values())])) == expected


@pytest.mark.parametrize("fault", [nan, inf])
def test_nan_or_infinity_names_the_layer_and_keeps_the_old_scales(fault):
    model, x = zoo.residual()
    prepared = calibrated(model, x, "int8")
    before = ranges(prepared)
    prepared.a.bias.data[0] = fault
    with pytest.raises(QuantplanError, match=r"NaN or infinity reached the layer (a/output|b)\b"):
        quant.calibrate(prepared, [x * 2])
    assert ranges(prepared) == before


def test_a_quantizer_that_never_fires_is_named_and_cannot_run():
    model = Lambda(lambda m, x: (m.long if len(x) > 2 else m.short)(x), long=nn.Linear(4, 4), short=nn.Linear(4, 4))
    x = torch.randn(3, 4)
    prepared = quant.prepare(model, quant.make_plan(model, x, everything(), "eager"), x)
    with pytest.raises(QuantplanError, match="long is not calibrated"):
        prepared(x)
    with pytest.warns(UserWarning, match="never fired in calibration: long"):
        assert quant.calibrate(prepared, [x[:1]]) == ["long"]
    with pytest.raises(QuantplanError, match="long is not calibrated"):
        prepared(x)


def test_a_loader_calibrates_without_touching_modes_or_statistics():
    model, x = zoo.residual()
    images = torch.randn(6, 3, 8, 8)
    prepared = quant.prepare(model.train(), quant.make_plan(model, x, everything(), "eager"), x)
    quant.calibrate(prepared, DataLoader(TensorDataset(images, torch.zeros(6)), 2))
    assert ranges(prepared)["stem"][1] == pytest.approx(float(images.abs().max()))
    assert prepared.norm.training
    assert not prepared.norm.running_mean.any()


def test_bad_calls_are_refused():
    model, x = zoo.residual()
    prepared = calibrated(model, x, "int8")
    for target, batches, message in [(model, [x], "not prepared"), (prepared, [], "no batches"), (prepared, x, "one")]:
        with pytest.raises(QuantplanError, match=message):
            quant.calibrate(target, batches)


def test_a_tensor_that_is_overwritten_between_calls_is_observed_again():
    model, x = Lambda(lambda m, x: m.fc(x) + m.fc(x.mul_(10)), fc=nn.Linear(4, 4)), torch.ones(2, 4)
    assert ranges(calibrated(model, x, everything()))["fc"][1] == pytest.approx(10)


def test_a_weight_with_nan_is_named():
    model, x = zoo.residual()
    model.b.weight.data[0] = nan
    with pytest.raises(QuantplanError, match=r"b\.weight holds NaN"):
        calibrated(model, x, "int8")
