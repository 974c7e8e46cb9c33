"""Transforms in recipes and plans."""

import copy

import pytest
import torch
from torch import nn

import quant
from tests import zoo
from tests.transforms.checks import assert_close, replay, run
from tests.transforms.families import family, randomised

CASES = {
    "folded": (zoo.residual, ["fold_batchnorm", "fuse_bias"]),
    "channels last": (lambda: zoo.vision("mobilenet_v3_small"), ["fold_batchnorm", "to_nhwc"]),
    "merged": (zoo.llama, ["smooth", "merge_linears"]),
    "fused": (zoo.gpt2, ["div_to_mul", {"smooth": {"alpha": 0.8}}, "fuse_bias"]),
}


def decisions(plan):
    return {name: (layer.action, layer.input_range, layer.size.channels) for name, layer in plan.layers.items()}


@pytest.mark.parametrize("name", CASES)
def test_a_plan_keeps_the_names_and_replays(name, tmp_path):
    build, transforms = CASES[name]
    model, example = build()
    state = copy.deepcopy(randomised(model).state_dict())
    plain = quant.make_plan(model, example, frontend="eager")
    plan, traced = (quant.make_plan(model, example, {"transforms": transforms}, each) for each in ("eager", "jit"))
    assert list(model.state_dict()) == list(state)
    assert all(torch.equal(tensor, state[key]) for key, tensor in model.state_dict().items())
    assert decisions(plan) == decisions(plain) and plan.model.fingerprint == plain.model.fingerprint
    assert plan.shared_inputs == plain.shared_inputs and plan.warnings == plain.warnings
    assert plan.model_copy(update={"frontend": "jit"}).to_yaml() == traced.to_yaml()

    plan.save(tmp_path / "plan.yaml")
    steps = replay(twin := copy.deepcopy(model), quant.load_plan(tmp_path / "plan.yaml").transforms, example)
    assert [step.edits for step in steps] == [record.edits for record in plan.transforms]
    assert_close(run(twin, example), run(model, example))

    with torch.device("meta"):
        hollow = build()[0]
    assert quant.make_plan(hollow, example, {"transforms": transforms}, "eager").to_yaml() == plan.to_yaml()


@pytest.mark.parametrize("first", [[], ["fold_batchnorm"]])
def test_channels_last_gives_the_same_plan(first):
    model, example = zoo.vision()
    plain, converted = (quant.make_plan(model, example, {"transforms": first + more}) for more in ([], ["to_nhwc"]))
    assert converted.layers == plain.layers and converted.shared_inputs == plain.shared_inputs


def test_only_the_recorded_edits_are_replayed():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    example = torch.randn(2, 3, 4, 4)
    (record,) = quant.make_plan(model, example, {"transforms": ["fold_batchnorm"]}).transforms
    assert record.edits == [["0", "1"], ["2", "3"]] and model[1].training
    record.edits = [["2", "3"]]
    replay(model, [record], example)
    assert [type(model[i]) for i in (1, 3)] == [nn.BatchNorm2d, nn.Identity] and model[1].training
    with pytest.raises(quant.QuantplanError, match="cannot be applied to 2, 3"):
        replay(model, [record], example)


def test_smoothing_needs_no_weights():
    model, example = family("gemma2", tie_word_embeddings=False)
    pairs = quant.make_plan(model, example).smoothing
    assert quant.make_plan(model.to("meta"), example).smoothing == pairs
    assert (pairs[0].offset, pairs[0].module, pairs[0].aligned) == (1, "Gemma2RMSNorm", True)
    assert not pairs[1].aligned  # values are repeated for grouped queries


def test_a_recipe_names_the_line_of_an_unknown_transform(tmp_path):
    (tmp_path / "r.yaml").write_text("transforms:\n  - smooth: {alpha: 0.6}\n  - fold_bn\n")
    with pytest.raises(quant.QuantplanError, match=r"line 3.*Did you mean 'fold_batchnorm'"):
        quant.load_recipe(tmp_path / "r.yaml")
