import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import quant
from analyzer import Opaque
from quant import QuantplanError
from quant.plans.specs import InputSpec, WeightSpec
from quant.runtime.quantization import quantization_of
from tests import zoo
from tests.runtime.support import affine, calibrated, error, everything, run, symmetric
from tests.zoo import Lambda

close = torch.testing.assert_close
W4A4 = everything(weights={"bits": 4}, activations={"bits": 4})


def fp8(tensor, axes=()):
    scale = tensor.abs().amax(axes, keepdim=True) / 448
    return (tensor / scale).to(torch.float8_e4m3fn).float() * scale


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("granularity", ["tensor", "channel", "group"])
def test_weights_are_rounded_as_planned(bits, granularity):
    model = nn.Linear(16, 6, bias=False)
    setting = {"group_size": 4} if granularity == "group" else {"granularity": granularity}
    prepared = calibrated(model, torch.eye(16), everything(weights={"bits": bits, **setting}, activations="none"))
    rows = model.weight.detach().reshape({"tensor": (1, -1), "channel": (6, -1), "group": (-1, 4)}[granularity])
    close(run(prepared, torch.eye(16)).T, symmetric(rows, bits, 1).reshape(6, 16))


@pytest.mark.parametrize(("bits", "largest_code"), [(8, 64), (4, 7)])
def test_a_reduced_range_narrows_int8_alone(bits, largest_code):
    model, weights = nn.Linear(16, 6, bias=False), {"bits": bits, "reduce_range": True}
    prepared = calibrated(model, torch.eye(16), everything(weights=weights, activations="none"))
    step = model.weight.detach().abs().amax(1, keepdim=True) / largest_code
    close(run(prepared, torch.eye(16)).T, (model.weight.detach() / step).round() * step)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ({"bits": 4}, lambda x: symmetric(x, 4)),
        ({"bits": 4, "asymmetric": True}, lambda x: affine(x, 4)),
        ({"bits": 4, "signed": False}, lambda x: affine(x.relu(), 4)),
        ({"bits": 5, "mode": "dynamic"}, lambda x: symmetric(x, 5)),
        ({"bits": 5, "granularity": "token"}, lambda x: symmetric(x, 5, -1)),
        ({"bits": 3, "granularity": "token", "asymmetric": True}, lambda x: affine(x, 3, -1)),
        ({"format": "fp8", "granularity": "token"}, lambda x: fp8(x, -1)),
    ],
)
@pytest.mark.filterwarnings("ignore:These inputs went outside")
def test_inputs_are_rounded_as_a_plan_edited_by_hand_says(setting, expected):
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(2, 5, 8) + 0.5
    plan = quant.make_plan(model, x, "int8", "eager")
    plan.layers["0"] = plan.layers["0"].model_copy(update={"action": "quantize", "input": InputSpec(**setting)})
    prepared = quant.prepare(model, plan, x)
    quant.calibrate(prepared, [x])
    close(run(prepared, x), run(model, expected(x)))


def test_fp8_weights_and_a_group_size_that_leaves_a_rest():
    model, eye = nn.Linear(10, 3, bias=False), torch.eye(10)
    weight, plan = model.weight.detach(), quant.make_plan(model, eye, everything(activations="none"), "eager")
    plan.layers[""].weight = WeightSpec(format="fp8")
    close(run(quant.prepare(model, plan, eye), eye).T, fp8(weight, 1))
    plan.layers[""].weight = WeightSpec(bits=3, group_size=4)
    expected = torch.cat([symmetric(part, 3, 1) for part in weight.split(4, 1)], 1)
    close(run(quant.prepare(model, plan, eye), eye).T, expected)


def with_weight(function, *shape):
    return Lambda(function, w=nn.Parameter(torch.randn(shape)))


def conv1d():
    from transformers.pytorch_utils import Conv1D

    return Conv1D(5, 4)


