"""Under the llama.cpp target, a plan has only what a GGUF file holds."""

import pytest
import torch
from torch import nn

import quant
from quant import QuantplanError
from quant.formats.catalogue import FORMATS
from quant.targets import TARGETS
from tests import zoo

TARGET = TARGETS["llama.cpp"]


def plan_for(model, example, **settings):
    return quant.make_plan(model, example, {"extends": "gguf", **settings}, "eager")


def types(plan):
    return {name: layer.weight.format if layer.quantized else None for name, layer in plan.layers.items()}


def widths():
    with torch.device("meta"):
        sizes = [(256, 96), (96, 40), (40, 256), (256, 8)]
        return nn.Sequential(*(nn.Linear(*each) for each in sizes)), torch.ones(1, 256)


@pytest.mark.parametrize(
    ("wanted", "wide", "narrow"),
    [
        ({"format": "q2_k"}, "q2_k", "iq4_nl"),
        ({"format": "iq4_xs"}, "iq4_xs", "iq4_nl"),
        ({"format": "q5_k"}, "q5_k", "q5_0"),
        ({"format": "q6_k"}, "q6_k", "q8_0"),
        ({"format": "mxfp4"}, "mxfp4", "mxfp4"),
        ({"format": "int", "bits": 4, "group_size": 128}, "iq4_xs", "iq4_nl"),
        ({"format": "fp8", "bits": 8}, "q8_0", "q8_0"),
    ],
    ids=str,
)
def test_a_type_gives_way_to_the_nearest_that_fits_also_without_weights(wanted, wide, narrow):
    plan = plan_for(*widths(), weights=wanted)
    assert list(types(plan).values()) == [wide, narrow, None, "q6_k"]
    assert plan.layers["1"].weight.rounding == "gptq"
    assert narrow == wanted["format"] or f"{narrow}, as " in plan.layers["1"].why
    assert [warning.rpartition(": ")[2] for warning in plan.warnings] == ["2.", "1."]


@pytest.mark.parametrize("recipe", ["int8", "w4a16", "int8-attention", "fp8"])
def test_any_recipe_settles_on_what_is_not_refused(recipe):
    plan = plan_for(*zoo.mixtral(), extends=recipe, target="llama.cpp", skip=[])
    assert [name for name, kind in types(plan).items() if not kind] == [f"model.layers.{n}.mlp.gate" for n in (0, 1)]
    assert not any(TARGET.refusal(layer) for layer in plan.layers.values() if layer.quantized)
    assert not any(product.quantized for product in plan.matmuls.values())


def test_a_tied_weight_has_one_type_and_positions_stay_in_float():
    plan = plan_for(*zoo.gpt2(hidden_size=256, num_hidden_layers=1))
    assert [types(plan)[name] for name in ("transformer.wte", "lm_head", "transformer.wpe")] == ["q6_k", "q6_k", None]
    assert TARGET.fused(plan) == [["transformer.wte", "lm_head"]]
    assert not plan.warnings


def test_convolutions_stay_in_float():
    plan = plan_for(nn.Sequential(nn.Conv1d(32, 32, 1), nn.Linear(32, 4)), torch.ones(1, 32, 32))
    assert types(plan) == {"0": None, "1": "q8_0"}


def test_tuning_is_offered_every_type_that_fits():
    plan = plan_for(*widths())
    wide, narrow = ([each.format for each in TARGET.weight_choices(plan.layers[name])] for name in "01")
    assert set(wide) == FORMATS.keys() - {"int", "affine", "fp8", "nvfp4"}
    assert set(narrow) == {"mxfp4", "iq4_nl", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0"}


def test_transforms_are_refused():
    with pytest.raises(QuantplanError, match="cannot follow smooth"):
        plan_for(*zoo.llama(), transforms=["smooth"])
