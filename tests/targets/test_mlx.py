"""Under the mlx target, a plan has only what mlx-lm loads."""

import pytest
import torch
from hypothesis import given

import quant
from quant.targets import TARGETS
from tests import zoo
from tests.targets.test_vllm import DOWN, INPUTS, WEIGHTS, Q, plan_for

MLX = TARGETS["mlx"]


@given(WEIGHTS, INPUTS)
@pytest.mark.parametrize("name", ["odd", "uneven", "Llama4"])
def test_any_recipe_gives_a_plan_that_a_folder_holds(name, weight, inputs):
    settings = {"extends": "int8-attention", "weights": weight, "activations": inputs, "skip": []}
    asked, plan = plan_for(name, **settings, target="any"), plan_for(name, **settings, target="mlx")
    MLX.check(plan)
    assert plan.totals.quantized > asked.totals.quantized / 2
    assert plan.layers[Q].weight.bits >= quant.load_recipe(settings).weights.bits


def test_groups_fit_the_width_and_scales_have_the_models_type():
    plan = plan_for("odd", extends="mlx", weights={"bits": 7, "group_size": 128})
    assert str(plan.layers[Q].weight) == "affine8 / group 64, bfloat16 scales, gptq"
    assert not plan.layers[DOWN].quantized and any("multiple of 32" in each for each in plan.warnings)
    assert any("no affine7" in each for each in plan.warnings)
    offered = {(each.bits, each.group_size) for each in MLX.weight_choices(plan.layers[Q])}
    assert offered == {(bits, size) for bits in (2, 3, 4, 5, 6, 8) for size in (32, 64)}


def test_a_tied_table_gets_the_finer_of_its_two_settings():
    model, example = zoo.llama(tie_word_embeddings=True)
    recipe = {"extends": "mlx", "rules": [{"role": "last", "weights": {"bits": 6}}]}
    layers = quant.make_plan(model.to(torch.float16), example, recipe, "eager").layers
    weights = {str(layers[name].weight) for name in ("lm_head", "model.embed_tokens")}
    assert weights == {"affine6 / group 32, float16 scales, gptq"}
