"""Under the vllm target, a plan has only what vLLM serves."""

from functools import cache

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import analyzer
import quant
from quant import QuantplanError, load_recipe
from quant.formats.catalogue import FORMATS
from quant.planning.decisions import decide
from quant.plans.document import Document
from quant.plans.plan import plan_from
from quant.sources.models.saved_layout import saved_weights
from quant.targets import TARGETS
from tests import zoo
from tests.backends.cases import BUILDERS
from tests.pipeline.test_shared_state import SPARSE_ATTENTION
from tests.writers import served

VLLM = TARGETS["vllm"]
BLOCK = "model.layers.0"
Q, K, V, OUT = (f"{BLOCK}.self_attn.{each}_proj" for each in "qkvo")
GATE, UP, DOWN = (f"{BLOCK}.mlp.{each}_proj" for each in ("gate", "up", "down"))
STACKS = [f"model.layers.{block}.mlp.experts.{each}_proj" for block in (0, 1) for each in ("gate_up", "down")]


def in_bfloat16(model, example):
    return model.to(torch.bfloat16), example


MODELS = BUILDERS | {
    "odd": lambda: in_bfloat16(*zoo.llama(hidden_size=192, intermediate_size=80)),
    "wide": lambda: zoo.mixtral(hidden_size=256, intermediate_size=128, num_key_value_heads=1, num_attention_heads=4),
    "uneven": lambda: zoo.mixtral(hidden_size=128, intermediate_size=96),
}


@cache
def examined(name):
    model, example = MODELS[name]()
    return analyzer.analyze(analyzer.capture(model, example, "eager")), saved_weights(model)


def plan_for(name, **recipe):
    facts, saved = examined(name)
    return decide(facts, load_recipe({"extends": "vllm-w4a16", **recipe}), saved=saved)


def weights(plan, *names):
    return {str(plan.layers[name].weight) for name in names}


def test_finds_what_is_fused():
    fused = VLLM.fused(plan_for("mixed"))
    assert [Q, K, V] in fused and [GATE, UP] in fused and STACKS[2:] in fused
    assert [f"model.layers.1.mlp.shared_expert.{each}_proj" for each in ("gate", "up")] in fused
    assert len(fused) == 5


def test_experts_that_are_planned_alike_stay_alike():
    assert STACKS in VLLM.fused(plan_for("uneven"))
    fused = VLLM.fused(plan_for("uneven", rules=[{"match": STACKS[0], "weights": {"bits": 8}}]))
    assert STACKS[:2] in fused and STACKS[2:] in fused


def test_groups_fit_the_width_and_scales_have_the_models_type():
    plan = plan_for("odd")
    assert weights(plan, Q, OUT, UP) == {"int4 / group 64, bfloat16 scales, gptq"}
    assert weights(plan, DOWN) == {"int4 / channel, bfloat16 scales, gptq"}
    assert weights(plan_for("uneven"), *STACKS) == {"int4 / group 32, gptq"}


def test_fused_layers_share_the_most_precise_setting():
    plan = plan_for("dense", rules=[{"match": V, "weights": {"bits": 6}}, {"match": UP, "action": "skip"}])
    assert [plan.layers[name].weight.bits for name in (Q, K, V, OUT)] == [8, 8, 8, 4]
    assert not plan.layers[GATE].quantized
    assert any(GATE in warning and "stay in float" in warning for warning in plan.warnings)


def test_experts_get_dynamic_inputs_and_balance_is_dropped():
    plan = plan_for("uneven", extends="int8", target="vllm")
    assert (str(plan.layers[Q].input), str(plan.layers[STACKS[1]].input)) == ("int8", "int8 dynamic / token")
    plan = plan_for("dense", extends="vllm-w8a8", activations={"balance": 0.5})
    assert plan.layers[Q].input.balance == 0
    assert any("smooth" in warning for warning in plan.warnings)


