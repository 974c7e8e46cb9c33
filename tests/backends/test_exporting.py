import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

from quant import QuantplanError, export_plan, make_plan
from quant.backends.toolkits import NAMES
from tests.backends.cases import findings, plan_for, planned, predicted, replayed, shared
from tests.zoo import Lambda

ALONE = {"activations": "none"}
SCALING = ("llm-compressor", "torchao", "fms-mo")


@pytest.mark.parametrize("recipe", ["int8", "w4a16", "fp8"])
@pytest.mark.parametrize("name", ["dense", "tied", "idle", "gpt2", "distilbert", "t5", "gemma2", "mixed", "cnn"])
def test_exports_select_the_plans_layers_and_pass_check(name, recipe):
    plan = plan_for(name, recipe)
    for toolkit in sorted({*NAMES} - {"llama.cpp"}):  # whose file names no layers, so `check` cannot read it
        export = export_plan(plan, toolkit)
        data = yaml.safe_load(export.text)
        found = findings(name, data)
        assert {finding.kind for finding in found} <= {"unserved"}, toolkit
        assert not found or any("vLLM" in note for note in export.notes)
        parts = replayed(name, data).parts
        lost = {gap.layer for gap in export.gaps if gap.in_float}
        assert {parts[part].layer for part in predicted(name, data)} == set(export.layers) == planned(plan) - lost


def test_a_gap_has_its_cause_and_its_share_of_the_bytes():
    model, _ = shared("gpt2")
    gap = next(gap for gap in export_plan(plan_for("gpt2"), "torchao").gaps if gap.layer.endswith("0.mlp.c_fc"))
    size = model.transformer.h[0].mlp.c_fc.weight.nbytes
    assert (gap.in_float, gap.why, gap.bytes) == (True, "it passes over Conv1D", size)
    assert gap.share == pytest.approx(size / sum(parameter.nbytes for parameter in model.parameters()))


@pytest.mark.parametrize(
    ("toolkit", "recipe", "exported"),
    [
        ("torchao", "int8", "int8 / channel, input int8 dynamic / token"),
        ("torchao", {"extends": "w8a8", "weights": {"rounding": "gptq"}}, "int8 / channel, input int8 dynamic / token"),
        ("llm-compressor", {"weights": {"reduce_range": True}}, "int8 / channel, input int8"),
        ("bitsandbytes", {"weights": {"bits": 3}}, "int4 / group 64, input float"),
        ("fms-mo", {"weights": {"bits": 3}, "activations": {"bits": 6}}, "int4 / channel, input int8"),
        ("bitsandbytes", {**ALONE, "weights": {"bits": 4, "group_size": 32}}, "int4 / group 64, input float"),
        ("fms-mo", {"weights": {"asymmetric": True}}, "int8 / channel, input int8"),
        ("fms-mo", {**ALONE, "weights": {"format": "q5_1"}}, "int8 / group 32, input float"),
        ("torchao", {**ALONE, "weights": {"format": "nvfp4"}}, "int4 / group 16, input float"),
        ("llm-compressor", {**ALONE, "weights": {"format": "iq4_nl"}}, "int4 / group 32, input float"),
        *((to, {**ALONE, "weights": {"scale_type": "float16"}}, "int8 / channel, input float") for to in SCALING),
        ("llm-compressor", {**ALONE, "weights": {"format": "mxfp4"}}, None),
        ("torchao", {**ALONE, "weights": {"asymmetric": True}}, None),
        ("torchao", "w8a8", None),
        ("llm-compressor", "int8", None),
        ("fms-mo", "int8", None),
    ],
)
def test_a_changed_setting_is_reported(toolkit, recipe, exported):
    plan = plan_for("dense", recipe)
    gaps = {gap.layer: (gap.in_float, gap.exported) for gap in export_plan(plan, toolkit).gaps}
    assert gaps == (dict.fromkeys(planned(plan), (False, exported)) if exported else {})


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("toolkit", "layers"), [("torchao", ["own"]), ("llm-compressor", ["own"]), ("bitsandbytes", []), ("fms-mo", [])]
)
def test_subclasses_and_weights_that_a_parent_reads(toolkit, layers):
    model = Lambda(lambda m, x: m.own(m.attn(x, x, x)[0]), attn=nn.MultiheadAttention(8, 2), own=Doubled(8, 8))
    export = export_plan(make_plan(model, torch.randn(3, 8), {"skip": []}), toolkit)
    assert export.layers == layers
    assert {gap.layer for gap in export.gaps if gap.in_float} >= {"attn.in_proj_weight", "attn.out_proj"}


