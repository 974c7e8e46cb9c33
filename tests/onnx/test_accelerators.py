"""Files for TensorRT keep to its rules, and Qualcomm's back end runs those that are for it."""

import numpy as np
import onnx
import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

import quant
from quant import QuantplanError
from quant.runtime.quantization import quantization_of
from quant.writers.onnx import check, npu
from quant.writers.onnx.session import Session
from tests.marks import needs_sound_exporter
from tests.onnx.test_export import Cnn
from tests.onnx.test_integer_runs import Mobile
from tests.runtime.support import calibrated, error, run
from tests.zoo import Lambda

pytestmark = [needs_sound_exporter, pytest.mark.filterwarnings("ignore:.*needs fixed sizes")]
needs_npu = pytest.mark.skipif(not npu.is_installed(), reason="onnxruntime-qnn is not installed")

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def residual_blocks():
    """An identity and a projection as shortcuts, and then a transposed convolution and a linear layer."""
    block = torchvision.models.resnet.BasicBlock
    projection = nn.Sequential(nn.Conv2d(8, 16, 1, 2), nn.BatchNorm2d(16))
    layers = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), block(8, 8), block(8, 16, 2, projection)]
    return nn.Sequential(*layers, nn.ConvTranspose2d(16, 4, 2, 2), nn.SiLU(), nn.Linear(6, 5)).eval()


def exported(folder, model, recipe):
    images = torch.randn(16, 3, 12, 12)
    prepared = calibrated(model.eval(), images[:1], recipe, [images])
    quant.export_onnx(prepared, images[:1], path := folder / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    return path, prepared, images


@pytest.mark.parametrize("transforms", [["fold_batchnorm"], []])
def test_a_file_for_tensorrt_keeps_to_its_rules_and_is_simulated(tmp_path, transforms):
    model = residual_blocks()
    model[3].bn2.weight.data[:4] = 0  # as pruning leaves it
    path, prepared, images = exported(tmp_path, model, {"extends": "onnx-tensorrt", "transforms": transforms})
    graph = onnx.load(path).graph
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    makers = {name: node for node in graph.node for name in node.output}

    def maker(name):
        return makers[name].op_type if name in makers else None

    for node in (node for node in graph.node if node.op_type in ("QuantizeLinear", "DequantizeLinear")):
        scale, zero = (constants[name] for name in node.input[1:])
        assert zero.dtype == np.int8 and not zero.any() and (scale > 1e-6).all()
        assert scale.ndim == (node.input[0] in constants)  # per channel for weights, and only for them
    layers = [node for node in graph.node if node.op_type in WEIGHTED]
    for node in layers:
        data, weight = (makers[name] for name in node.input[:2])
        assert (data.op_type, maker(data.input[0])) == ("DequantizeLinear", "QuantizeLinear")
        assert weight.op_type == "DequantizeLinear" and constants[weight.input[0]].dtype == np.int8
        assert weight.attribute[0].i == (node.op_type in ("ConvTranspose", "MatMul"))
        assert all(constants[bias].dtype == np.float32 for bias in node.input[2:])
    sums = [node for node in graph.node if node.op_type == "Add" and not constants.keys() & set(node.input)]
    end = "Conv" if transforms else "BatchNormalization"
    assert (len(layers), [[*map(maker, node.input)] for node in sums]) == (8, [[end, "DequantizeLinear"]] * 2)
    assert sums[0].input[1] == layers[1].input[0]  # the block's input is rounded once
    # The inputs of the layers, of which two are one tensor, and the projection's result.
    assert sum(node.op_type == "QuantizeLinear" for node in graph.node) == 8

    simulated = run(prepared, images)
    assert error(run(Session(path), images), simulated) < 0.1 * error(simulated, run(model, images)) < 0.005


def test_a_shortcut_keeps_its_readers_scale_through_training():
    images = torch.randn(4, 3, 12, 12)
    prepared = calibrated(residual_blocks(), images, "onnx-tensorrt")
    prepared(images).square().sum().backward()
    quantization = quantization_of(prepared)
    assert quantization.outputs["3.conv2/shortcut"].quantizer is quantization.layers["3.conv1"].input.quantizer
    assert quantization.outputs["4.conv2/shortcut"].quantizer.log_gain.grad != 0


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"extends": "onnx-tensorrt", "activations": {"granularity": "token"}}, "TensorRT has no form for dynamic"),
        ({"extends": "onnx-tensorrt", "activations": {"bits": 16}}, "TensorRT has no form for int16 inputs"),
        ({"extends": "onnx-cnn", "activations": {"bits": 16}}, "ONNX Runtime has no form for int16 inputs"),
        ({"extends": "onnx-qnn", "activations": "none"}, "back end has no form for a weight or an input that"),
    ],
)
def test_what_the_target_cannot_take_is_refused(tmp_path, recipe, message):
    with pytest.raises(QuantplanError, match=message):
        quant.quantize(nn.Sequential(nn.Linear(4, 4)), [torch.randn(8, 4)], tmp_path / "model.onnx", recipe)