@pytest.mark.parametrize(
    ("name", "cause"), [("gpt2", "Conv1D"), ("GptOss", "one tensor"), ("tied", "tied weight"), ("mixed", "routers")]
)
def test_what_the_format_cannot_hold_stays_in_float(name, cause):
    plan = plan_for(name, rules=[{"match": "*", "action": "quantize"}])
    assert any(cause in layer.why and not layer.quantized for layer in plan.layers.values())
    assert any(cause in warning for warning in plan.warnings)


def test_a_transform_that_changes_the_models_code_is_refused():
    with pytest.raises(QuantplanError, match="cannot follow merge_linears"):
        plan_for("dense", transforms=["merge_linears"])


def test_an_edited_plan_is_warned_of():
    plan = plan_for("dense")
    assert VLLM.warnings(plan) == []
    plan.layers[K].weight = plan.layers[K].weight.model_copy(update={"bits": 3})
    assert [("int3" in text, "as one" in text) for text in VLLM.warnings(plan)] == [(True, False), (False, True)]


def test_tuning_is_offered_only_what_marlin_takes():
    layer = plan_for("odd").layers[Q]
    offered = {(w.bits, w.asymmetric, w.group_size, w.scale_type) for w in VLLM.weight_choices(layer)}
    kinds = ((4, False), (4, True), (8, False))
    assert offered == {(*kind, size, "bfloat16") for kind in kinds for size in (None, 32, 64)}


SCALES = st.sampled_from(
    [{"granularity": "tensor"}, {"granularity": "channel"}, *({"group_size": n} for n in (16, 128))]
)
WEIGHTS = st.one_of(
    st.builds(
        lambda bits, asym, per: {"bits": bits, "asymmetric": asym, **per}, st.integers(2, 8), st.booleans(), SCALES
    ),
    SCALES.map(lambda per: {"format": "fp8", **per}),
    SCALES.map(lambda per: {"format": "affine", "bits": 3, **per}),
    st.sampled_from([{"format": "fp8", "granularity": "block", "group_size": size} for size in (32, 128)]),
    st.sampled_from([{"format": name} for name, row in FORMATS.items() if row.blocks]),
)
INPUTS = st.sampled_from(
    [
        *("none", {}, {"bits": 4}, {"mode": "dynamic"}, {"granularity": "token", "balance": 0.5}, {"group_size": 32}),
        *({"format": name} for name in ("fp8", "nvfp4", "mxfp4")),
    ]
)


@settings(max_examples=150)
@given(
    st.sampled_from(["odd", "uneven", "mixed", "bert", "Llama4"]),
    WEIGHTS,
    INPUTS,
    st.sampled_from(["vllm", "vllm-only"]),
)
def test_any_recipe_gives_a_plan_that_is_served(name, weight, inputs, target):
    recipe = {"extends": "int8", "weights": weight, "activations": inputs, "skip": ["router"]}
    asked, plan = plan_for(name, **recipe), plan_for(name, **recipe, target=target)
    is_unmeasured = weight.get("format") == "mxfp4" and inputs != {"format": "mxfp4"}
    assert [each for each in VLLM.warnings(plan) if not (is_unmeasured and "MXFP4 kernels" in each)] == []
    assert plan_from(Document("plan", yaml.safe_load(plan.to_yaml()))).layers == plan.layers
    assert not any(VLLM.refusal(layer) for layer in plan.layers.values() if layer.quantized)
    bits = weight.get("bits") or FORMATS[weight["format"]].bits
    assert all(layer.weight.bits >= bits for layer in plan.layers.values() if layer.quantized)
    assert plan.totals.quantized > asked.totals.quantized / 2


