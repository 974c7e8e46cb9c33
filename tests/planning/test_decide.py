import copy

import pytest
import torch
from torch import nn

import quant
from analyzer.capture import torchscript
from quant.plans.recipe import built_in_recipes
from tests import zoo
from tests.zoo import Lambda


def plan_of(make, **recipe):
    return quant.make_plan(*make(), recipe, "eager")


def skipped(plan):
    return [name for name, layer in plan.layers.items() if not layer.quantized]


def test_resnet50():
    plan = quant.make_plan(*zoo.vision("resnet50"))
    assert skipped(plan) == ["conv1", *(f"layer{n}.0.downsample.0" for n in range(1, 5)), "fc"]
    assert (plan.totals.skipped, plan.totals.quantized) == (6, 48)
    assert all(not layer.input.signed for layer in plan.layers.values() if layer.quantized)
    assert plan.frontend == ("jit" if torchscript.is_public() else "eager")


def test_bert_base_with_its_pooler():
    from transformers import BertConfig, BertModel

    with torch.device("meta"):
        model = BertModel(BertConfig())
    linears = [layer.action for layer in quant.make_plan(model, zoo.tokens()).layers.values() if layer.kind == "linear"]
    assert (linears.count("skip"), linears.count("quantize")) == (1, 72)


def mobilenet():
    return zoo.vision("mobilenet_v3_small")


@pytest.mark.parametrize("make", [zoo.residual, mobilenet, zoo.bert, zoo.gpt2, zoo.llama, zoo.mixtral])
def test_both_front_ends_and_no_weights_give_one_plan(make):
    model, example = make()
    traced = quant.make_plan(model, example, frontend="jit").to_yaml().replace("frontend: jit", "frontend: eager")
    assert quant.make_plan(model, example, frontend="eager").to_yaml() == traced
    hollow = copy.deepcopy(model).to("meta")
    if hasattr(hollow, "tie_weights"):
        hollow.tie_weights()  # moving to meta unties them
    assert quant.make_plan(hollow, example).to_yaml() == traced
    assert all(parameter.is_meta for parameter in hollow.parameters())


def test_both_front_ends_decide_alike_for_a_detector():
    model, example = zoo.detector(rpn_post_nms_top_n_test=8)
    traced, recorded = (quant.make_plan(model, example, frontend=name) for name in ("jit", "eager"))
    assert traced.layers == recorded.layers


def test_a_model_too_large_for_memory():
    from transformers import MixtralConfig, MixtralForCausalLM

    with torch.device("meta"):
        model = MixtralForCausalLM(MixtralConfig(num_hidden_layers=2, intermediate_size=2**20)).bfloat16()
    plan = quant.make_plan(model, zoo.tokens(), "w4a16")
    assert plan.totals.params == model.num_parameters() > 2e11
    assert plan.totals.bytes_before == 2 * model.num_parameters()
    assert plan.layers["model.layers.1.mlp.gate"].roles == ["router"]
    with pytest.raises(quant.QuantplanError, match="without weights"):
        quant.make_plan(model, zoo.tokens(), frontend="jit")


def test_without_weights_a_mask_still_selects():
    with torch.device("meta"):
        parts = {"a": nn.Linear(4, 2**15), "b": nn.Linear(2**15, 4)}
    model = Lambda(lambda s, x: s.b(s.a(x)[torch.arange(8) < 3]), **parts)
    assert quant.make_plan(model, torch.ones(8, 4)).layers["b"].size.macs == 3 * 4 * 2**15


def test_auto_records_a_model_that_cannot_be_traced(monkeypatch):
    monkeypatch.setattr(torchscript, "is_public", lambda: True)
    model = Lambda(lambda s, x: s.a(x).view(torch.int32), a=nn.Linear(2, 2))
    plan = quant.make_plan(model, torch.ones(2))
    assert (plan.frontend, list(plan.layers)) == ("eager", ["a"])
    assert "could not trace" in plan.warnings[0]
    with pytest.raises(quant.QuantplanError, match=r"cannot trace.*--frontend eager"):
        quant.make_plan(model, torch.ones(2), frontend="jit")


def test_later_rules_win_over_earlier_ones_and_over_roles():
    rules = [
        {"match": "*", "weights": {"bits": 4}},
        {"match": "re:[ab]", "weights": {"granularity": "tensor"}, "activations": None},
        {"match": "b", "action": "skip"},
        {"role": "first", "weights": {"bits": 8}, "activations": {"bits": 6}},
    ]
    layers = plan_of(zoo.residual, rules=rules).layers
    assert {name: (str(layer.weight), str(layer.input)) for name, layer in layers.items()} == {
        "stem": ("int8 / channel", "int6"),
        "a": ("int4 / tensor", "None"),
        "b": ("None", "None"),
        "side": ("int4 / channel", "uint8"),
        "head": ("int4 / channel", "uint8"),
    }
    assert layers["b"].why == "rule for b"


def test_skip_replaces_the_default_roles():
    assert skipped(plan_of(zoo.residual, skip=["shortcut"])) == ["side"]


def test_skip_wins_over_inherited_rules():
    assert skipped(plan_of(zoo.residual, extends="int4", skip=["shortcut"])) == ["side"]


