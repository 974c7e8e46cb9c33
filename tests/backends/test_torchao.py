"""The real torchao runs our exports, and agrees with our replay of its matcher."""

import json

import pytest
import torch
from transformers import TorchAoConfig

from quant import export_plan, make_plan
from quant.plans.summary import in_bytes
from tests.backends.cases import INT8, build, plan_for, planned, predicted, relative_error, shared, torchao

# torchao does not run on the oldest torch that we support.
config_from_dict = pytest.importorskip("torchao.core.config").config_from_dict
quantize_ = pytest.importorskip("torchao.quantization").quantize_
TorchAOBaseTensor = pytest.importorskip("torchao.utils").TorchAOBaseTensor


def quantized_in(model):
    weights = {name: getattr(module, "weight", None) for name, module in model.named_modules()}
    return {name for name, weight in weights.items() if isinstance(weight, TorchAOBaseTensor)}


def run(name, data):
    model, _ = build(name)
    quantize_(model, config_from_dict(data), filter_fn=None)
    return model


@pytest.mark.parametrize(
    ("name", "recipe", "error"),
    [
        ("dense", "int8", 0.02),
        ("tied", "w8a8", 0.02),
        ("bert", "w8a8", 0.05),
        ("dense", {"extends": "w4a16", "weights": {"group_size": 16}}, 0.2),
        ("dense", {"weights": {"bits": 3}}, 0.4),
        ("dense", {"weights": {"format": "fp8"}, "activations": "none"}, 0.1),
        ("dense", {"activations": "none", "rules": [{"role": "embedding", "action": "quantize"}]}, 0.03),
        ("idle", "int8", 0.02),
    ],
)
def test_quantizes_the_plans_layers(name, recipe, error):
    plan = plan_for(name, recipe)
    model = run(name, json.loads(export_plan(plan, "torchao").text))
    assert quantized_in(model) == planned(plan)
    original, example = shared(name)
    with torch.no_grad():
        assert 0 < relative_error(model(**example).logits, original(**example).logits) < error


def test_each_layer_gets_its_own_bits_and_groups():
    rule = {"match": "*.down_proj", "weights": {"bits": 4, "group_size": 16}}
    plan = plan_for("dense", {"activations": "none", "rules": [rule]})
    mlp = run("dense", json.loads(export_plan(plan, "torchao").text)).model.layers[0].mlp
    assert (mlp.down_proj.weight.target_dtype, tuple(mlp.down_proj.weight.block_size)) == (torch.int4, (1, 16))
    assert (mlp.up_proj.weight.qdata.dtype, mlp.up_proj.weight.scale.numel()) == (torch.int8, 64)


def test_carries_zero_points_and_says_what_four_bits_will_take():
    plan = plan_for("dense", {"extends": "w4a16", "weights": {"group_size": 16, "asymmetric": True}})
    export = export_plan(plan, "torchao")
    model = run("dense", json.loads(export.text))
    weights = [model.get_submodule(name).weight for name in export.layers]
    assert all(weight.zero_point.any() for weight in weights)
    assert f"over {in_bytes(sum(weight.qdata.nbytes for weight in weights))} instead of" in export.notes[0]


@pytest.mark.parametrize(("bits", "dtype"), [(4, torch.bfloat16), (8, torch.float32)])
def test_scales_have_the_type_that_the_export_says(bits, dtype):
    model, example = build("dense")
    recipe = {"weights": {"bits": bits, "scale_type": "bfloat16"}, "activations": "none"}
    export = export_plan(make_plan(model.bfloat16(), example, recipe, "eager"), "torchao")
    quantize_(model, config_from_dict(json.loads(export.text)), filter_fn=None)
    assert model.model.layers[0].mlp.up_proj.weight.scale.dtype == dtype
    assert bool(export.gaps) == (dtype != torch.bfloat16)


def test_loads_fp8_inputs():
    """Running them needs a GPU."""
    config = config_from_dict(json.loads(export_plan(plan_for("dense", "fp8"), "torchao").text))
    assert config.fqn_to_config["model.layers.0.mlp.up_proj"].activation_dtype == torch.float8_e4m3fn


@pytest.mark.parametrize("name", ["gpt2", "experts", "cnn"])
def test_what_it_does_not_reach_is_reported(name):
    plan = plan_for(name)
    export = export_plan(plan, "torchao")
    lost = {gap.layer for gap in export.gaps if gap.in_float}
    assert lost
    assert quantized_in(run(name, json.loads(export.text))) == set(export.layers) == planned(plan) - lost


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("gpt2", INT8),
        ("experts", INT8),
        ("dense", torchao({"q_proj": INT8, "model.layers.0.mlp.up_proj.weight": INT8})),
        ("dense", torchao({"_default": INT8, "lm_head": None, "re:.*0.*_proj": None})),
        ("deep", torchao({"re:model.layers.1.*proj": None, "re:.*_proj": INT8, "model.layers.1.mlp.up_proj": INT8})),
    ],
)
def test_replay_agrees(name, data):
    assert predicted(name, data) == quantized_in(run(name, data))


@pytest.mark.parametrize("skips", [None, ["v_proj"], ["lm_head", "model.layers.1"]])
def test_replay_agrees_through_transformers(skips, tmp_path):
    model, _ = shared("phi3")
    model.save_pretrained(tmp_path)
    config = TorchAoConfig(config_from_dict(INT8), modules_to_not_convert=skips)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=config)
    assert predicted("phi3", json.loads(config.to_json_string())) == quantized_in(loaded)
