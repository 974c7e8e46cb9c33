from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import quant
from quant import QuantplanError
from quant.runtime.quantization import quantization_of
from quant.writers.onnx.session import Session, planned_layers
from tests import zoo
from tests.marks import needs_sound_exporter
from tests.runtime.support import calibrated, error, everything, run


class Exported:
    def __init__(self, folder, model, example, recipe, batches=None):
        self.path, self.model = folder / "model.onnx", model
        self.prepared = calibrated(model, example, recipe, batches)
        quant.export_onnx(self.prepared, example, self.path)
        onnx.checker.check_model(self.path, full_check=True)
        self.file, self.session = onnx.load(self.path), Session(self.path)
        assert {node.domain for node in self.file.graph.node} == {""}

    def gap(self, example):
        """From the simulation to the runtime, as a share of the way from the float model to the simulation."""
        simulated = run(self.prepared, example)
        return error(run(self.session, example), simulated) / error(simulated, run(self.model, example))

    def in_float(self):
        planned = {name for name, layer in quantization_of(self.prepared).plan.layers.items() if layer.quantized}
        return planned - {name for name, is_integer in planned_layers(self.path).items() if is_integer}

    def kernels(self):
        return Counter(node.op_type for node in self.optimized().node)

    def optimized(self):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(self.path.with_name("optimized.onnx")), 3
        onnxruntime.InferenceSession(self.path, options)
        return onnx.load(options.optimized_model_filepath).graph


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        self.block = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.ReLU6(), nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)
        )
        self.tail, self.head = nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"), nn.Linear(8, 10)
        for norm in (self.stem[1], self.block[3]):
            for tensor in (norm.weight, norm.bias, norm.running_mean):
                nn.init.normal_(tensor)
            nn.init.uniform_(norm.running_var, 0.5, 2)
            norm.weight.data[0], norm.bias.data[0] = 1e-12, 0.5  # a dead channel, whose bias overflows 32 bits

    def forward(self, x):
        x = self.stem(x)
        y = self.block(x)
        y += x
        return self.head(F.silu(self.tail(y.relu_())).mean((2, 3)))


def test_a_cnn_stays_in_integers_and_is_simulated(tmp_path):
    images = torch.randn(8, 3, 12, 12)
    made = Exported(tmp_path, Cnn().eval(), images[:1], "onnx-cnn", [images])
    kernels = made.kernels()
    assert (kernels["QLinearConv"], kernels["QLinearAdd"], kernels["Conv"], kernels["Relu"]) == (4, 1, 0, 0)
    assert not made.in_float()
    assert made.gap(images[:5]) < 0.001


@needs_sound_exporter
def test_the_default_recipe_keeps_skipped_layers_in_float(tmp_path):
    model, images = Cnn().eval(), torch.randn(8, 3, 12, 12)
    made = Exported(tmp_path, model, images[:1], "int8", [images])
    assert planned_layers(made.path) == {"block.2": True, "tail": True}
    assert error(run(made.session, images), run(model, images)) < 0.02
    stored = [onnx.numpy_helper.to_array(each) for each in made.file.graph.initializer]
    assert any(np.array_equal(each, model.head.weight.detach()) for each in stored)


@needs_sound_exporter
@pytest.mark.parametrize(("make", "recipe"), [(zoo.gpt2, "onnx-transformer"), (zoo.bert, "w8a8")])
def test_a_transformer_takes_any_batch_and_length(tmp_path, make, recipe):
    model, example = make(num_hidden_layers=1)
    made = Exported(tmp_path, model, example, recipe, [zoo.tokens(16, 4)])
    assert [each.name for each in made.file.graph.input] == list(example)
    assert [each.name for each in made.file.graph.output] == ["logits"]
    assert not made.in_float()
    padded = zoo.tokens(13, 3)
    padded["attention_mask"][0, 5:] = 0
    assert max(made.gap(each) for each in (padded, zoo.tokens(1), example)) < 0.3


