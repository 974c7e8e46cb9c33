import copy

import pytest
import torch
from torch import nn

import quant
from analyzer.capture.inputs import tensors_in
from quant.transforms.smooth import update_smoothing
from tests import zoo
from tests.marks import needs_sliced_falcon
from tests.transforms.checks import assert_close, replay, run, transformed
from tests.transforms.families import FAMILIES, expected_pairs, family, randomised, second_block


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_sliced_falcon] * (name == "falcon")) for name in FAMILIES]
)
def test_the_right_pairs_keep_the_logits(name):
    model, example = family(name)
    plan = quant.make_plan(model, example, frontend="eager")
    assert second_block(plan) == expected_pairs(name)
    result = quant.transform(model, example, [{"smooth": {"cache": True}}], batches=[zoo.tokens(12, 2)])
    assert result.steps[0].edits == [[pair.producer, *pair.consumers] for pair in plan.smoothing]
    for pair in plan.smoothing:
        before, after = (each.get_submodule(pair.producer).weight for each in (model, result.model))
        assert not torch.allclose(before, after)
    assert_close(run(result.model, other := zoo.tokens(11, 2)), run(model, other))


@pytest.mark.parametrize("alpha", [0.0, 0.5, 0.8])
def test_the_scales_are_smoothquants(alpha):
    model = randomised(nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 5)))
    model[0].weight.data[2] = 50
    batches = [torch.randn(4, 3, 6) for _ in range(3)]
    smoothed = transformed(model, batches[0], [{"smooth": {"alpha": alpha}}], batches=batches).model
    scales = model[0](torch.cat(batches)).abs().amax((0, 1)) ** alpha / model[1].weight.abs().amax(0) ** (1 - alpha)
    assert torch.allclose(smoothed[1].weight, model[1].weight * scales)
    assert torch.allclose(smoothed[0].bias, model[0].bias / scales)


def test_a_dead_channel_keeps_its_scale():
    model = randomised(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)))
    model[0].bias.data[1] = -100
    smoothed = transformed(model, torch.randn(8, 4), "smooth").model
    assert torch.equal(smoothed[2].weight[:, 1], model[2].weight[:, 1])


@pytest.mark.parametrize("alpha", [0.0, 0.5, 1.0])
@pytest.mark.parametrize(("gain", "column"), [(1, 0), (0, 1), (0, 0), (1e-9, 1), (1, 1e-9)])
@pytest.mark.parametrize("loudness", [1e-3, 30])
def test_a_dead_or_pruned_channel_widens_no_range(alpha, gain, column, loudness):
    def peaks(gain, column):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16)), torch.randn(64, 16)
        model[0].weight.data.fill_(loudness)[3] *= gain
        model[1].weight.data[:, 3] *= column
        smoothed = quant.transform(model, x, [{"smooth": {"alpha": alpha}}]).model
        return torch.stack([smoothed[0](x).abs().max(), smoothed[1].weight.abs().max()])

    assert (peaks(gain, column) <= 1.001 * peaks(1, 1)).all()


def test_a_returned_cache_stays_as_it_was_unless_asked():
    model, example = family("llama")
    result = quant.transform(model, example, "smooth")
    assert "cache" in result.declined["smooth"]["model.layers.0.self_attn.o_proj"]
    assert_close(tensors_in(result.model(**example)), tensors_in(model(**example)))


def test_fused_encoder_layers_are_observed():
    model = randomised(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=True))
    assert transformed(model, torch.randn(2, 3, 8), "smooth").steps[0].edits == [
        ["norm1", "self_attn.in_proj_weight"],
        ["self_attn.in_proj_weight", "self_attn.out_proj"],
        ["norm2", "linear1"],
        ["linear1", "linear2"],
    ]


@pytest.mark.parametrize("name", ["gemma2", "llama"])
def test_half_precision(name):
    model, example = family(name)
    result = quant.transform(model.bfloat16(), example, "smooth")
    assert_close(run(result.model, example), run(model, example), 0.03)


@pytest.mark.parametrize(
    ("batches", "message"),
    [([], "no batches"), ([torch.full((2, 4), torch.nan)], "input of 1 has NaN"), ([torch.ones(2, 5)], "failed on a")],
)
def test_bad_batches_are_explained(batches, message):
    with pytest.raises(quant.QuantplanError, match=message):
        quant.transform(nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4)), torch.randn(2, 4), "smooth", batches=batches)


@pytest.mark.parametrize("later", [[], ["fuse_bias"], ["merge_linears"]])
def test_a_replayed_smooth_gets_its_scales_later(later):
    (model, example), batches = family("opt"), [zoo.tokens(9, 2)]
    transforms = ["smooth", *later]
    waiting = copy.deepcopy(model)
    replay(waiting, quant.make_plan(model, example, {"transforms": transforms}).transforms, example)
    waiting = copy.deepcopy(waiting)
    assert update_smoothing(waiting, batches)
    at_once = quant.transform(model, example, transforms, batches=batches).model
    assert_close(list(waiting.parameters()), list(at_once.parameters()))
    assert not update_smoothing(model, batches)
