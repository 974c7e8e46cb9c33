"""The real bitsandbytes runs our exports through transformers, and agrees with our replay of its matcher."""

import json

import pytest
import torch
from bitsandbytes.nn import Linear4bit, Linear8bitLt
from hypothesis import given
from hypothesis import strategies as st
from transformers import BitsAndBytesConfig
from transformers.quantizers.quantizers_utils import should_convert_module

from quant import export_plan, make_plan
from quant.backends.transformers_skips import skipped_by
from tests.backends.cases import bitsandbytes, build, plan_for, planned, predicted, relative_error, shared
from tests.marks import needs_current_matcher


def run(name, data, folder):
    model, _ = shared(name)
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, quantization_config=BitsAndBytesConfig.from_dict(data), device_map="cpu")


def quantized_in(model, kinds=(Linear4bit, Linear8bitLt)):
    return {name for name, module in model.named_modules() if isinstance(module, kinds)}


@pytest.mark.parametrize(
    ("name", "recipe", "kind"),
    [
        ("wide", "w4a16", Linear4bit),
        ("tied", "int8", Linear8bitLt),
        ("gpt2", "int8", Linear8bitLt),
        ("distilbert", "int8", Linear8bitLt),  # a plain `classifier` would also skip `pre_classifier`
    ],
)
def test_quantizes_the_plans_layers(name, recipe, kind, tmp_path):
    plan = plan_for(name, recipe)
    model = run(name, json.loads(export_plan(plan, "bitsandbytes").text), tmp_path)
    assert quantized_in(model) == quantized_in(model, kind) == planned(plan)
    original, example = shared(name)
    with torch.no_grad():
        assert 0 < relative_error(model(**example).logits, original(**example).logits) < 0.2


@pytest.mark.parametrize(
    ("name", "recipe", "endings"),
    [
        ("experts", "int8", {"gate_up_proj", "down_proj"}),
        ("t5", "int8", {"wo"}),
        ("dense", {"extends": "w4a16", "rules": [{"match": "*.o_proj", "weights": {"bits": 8}}]}, {"o_proj"}),
    ],
)
def test_what_it_does_not_reach_is_reported(name, recipe, endings, tmp_path):
    plan = plan_for(name, recipe)
    export = export_plan(plan, "bitsandbytes")
    lost = {gap.layer for gap in export.gaps if gap.in_float}
    assert {layer.rpartition(".")[2] for layer in lost} == endings
    assert quantized_in(run(name, json.loads(export.text), tmp_path)) == set(export.layers) == planned(plan) - lost


def test_four_bits_compute_in_the_models_type():
    model, example = build("wide")
    export = export_plan(make_plan(model.bfloat16(), example, "w4a16", "eager"), "bitsandbytes")
    assert BitsAndBytesConfig.from_dict(json.loads(export.text)).bnb_4bit_compute_dtype == torch.bfloat16


def test_a_layer_that_never_ran_stays_in_float():
    skips = json.loads(export_plan(plan_for("idle"), "bitsandbytes").text)["llm_int8_skip_modules"]
    assert not should_convert_module("spare", skips)


@pytest.mark.parametrize(
    ("name", "skips"),
    [("tied", ()), ("bert", ()), ("t5", ()), ("phi3", ("v_proj",)), ("deep", ("lm_head", "model.layers.1."))],
)
def test_replay_agrees(name, skips, tmp_path):
    assert predicted(name, bitsandbytes(*skips)) == quantized_in(run(name, bitsandbytes(*skips), tmp_path))


@needs_current_matcher
@given(st.lists(st.sampled_from(["a", "ab", "1", "10", ".", "_", ".*", "|", "$"]), min_size=1, max_size=4))
def test_any_entry_matches_as_in_transformers(pieces):
    names, entry = ["a", "ab", "a.1", "a.10", "a.1.ab", "a.10.a_ab", "ab.a"], "".join(pieces)
    assert skipped_by(entry, names) == [name for name in names if not should_convert_module(name, [entry])]