def test_the_check_says_that_tensorrt_was_not_run_and_a_zero_point_that_was_edited_in_is_refused(tmp_path):
    model, batches = nn.Sequential(nn.ReLU(), nn.Linear(4, 4)), [torch.randn(24, 4)]
    outcome = quant.quantize(model, batches, tmp_path / "model.onnx", "onnx-tensorrt")
    assert outcome.checked_by.endswith("TensorRT itself was not run") and "time" not in outcome.figures
    layer = outcome.plan.layers["1"]
    assert layer.single_sided and layer.input.signed
    layer.input = layer.input.model_copy(update={"signed": False})
    with pytest.raises(QuantplanError, match="unsigned or asymmetric inputs"):
        quant.quantize(model, batches, tmp_path / "model.onnx", plan=outcome.plan)


def padded_and_normalized():
    """As a detector's transform has them, in float before the first layer."""

    def forward(m, x):
        batch = x.new_zeros(len(x), 3, 16, 16)
        batch[:, :, :12, :12] = (x - 0.5) / 0.25
        return m.head(F.mish(m.stem(batch)).mean((2, 3)))

    return Lambda(forward, stem=nn.Conv2d(3, 8, 3), head=nn.Linear(8, 4))


def faded():
    """Its outputs are all bias, which the back end must not overflow."""
    return Lambda(lambda m, x: m.head(x.flatten(1) * 1e-6), head=nn.Linear(432, 500))


@needs_npu
@pytest.mark.parametrize(
    ("build", "wide"),
    [(Cnn, None), (Mobile, "half_way"), (residual_blocks, "4.conv1"), (padded_and_normalized, None), (faded, None)],
)
def test_qualcomms_back_end_runs_the_whole_file(tmp_path, build, wide):
    model, rules = build(), [{"match": wide, "activations": {"bits": 16}}] if wide else []
    path, prepared, images = exported(tmp_path, model, {"extends": "onnx-qnn", "rules": rules})
    expected = run(model, images)
    with npu.on_npu(path) as session:
        assert not session.fallbacks and not session.needs_newer_chip
        assert list(session.shapes.values()) == [[1, 3, 12, 12]]
        found = torch.cat([session(image[None])[0] for image in images])
    assert error(found, expected) < max(2 * error(run(prepared, images), expected), 0.002) < 0.1


def with_a_fragile_input():
    """One channel is 200 times the others, and the next layer all but ignores it."""
    model = nn.Sequential(*(nn.Conv2d(8, 8, 1, bias=False) for _ in range(4)))
    model[1].weight.data[0] *= 200
    model[2].weight.data[:, 0] = 0
    return model


def test_tuning_gives_16_bits_to_the_fragile_input_and_leaves_nothing_in_float():
    model, batches = with_a_fragile_input(), [torch.randn(4, 8, 6, 6) for _ in range(6)]
    plan = quant.tune(model, batches, "onnx-qnn", float_macs=0.25, cache=False)
    assert [layer.input.bits for layer in plan.layers.values()] == [8, 8, 16, 8]
    assert plan.layers["2"].why.startswith("fragile") and plan.measured.tuned.float_macs == 0.25
    plain, tuned = (
        quant.prepare(model, each, batches[0]) for each in (quant.make_plan(model, batches[0], "onnx-qnn"), plan)
    )
    for each in (plain, tuned):
        quant.calibrate(each, batches)
    expected = run(model, batches[0])
    assert error(run(tuned, batches[0]), expected) < 0.1 * error(run(plain, batches[0]), expected)


@needs_npu
def test_the_check_runs_on_the_back_end_and_names_what_it_leaves_to_the_cpu(tmp_path, monkeypatch):
    model = Lambda(lambda m, x: (y := m.fc(x), y[y > -1e3]), fc=nn.Linear(4, 4))
    batches = list(torch.randn(18, 1, 4))
    outcome = quant.quantize(model, batches, tmp_path / "model.onnx", "onnx-qnn")
    assert outcome.checked_by.startswith("running the file on Qualcomm's back end")
    assert outcome.figures["cpu_fallbacks"] and any("NonZero" in each for each in outcome.warnings)

    monkeypatch.setattr(check, "_MOST_EMULATED_MACS", 32)
    assert ", and 2 of the samples on Qualcomm's" in quant.evaluate(model, outcome.path, batches).checked_by
    monkeypatch.setattr(npu, "is_installed", lambda: False)
    assert "not known to take the file" in quant.evaluate(model, outcome.path, batches).warnings[0]
    with pytest.raises(QuantplanError, match="only fixed sizes"):
        quant.quantize(model, batches, tmp_path / "other.onnx", "onnx-qnn", dynamic_axes={"*": [0]})


def test_16_bit_inputs_stay_in_float_in_another_toolkit():
    plan = quant.make_plan(nn.Sequential(nn.Linear(4, 4)), torch.randn(1, 4), {"skip": [], "activations": {"bits": 16}})
    [gap] = quant.export_plan(plan, "fms-mo").gaps
    assert (gap.exported, gap.why) == ("int8 / channel, input float", "it has no 16-bit integers")