@pytest.mark.parametrize("frontend", ["jit", "eager"])
@pytest.mark.parametrize(
    ("name", "heads"),
    [
        ("BertForSequenceClassification", ["bert.pooler.dense"]),
        ("XLMRobertaForSequenceClassification", ["classifier.dense"]),
        ("ModernBertForSequenceClassification", ["head.dense"]),
        ("LlamaForCausalLM", []),
    ],
)
def test_the_layers_after_the_last_block_stay_in_float(name, heads, frontend):
    plan = quant.make_plan(*zoo.language(name, pad_token_id=0), {"target": "vllm", "skip": ["last"]}, frontend)
    in_float = [name for name, layer in plan.layers.items() if layer.kind == "linear" and not layer.quantized]
    assert in_float[:-1] == heads == [name for name, layer in plan.layers.items() if "head" in layer.roles]


def test_the_layers_that_only_feed_a_top_k_stay_in_float():
    plan = quant.make_plan(*zoo.language("DeepseekV32ForCausalLM", **SPARSE_ATTENTION), "vllm-w8a16", "eager")
    attention = {name: layer for name, layer in plan.layers.items() if "self_attn" in name}
    assert sum("indexer" in name for name in attention) == 6
    assert all(layer.quantized != ("indexer" in name) for name, layer in attention.items())


def test_blocks_are_kept_where_they_fit_and_both_loaders_read_them():
    both, only = (plan_for("wide", extends="vllm-fp8-block", target=each) for each in ("vllm", "vllm-only"))

    def scales(plan, name):
        return plan.layers[name].weight.granularity, plan.layers[name].input.granularity

    assert scales(both, OUT) == scales(only, STACKS[0]) == ("block", "group")
    assert scales(both, Q) == scales(both, STACKS[0]) == ("channel", "token")  # k and v have 64 rows each


def test_a_rule_can_give_some_layers_fp8_beside_nvfp4():
    rule = {"match": "*.o_proj", "weights": {"format": "fp8"}, "activations": {"format": "fp8", "granularity": "token"}}
    layers = plan_for("wide", extends="vllm-nvfp4-w4a4", rules=[rule]).layers
    assert [str(layers[name].input) for name in (Q, OUT)] == ["nvfp4", "fp8 dynamic / token"]
    assert str(layers[OUT].weight) == "fp8 / channel, gptq"


def test_mxfp4_without_its_inputs_is_warned_of():
    assert not VLLM.warnings(plan_for("wide", extends="vllm-mxfp4"))
    assert (
        "rounds these layers' inputs too"
        in VLLM.warnings(plan_for("wide", extends="vllm-mxfp4", activations="none"))[0]
    )


@pytest.mark.parametrize("frontend", ["jit", "eager"])
@pytest.mark.parametrize(
    ("family", "cached"), [("Llama", 4), ("Phi3", 4), ("GptOss", 4), ("Llava", 4), ("DeepseekV3", 0)]
)
def test_the_cache_is_the_keys_and_values_of_the_language_model(family, cached, frontend):
    plan = quant.make_plan(*served.build(family), {"extends": "vllm-fp8", "kv_cache": "fp8"}, frontend)
    names = [name for name, product in plan.matmuls.items() if product.reads_fp8_cache]
    assert len(names) == cached and not any("vision" in name for name in names)
    latent = [name for name, layer in plan.layers.items() if "latent" in layer.roles]
    assert latent == [f"model.layers.{block}.self_attn.kv_b_proj" for block in (0, 1) if not cached]
    assert any("KV cache stays in float" in each for each in plan.warnings) == (not cached)


def test_the_cache_outlasts_other_settings_for_products_and_is_warned_of_where_a_file_has_none():
    plan = plan_for("wide", kv_cache="fp8", matmuls={"scores": {"bits": 8}})
    assert all(product.reads_fp8_cache for product in plan.matmuls.values())
    for recipe in ("mlx", "gguf", "onnx-transformer"):
        plan = plan_for("wide", extends=recipe, kv_cache="fp8", transforms=[])
        assert any("KV cache stays in float" in each for each in plan.warnings)
        assert not any(product.reads_fp8_cache for product in plan.matmuls.values())
