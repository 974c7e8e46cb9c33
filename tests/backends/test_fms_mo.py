"""The real fms-model-optimizer runs our exports, and agrees with our replay. See `make test-toolkits`."""

import json

import pytest
import torch

from quant import export_plan
from tests.backends.cases import build, fms, plan_for, planned, predicted, relative_error, shared

fms_mo = pytest.importorskip("fms_mo")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # it leaves files behind

    def prepared(name, text, calibrate=False):
        model, example = build(name)
        (tmp_path / "recipe.json").write_text(text)
        config = fms_mo.qconfig_init(recipe="recipe.json")
        grouped = "qgroup" in config  # its calibration fails on group scales, which a training pass sets
        config["qmodel_calibration"] = int(calibrate and not grouped)
        fms_mo.qmodel_prep(model, [example] if calibrate else example, config)
        if grouped:
            output(model.train(), example)
        return model.eval()

    return prepared


def quantized_in(model):
    return {name: module for name, module in model.named_modules() if hasattr(module, "num_bits_weight")}


def output(model, example):
    with torch.no_grad():
        return model(**example).logits if isinstance(example, dict) else model(example)


@pytest.mark.parametrize(
    ("name", "recipe", "error"),
    [
        ("cnn", "int8", 0.05),
        ("cnn", "int4", 0.3),
        ("bert", "int8", 0.25),
        ("tied", "w8a8", 0.05),
        ("idle", "w8a8", 0.05),
        ("dense", "fp8", 0.1),
        ("dense", {"extends": "w4a16", "weights": {"group_size": 16}}, 0.2),
    ],
)
def test_quantizes_the_plans_layers(name, recipe, error, run):
    plan = plan_for(name, recipe)
    model = run(name, export_plan(plan, "fms-mo").text, calibrate=True)
    modules = quantized_in(model)
    assert modules.keys() == planned(plan)
    for layer_name, module in modules.items():
        layer = plan.layers[layer_name]
        assert module.num_bits_weight == layer.weight.bits
        assert module.num_bits_feature == (layer.input.bits if layer.input else 32)
        assert module.non_neg == bool(layer.input and not layer.input.signed)
    original, example = shared(name)
    assert 0 < relative_error(output(model, example), output(original, example)) < error


@pytest.mark.parametrize("name", ["gpt2", "experts"])
def test_what_it_does_not_reach_is_reported(name, run):
    plan = plan_for(name)
    export = export_plan(plan, "fms-mo")
    lost = {gap.layer for gap in export.gaps if gap.in_float}
    assert lost
    assert quantized_in(run(name, export.text)).keys() == planned(plan) - lost


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("cnn", {}),
        ("cnn", {"q1stlastconv": True, "qskip_layer_name": ["a"]}),
        ("deep", {"qlayer_name_pattern": ["model.layers.1"], "qskip_layer_name": ["model.layers.1.mlp"]}),
        ("dense", {"qlayer_name_pattern": [".*q_proj"], "qspecial_layers": {"lm_head": fms()}}),
    ],
)
def test_replay_agrees(name, settings, run):
    assert predicted(name, fms(**settings)) == quantized_in(run(name, json.dumps(fms(**settings)))).keys()