@pytest.mark.parametrize(
    ("make", "shape", "summed"),
    [
        (lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), (2, 4, 5, 5), (1, 2, 3)),
        (lambda: nn.Conv1d(4, 4, 3, padding="same", padding_mode="circular", groups=4), (2, 4, 5), (1, 2)),
        (lambda: nn.Conv3d(4, 2, 2), (4, 3, 3, 3), (1, 2, 3, 4)),
        (lambda: nn.ConvTranspose2d(4, 6, 2), (2, 4, 5, 5), (0, 2, 3)),
        (conv1d, (2, 3, 4), 0),
        (lambda: nn.LSTM(4, 3, 2, bidirectional=True), (5, 2, 4), 1),
        (lambda: nn.GRUCell(4, 3), (2, 4), 1),
        (lambda: with_weight(lambda m, x: x @ m.w.T, 6, 4), (3, 4), 1),
        (lambda: with_weight(lambda m, x: m.w @ x, 6, 4), (4, 3), 1),
        (lambda: with_weight(lambda m, x: torch.einsum("bi,io->bo", x, m.w), 4, 6), (3, 4), 0),
        (lambda: with_weight(lambda m, x: torch.bmm(x, m.w), 3, 4, 6), (3, 2, 4), 1),
        (lambda: with_weight(lambda m, x: F.linear(x, m.w[0]) + F.linear(x, m.w[1]), 2, 6, 4), (3, 4), 2),
        (lambda: with_weight(lambda m, x: F.linear(weight=m.w.to(x.dtype), input=x), 6, 4), (3, 4), 1),
        (lambda: Lambda(lambda m, x: F.linear(x, m.child.weight), child=nn.Linear(4, 6)), (3, 4), 1),
    ],
)
def test_every_way_to_use_a_weight_is_quantized(make, shape, summed):
    model, x = make().eval(), torch.randn(shape)
    expected = copy.deepcopy(model)
    for weight in expected.parameters():
        if weight.dim() > 1:
            weight.data = symmetric(weight.data, 4, summed)
    close(run(calibrated(model, x, W4A4), x), run(expected, symmetric(x, 4)))


def test_a_grouped_transposed_convolution_has_a_scale_for_each_output_channel():
    model, x = nn.ConvTranspose1d(4, 6, 3, groups=2), torch.randn(1, 4, 5)
    weight = torch.cat([symmetric(group, 4, (0, 2)) for group in model.weight.detach().chunk(2)])
    close(run(calibrated(model, x, W4A4), x), F.conv_transpose1d(symmetric(x, 4), weight, model.bias, groups=2))


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, lambda m: prune.l1_unstructured(m, "weight", 0.3)])
def test_a_computed_weight_is_quantized(wrap):
    model, x = nn.Sequential(wrap(nn.Linear(16, 4, bias=False))), torch.randn(3, 16)
    prepared = calibrated(model, x, W4A4)
    weight = run(prepared, torch.eye(16) * x.abs().max()).T / x.abs().max()
    assert error(weight, model[0].weight.detach()) > 0.02
    close(run(prepared, x), symmetric(x, 4) @ weight.T)


@pytest.mark.parametrize("need_weights", [False, True])
def test_packed_attention_weights_and_both_products(need_weights):
    attention = nn.MultiheadAttention(8, 1, batch_first=True)
    model = Lambda(lambda m, x: m.attention(x, x, x, need_weights=need_weights), attention=attention).eval()
    x = torch.randn(2, 5, 8)
    dynamic = {"bits": 4, "mode": "dynamic"}
    recipe = everything(weights={"bits": 4}, activations=dynamic, matmuls={"scores": dynamic, "context": dynamic})
    projected = F.linear(symmetric(x, 4), symmetric(attention.in_proj_weight, 4, 1), attention.in_proj_bias)
    query, key, value = (symmetric(part, 4) for part in projected.chunk(3, -1))
    mixed = affine((query @ key.mT / 8**0.5).softmax(-1), 4) @ value
    expected = F.linear(symmetric(mixed, 4), symmetric(attention.out_proj.weight, 4, 1), attention.out_proj.bias)
    close(run(calibrated(model, x, recipe), x), expected)