def modifiers(plan):
    return yaml.safe_load(export_plan(plan, "llm-compressor").text)["quant_stage"]["quant_modifiers"]


def test_smoothquant_for_inputs_and_awq_for_weights_alone():
    block = "model.layers.0"
    norm, consumers = f"{block}.pre_feedforward_layernorm", [f"{block}.mlp.gate_proj", f"{block}.mlp.up_proj"]
    assert [consumers, norm] in modifiers(plan_for("gemma2", "w8a8"))["SmoothQuantModifier"]["mappings"]
    weights_only = modifiers(plan_for("gemma2", "w4a16"))
    assert list(weights_only) == ["AWQModifier", "QuantizationModifier"]
    assert {"smooth_layer": norm, "balance_layers": consumers} in weights_only["AWQModifier"]["mappings"]


def test_a_plan_without_smoothing_has_no_mappings():
    assert list(modifiers(plan_for("dense").model_copy(update={"smoothing": []}))) == ["QuantizationModifier"]


def test_notes_say_what_else_is_left_out():
    assert "input_layernorm" in export_plan(plan_for("nemotron"), "llm-compressor").notes[0]
    assert "two activations" in export_plan(plan_for("dense", "int8-attention"), "torchao").notes[0]
    assert "fold_batchnorm" in export_plan(plan_for("cnn", {"transforms": ["fold_batchnorm"]}), "fms-mo").notes[0]
    assert export_plan(plan_for("dense"), "llm-compressor").notes == []


@pytest.mark.parametrize(
    ("name", "recipe", "words"),
    [
        ("experts", "int8", "static int8 inputs on experts"),
        ("dense", "int4", "int4 weights with static int4 inputs"),
        ("dense", {"extends": "w8a8", "weights": {"bits": 6}}, "int6 weights with dynamic int8 inputs"),
        ("dense", {**ALONE, "weights": {"granularity": "tensor"}}, "integer weights per tensor"),
    ],
)
def test_export_and_check_say_what_vllm_refuses(name, recipe, words):
    export = export_plan(plan_for(name, recipe), "llm-compressor")
    assert any(f"vLLM refuses {words}" in note for note in export.notes)
    (finding,) = findings(name, yaml.safe_load(export.text))
    assert finding.kind == "unserved" and words in finding.message


def test_targets_take_experts_under_their_saved_names():
    groups = modifiers(plan_for("experts", "vllm-w8a8"))["QuantizationModifier"]["config_groups"]
    patterns = [target[3:] for target in groups["group_0"]["targets"] if target.startswith("re:")]
    for projection in ("w1", "w2", "w3"):
        assert any(re.match(each, f"model.layers.1.block_sparse_moe.experts.3.{projection}") for each in patterns)


@pytest.mark.parametrize("toolkit", ["llm-compressor", "bitsandbytes"])
def test_a_plan_that_does_not_know_its_checkpoint_gets_a_note(toolkit):
    plan = plan_for("experts", "vllm-w4a16")
    assert not any("Make the plan again" in note for note in export_plan(plan, toolkit).notes)
    plan.model.dtype = ""
    assert any("Make the plan again" in note for note in export_plan(plan, toolkit).notes)


def test_a_recipe_named_json_is_json(tmp_path):
    export_plan(plan_for("dense"), "llm-compressor", tmp_path / "recipe.json")
    assert "quant_stage" in json.loads((tmp_path / "recipe.json").read_text())


def test_merged_layers_are_refused():
    with pytest.raises(QuantplanError, match="merge_linears"):
        export_plan(plan_for("dense", {"transforms": ["merge_linears"]}), "torchao")


def test_an_unknown_toolkit_is_refused():
    with pytest.raises(QuantplanError, match="Did you mean 'llm-compressor'"):
        export_plan(plan_for("cnn"), "llmcompressor")


def test_needs_only_the_plans_file_and_no_torch(tmp_path):
    plan_for("experts").save(tmp_path / "plan.yaml")
    code = (
        f"import quant, sys; print(*(len(quant.export_plan(sys.argv[1], to).layers) for to in {NAMES}),"
        "'torch' in sys.modules)"
    )
    root = Path(__file__).parents[2]
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "plan.yaml"], cwd=root, text=True)
    assert printed.split() == ["8", "8", "12", "12", "8", "False"]