def test_every_input_setting_and_weight_layout(tmp_path):
    inputs = [
        *({"mode": "static", "asymmetric": asymmetric} for asymmetric in (True, False)),
        *(
            {"mode": "dynamic", "granularity": granularity, "asymmetric": asymmetric, "balance": balance}
            for granularity in ("tensor", "token")
            for asymmetric, balance in [(True, 0), (False, 0.5), (True, 0.5)]
        ),
    ]
    settings = [{"activations": each} for each in inputs]
    settings += [{"weights": {"bits": 4, "rounding": "gptq"}}, {"weights": {"granularity": "tensor"}}]
    layers = nn.ModuleList(nn.Linear(16, 8) for _ in range(2 * len(settings)))
    model = zoo.Lambda(
        lambda m, x: torch.stack([layer(x.relu() if index % 2 else x) for index, layer in enumerate(m.all)]), all=layers
    )
    rules = [{"match": f"all.{index}", **settings[index // 2]} for index in range(len(layers))]
    x = torch.randn(3, 7, 16) * torch.rand(16)
    made = Exported(tmp_path, model.eval(), x, everything(rules=rules))
    assert not made.in_float()
    assert made.gap(x[:2, :5]) < 0.01


def test_an_axis_that_the_code_fixes_is_fixed_in_the_file(tmp_path):
    model = zoo.Lambda(lambda m, x: sum(m.fc(x[:, step]) for step in range(x.shape[1])), fc=nn.Linear(4, 4))
    made = Exported(tmp_path, model.eval(), torch.randn(2, 3, 4), "onnx-transformer")
    axes = made.file.graph.input[0].type.tensor_type.shape.dim
    assert [axis.dim_param or axis.dim_value for axis in axes] == ["batch", 3, 4]


@pytest.mark.parametrize(
    ("function", "length", "message"),
    [
        (lambda m, x: m.fc(x[:, -1] if x.shape[1] > 8 else x.mean(1)), 6, "only for sequence <= 8"),
        (lambda m, x: m.fc(x[:, -1] if x.shape[1] > 8 else x.mean(1)), 12, "only for sequence >= 9"),
        (lambda m, x: m.fc(x.mean(1)) / len(x), 6, "fixes its batch size"),
    ],
)
def test_code_that_depends_on_a_size_is_reported(tmp_path, function, length, message):
    with pytest.warns(UserWarning, match=message):
        Exported(
            tmp_path, zoo.Lambda(function, fc=nn.Linear(4, 4)).eval(), torch.randn(2, length, 4), "onnx-transformer"
        )


@pytest.mark.parametrize("reduce_range", [False, True])
@pytest.mark.parametrize(
    ("layer", "shape", "inputs"),
    [
        (nn.Linear(64, 8, bias=False), (4, 64), {"mode": "static"}),
        (nn.Linear(64, 8, bias=False), (4, 64), {"granularity": "token"}),
        (nn.Conv2d(64, 8, 1, bias=False), (2, 64, 4, 4), {"mode": "static"}),
    ],
)
def test_the_largest_products_do_not_saturate(tmp_path, layer, shape, inputs, reduce_range):
    nn.init.ones_(layer.weight)
    model, x = nn.Sequential(nn.ReLU(), layer).eval(), torch.ones(shape)
    made = Exported(tmp_path, model, x, everything(weights={"reduce_range": reduce_range}, activations=inputs))
    assert not made.in_float()
    assert error(run(made.session, x), run(model, x)) < 0.01
    # A processor with VNNI never saturates, so this also looks at what its kernels are given.
    stored = map(onnx.numpy_helper.to_array, made.optimized().initializer)
    [codes] = (each for each in stored if each.size == layer.weight.numel())
    assert (codes.dtype, codes.max()) == ((np.int8, 64) if reduce_range else (np.uint8, 255))


def test_weight_only_tables_and_matrices_are_stored_packed(tmp_path):
    model = nn.Sequential(nn.Embedding(256, 64), nn.Linear(64, 256), nn.Linear(256, 64), nn.Linear(64, 256)).eval()
    model[3].weight = model[0].weight
    rules = [{"match": name, "weights": {"bits": 4, "group_size": 32}} for name in "12"]
    ids = torch.randint(256, (2, 5))
    made = Exported(tmp_path, model, ids, everything(activations="none", rules=rules))
    assert made.gap(ids) < 0.2
    assert made.path.stat().st_size < 256 * 64 * (1 + 2 * 0.5) + 12_000


@needs_sound_exporter
def test_attention_with_packed_weights_and_quantized_products(tmp_path):
    model, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(2, 5, 16)
    made = Exported(tmp_path, model, x, everything(extends="int8-attention"))
    assert not made.in_float()
    assert made.gap(torch.randn(3, 7, 16)) < 0.1


@needs_sound_exporter
def test_layers_without_an_integer_kernel_are_right_and_are_named(tmp_path):
    parts = {
        "table": nn.Embedding(10, 32),
        "up": nn.ConvTranspose1d(32, 4, 2, groups=2),
        "dynamic": nn.Conv1d(4, 4, 1),
        "rnn": nn.GRU(4, 4, batch_first=True),
    }
    model = zoo.Lambda(lambda m, x: m.rnn(m.dynamic(m.up(m.table(x).mT)).mT)[0], **parts).eval()
    rules = [
        {"match": "table", "weights": {"bits": 4, "group_size": 16}},
        {"match": "dynamic", "activations": {"granularity": "token"}},
    ]
    made = Exported(tmp_path, model, torch.randint(10, (1, 5)), everything(rules=rules))
    assert made.in_float() == {"up", "dynamic", "rnn"}
    assert not made.file.graph.output[0].type.tensor_type.shape.dim[1].dim_value
    assert made.gap(torch.randint(10, (3, 7))) < 0.01


@pytest.mark.parametrize(
    ("make", "recipe", "message"),
    [
        (zoo.residual, "fp8", r"fp8 weights \(a, b\)"),
        (zoo.residual, {"rules": [{"match": "b", "weights": {"bits": 3}}]}, r"int3 weights \(b\)"),
        (zoo.residual, "int4", r"int4 inputs \(a, b\)"),
        (zoo.residual, {"transforms": ["to_nhwc"]}, r"to_nhwc \(stem"),
        (zoo.mixtral, "w8a8", r"fused experts \(model.layers.0.mlp.experts"),
    ],
)
def test_what_onnx_cannot_express_is_refused_by_layer(tmp_path, make, recipe, message):
    model, example = make()
    with pytest.raises(QuantplanError, match=message):
        quant.export_onnx(calibrated(model, example, recipe), example, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@needs_sound_exporter
def test_a_failed_export_keeps_the_old_file(tmp_path):
    model = zoo.Lambda(lambda m, x: m.fc(x) if x.sum() > 0 else -m.fc(x), fc=nn.Linear(4, 4))
    x, path = torch.ones(2, 4), tmp_path / "model.onnx"
    path.write_text("old")
    with pytest.raises(QuantplanError, match="not calibrated: fc"):
        quant.export_onnx(quant.prepare(model, quant.make_plan(model, x, everything(), "eager"), x), x, path)
    with pytest.raises(QuantplanError, match="cannot export this model"):
        quant.export_onnx(calibrated(model, x, everything()), x, path)
    assert path.read_text() == "old"