@pytest.mark.parametrize(
    "options",
    [{"is_causal": True}, {"attn_mask": torch.ones(5, 5).tril(-1).bool()}, {"attn_mask": torch.eye(5), "scale": 0.1}],
)
def test_opened_attention_keeps_its_options(options):
    def forward(m, x):
        x = m.fc(x)
        return F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], enable_gqa=True, **options)

    model, x = Lambda(forward, fc=nn.Linear(8, 8)), torch.randn(2, 4, 5, 8)
    assert 0 < error(run(calibrated(model, x, "int8-attention"), x), run(model, x)) < 0.02


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_fused_experts(implementation):
    model, example = zoo.mixtral(experts_implementation=implementation, num_hidden_layers=1)
    only = [{"match": "*", "action": "skip"}, {"kind": "experts", "weights": {"bits": 3}}]
    expected = copy.deepcopy(model)
    for weight in expected.model.layers[0].mlp.experts.parameters():
        weight.data = symmetric(weight.data, 3, 2)
    weights_only = run(calibrated(model, example, {"rules": only, "activations": "none"}), example)
    close(weights_only, run(expected, example))
    both = run(calibrated(model, example, {"rules": only, "activations": {"bits": 3, "granularity": "token"}}), example)
    assert 1e-4 < error(both, weights_only) < 0.1


@pytest.mark.parametrize(("table_bits", "head_bits"), [(4, 4), (4, None), (None, 4), (3, 6)])
def test_each_reader_of_a_tied_weight_follows_its_own_entry(table_bits, head_bits):
    model, ids = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10, bias=False)), torch.arange(10)
    weight = model[1].weight = model[0].weight
    settings = {"0": table_bits, "1": head_bits}
    rules = [{"match": name, "weights": {"bits": bits}} for name, bits in settings.items() if bits]
    table, head = (symmetric(weight, bits, 1) if bits else weight for bits in settings.values())
    close(run(calibrated(model, ids, {"rules": rules, "activations": "none"}), ids), table @ head.T)


def test_a_declared_custom_op_is_quantized():
    @torch.library.custom_op("runtime_test::project", mutates_args=())
    def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x @ weight.T

    model, x = with_weight(lambda m, x: project(x, m.w), 6, 4), torch.randn(3, 4)
    opaque = [Opaque("runtime_test::project", "linear")]
    prepared = quant.prepare(model, quant.make_plan(model, x, W4A4, "eager", opaque=opaque), x, opaque=opaque)
    quant.calibrate(prepared, [x])
    close(run(prepared, x), symmetric(x, 4) @ symmetric(model.w, 4, 1).T)


def test_a_shared_input_has_one_quantizer_until_the_plan_parts_it():
    model, example = zoo.llama(num_hidden_layers=1)
    plan = quant.make_plan(model, example, "int8", "eager")

    def distinct():
        layers = quantization_of(quant.prepare(model, plan, example)).layers
        return len({layers[f"model.layers.0.self_attn.{each}_proj"].input.quantizer for each in "qkv"})

    assert distinct() == 1
    plan.layers["model.layers.0.self_attn.k_proj"].input = InputSpec(bits=4)
    assert distinct() == 2


def test_balance_rescues_a_layer_with_one_loud_channel():
    model, x = nn.Linear(32, 32), torch.randn(64, 32)
    x[:, 0] *= 200
    model.weight.data[:, 0] /= 200
    plain, balanced = (
        error(
            run(calibrated(model, x, everything(activations={"mode": "dynamic", "balance": share})), x), run(model, x)
        )
        for share in (0, 0.5)
    )
    assert balanced < 0.02 < 0.5 < plain


@pytest.mark.parametrize(
    "function", [lambda s, x: F.linear(s.fc(x), s.fc.weight.t()), lambda s, x: F.linear(x[:, :4], s.fc.weight[:6, :4])]
)
def test_a_weight_that_is_read_transposed_or_in_part_is_not_balanced(function):
    model, x = Lambda(function, fc=nn.Linear(16, 8)), torch.randn(8, 16)
    balanced, plain = (
        run(calibrated(model, x, everything(activations={"mode": "dynamic", "balance": share})), x)
        for share in (0.5, 0)
    )
    assert torch.equal(balanced, plain)


@pytest.mark.parametrize(
    "transforms", [["merge_linears"], ["fuse_bias"], ["smooth"], ["div_to_mul", "smooth", "merge_linears"]]
)
def test_a_transformed_language_model_is_quantized_and_generates(transforms):
    model, example = zoo.llama(num_hidden_layers=1, attention_bias=True)
    before = copy.deepcopy(model.state_dict())
    plan = quant.make_plan(model, example, {"extends": "int8-attention", "transforms": transforms}, "eager")
    prepared = quant.prepare(model, plan, example)
    assert quant.calibrate(prepared, [example]) == []
    assert 1e-4 < error(run(prepared, example), run(model, example)) < 0.05
    assert prepared.generate(**example, max_new_tokens=3, min_new_tokens=3).shape == (1, 11)
    close(model.state_dict(), before, rtol=0, atol=0)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("transform", ["fold_batchnorm", "to_nhwc"])
