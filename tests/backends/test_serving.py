"""`check` reads compressed-tensors configs as their loaders do, and says what it could not judge."""

import pytest

import quant
from tests.backends.cases import compressor, findings, plan_for, predicted, shared

INT8 = {"num_bits": 8, "strategy": "channel"}
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
ROUTERS = ["lm_head", r"re:.*\.gate$"]


def saved(ignore, *groups):
    numbered = {f"group_{index}": {"targets": targets, "weights": how} for index, (targets, how) in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": numbered, "ignore": ignore}


def kinds(name, file):
    return [finding.kind for finding in findings(name, file)]


def test_a_saved_config_may_use_the_checkpoints_names():
    assert kinds("GPTNeoX", saved(["embed_out"], (["Linear"], INT8))) == []
    config = saved(["lm_head", "model.layers.0.block_sparse_moe.gate", r"re:.*\.w[123]$"], (["Linear"], INT8))
    assert kinds("experts", config) == []
    assert not any("experts" in name for name in predicted("experts", config))


def test_a_recipe_may_not():
    assert kinds("GPTNeoX", compressor(ignore=["embed_out"])) == ["no-match", "head"]
    assert "no-match" in kinds("experts", compressor(targets=[r"re:.*\.w[123]$"], ignore=ROUTERS))


def test_targets_that_miss_the_saved_experts_are_flagged():
    (finding,) = findings("experts", compressor(targets=["re:.*_proj$"], ignore=ROUTERS))
    assert finding.kind == "unserved" and "block_sparse_moe.experts.{0-3}.w1" in finding.message
    assert kinds("experts", compressor(targets=["re:.*_proj$", r"re:.*\.w[123]$"], ignore=ROUTERS)) == []


def test_a_blocks_experts_need_one_scheme():
    (finding,) = findings("experts", saved(ROUTERS, (["Linear"], INT4), ([r"re:.*\.w2$"], INT8)))
    assert finding.kind == "unserved" and len(finding.layers) == 4


def test_an_edited_plan_is_held_to_its_target():
    plan = plan_for("dense", "vllm-w4a16")
    assert kinds("dense", plan) == []
    layer = plan.layers["model.layers.0.mlp.down_proj"]
    layer.weight = layer.weight.model_copy(update={"bits": 3})
    assert kinds("dense", plan) == ["unserved"]


def test_an_unusual_kernel_is_only_a_warning():
    with pytest.warns(UserWarning, match="usual kernels do not take int3"):
        assert quant.check(*shared("dense"), saved(["lm_head"], (["Linear"], INT4 | {"num_bits": 3}))) == []


def test_a_layer_that_never_ran_is_named_and_its_width_is_judged():
    config = saved(["lm_head"], (["Linear"], INT4), (["spare"], INT4 | {"group_size": 64}))
    with pytest.warns(UserWarning, match="never ran .* spare. The file quantizes 1 of them"):
        (finding,) = quant.check(*shared("idle"), config)
    assert (finding.kind, finding.layers) == ("group-size", ("spare",))