def test_a_rule_can_select_by_the_op_before_a_layer():
    plan = plan_of(lambda: zoo.gpt2(num_hidden_layers=1), skip=[], rules=[{"after": "layer_norm", "action": "skip"}])
    assert skipped(plan) == ["transformer.h.0.attn.c_attn", "transformer.h.0.mlp.c_fc", "lm_head"]


def test_a_tower_can_be_skipped():
    def make():
        parts = {name: nn.Linear(2, 2) for name in ("eye", "ear", "joint")}
        return Lambda(lambda s, a, b: s.joint(s.eye(a) + s.ear(b)), **parts), (torch.ones(2), torch.ones(2))

    assert skipped(plan_of(make, skip=[], rules=[{"tower": "input_1", "action": "skip"}])) == ["ear"]
    with pytest.raises(quant.QuantplanError, match="towers: input_0, input_1"):
        plan_of(make, rules=[{"tower": "pixels", "action": "skip"}])


def test_a_lower_bound_gets_a_quantizer_that_uses_it():
    layer = plan_of(zoo.gpt2).layers["transformer.h.0.mlp.c_proj"]
    assert -0.171 < layer.input_range[0] < -0.17
    assert (layer.single_sided, layer.input.signed, layer.input.asymmetric) == (False, True, True)


def test_the_attention_products_can_be_set_apart():
    scores, context = list(plan_of(zoo.llama, matmuls={"context": {"bits": 4}}).matmuls.values())[:2]
    assert (scores.action, context.action) == ("skip", "quantize")
    assert (str(context.left.input), str(context.right.input)) == ("uint4", "int4")


def test_a_width_that_the_group_size_does_not_divide():
    plan = plan_of(zoo.llama, extends="w4a16", weights={"group_size": 64})
    assert str(plan.layers["model.layers.0.mlp.down_proj"].weight) == "int4 / group 64"
    assert str(plan.layers["model.layers.0.mlp.up_proj"].weight) == "int4 / channel"
    assert "group size 64 does not divide width 32" in plan.warnings[0]


def test_bytes_include_scales():
    def make():
        return nn.Sequential(nn.Linear(256, 10)), torch.ones(256)

    totals = plan_of(make, extends="w4a16", skip=[]).totals
    assert (totals.bytes_before, totals.bytes_after) == (2570 * 4, 2560 // 2 + 20 * 4 + 10 * 4)
    assert (totals.macs, totals.macs_quantized) == (2560, 1)


def test_a_quantized_head_leaves_its_tied_embedding_alone():
    default, head = plan_of(zoo.gpt2), plan_of(zoo.gpt2, rules=[{"match": "lm_head", "action": "quantize"}])
    assert default.totals.params == zoo.gpt2()[0].num_parameters()
    assert not head.layers["transformer.wte"].quantized
    assert "lm_head is tied to transformer.wte" in head.warnings[0]
    assert head.totals.bytes_after - default.totals.bytes_after == 100 * 32 + 100 * 4 + 4


def test_a_balanced_head_is_stored_apart_from_its_embedding():
    plain, balanced = (
        plan_of(zoo.gpt2, extends="w8a8", skip=[], activations={"balance": balance}).totals for balance in (0, 0.5)
    )
    columns = 2 * (3 * 32 + 128) + 32  # of all linears, each with its balance
    assert balanced.bytes_after - plain.bytes_after == 100 * 32 + 100 * 4 + columns * 4


def test_unreached_experts_get_their_siblings_decision():
    bank = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
    parts = {"bank": bank, "chooser": nn.Linear(4, 3), "stem": nn.Linear(4, 4), "head": nn.Linear(4, 4)}
    model = Lambda(lambda s, x: s.head(s.bank[int(s.chooser(y := s.stem(x).relu()).argmax())](y)), **parts)
    experts = [quant.make_plan(model, torch.ones(4)).layers[f"bank.{index}"] for index in range(3)]
    assert [str(layer.input) for layer in experts] == ["uint8"] * 3
    assert sum(layer.inferred for layer in experts) == 2


def test_the_fingerprint_follows_structure_not_values():
    def fingerprint(width, activation, dtype=torch.float32):
        model = nn.Sequential(nn.Linear(2, width), activation).to(dtype)
        return quant.make_plan(model, torch.ones(2)).model.fingerprint

    # Stored plans hold this value.
    assert fingerprint(3, nn.ReLU()) == fingerprint(3, nn.ReLU(), torch.float64) == "a08d810d8cdc588f"
    assert len({fingerprint(3, nn.ReLU()), fingerprint(4, nn.ReLU()), fingerprint(3, nn.Tanh())}) == 3


@pytest.mark.parametrize("name", built_in_recipes())
def test_every_built_in_recipe_plans(name):
    plan = quant.make_plan(*zoo.llama(), name, "eager")
    assert plan.layers["model.layers.0.mlp.up_proj"].quantized
    assert plan.recipe == name


@pytest.mark.parametrize("recipe", built_in_recipes())
def test_every_built_in_recipe_leaves_decoding_in_float(recipe):
    plan = quant.make_plan(*zoo.one_stage_detector(), recipe, "eager")
    assert not plan.layers["decode"].quantized