def test_a_transformed_cnn_is_quantized(transform):
    model, x = zoo.residual()
    prepared = calibrated(model, x, everything(transforms=[transform]))
    assert quant.calibrate(prepared, [x]) == []
    assert 1e-4 < error(run(prepared, x), run(model, x)) < 0.03


def test_copies_are_independent_and_half_precision_works():
    model, x = zoo.residual()
    prepared = calibrated(model, x, "onnx-cnn")
    expected = run(prepared, x)
    copies = copy.deepcopy(prepared), pickle.loads(pickle.dumps(prepared))
    prepared.a.weight.data.mul_(0.5)
    assert error(run(prepared, x), expected) > 0.01
    for each in copies:
        assert torch.equal(run(each, x), expected)
    with torch.inference_mode():
        assert error(copies[0].bfloat16()(x.bfloat16()).float(), expected) < 0.05
    copies[0](x.bfloat16()).sum().backward()


def test_a_failure_in_the_model_leaves_nothing_active():
    model, x = zoo.residual()
    prepared = calibrated(model, x, "int8")
    with pytest.raises(RuntimeError):
        prepared(x[:, :2])
    assert not torch.overrides._get_current_function_mode_stack()


def test_wrong_plans_are_refused():
    model, x = zoo.residual()
    plan = quant.make_plan(model, x, "int8", "eager")
    with pytest.raises(QuantplanError, match="made for another model"):
        quant.prepare(nn.Conv2d(3, 3, 1), plan, x)
    with pytest.raises(QuantplanError, match="already prepared"):
        quant.prepare(quant.prepare(model, plan, x), plan, x)
    with pytest.raises(QuantplanError, match=r"'sied'.*'side'"):
        quant.prepare(model, plan.model_copy(update={"layers": {"sied": plan.layers["side"]}}), x)
    plan.layers["stem"] = plan.layers["a"]
    with pytest.raises(QuantplanError, match="stem is single-sided"):
        quant.prepare(model, plan, x)


def test_training_recovers_accuracy_and_learns_the_scales():
    x = torch.randn(512, 8)
    labels = (x @ torch.randn(8, 4)).argmax(1)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))

    def train(model):
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(100):
            optimizer.zero_grad()
            F.cross_entropy(model(x), labels).backward()
            optimizer.step()

    def accuracy(model):
        return (run(model, x).argmax(1) == labels).float().mean()

    train(model)
    prepared = calibrated(model, x, everything(weights={"bits": 2}, activations={"bits": 4}))
    quantizers = quantization_of(prepared).quantizers
    before, scales = accuracy(prepared), [each.scale.detach().clone() for each in quantizers]
    train(prepared)
    assert accuracy(prepared) > before + (accuracy(model) - before) / 2 > before + 0.05
    assert all(not torch.equal(each.scale, old) for each, old in zip(quantizers, scales, strict=True))


def test_gradients_pass_straight_through():
    model, x = nn.Linear(8, 4), torch.randn(5, 8, requires_grad=True)
    prepared = calibrated(model, x.detach(), W4A4)
    prepared(x).sum().backward()
    close(prepared.weight.grad, symmetric(x, 4).sum(0).expand(4, 8))
    close(x.grad, symmetric(model.weight, 4, 1).sum(0).expand(5, 8))


def test_integer_convolutions_train_as_their_float_form_does():
    model, x = zoo.residual()
    gradients = []
    for target in ("any", "onnxruntime"):
        prepared = calibrated(model, x, everything(target=target, transforms=["fold_batchnorm"]))
        prepared(x).square().sum().backward()
        assert all(parameter.grad is not None for parameter in prepared.parameters())
        gradients.append(torch.cat([prepared.a.weight.grad.flatten(), prepared.b.bias.grad]))
    assert error(*gradients) < 0.15
