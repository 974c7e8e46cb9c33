import copy
import itertools
import re

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import quant
from quant import QuantplanError
from quant.formats.catalogue import LATTICE_FORMATS
from quant.targets import TARGETS
from quant.tuning import search
from quant.tuning.damage import WeightDamage
from tests import zoo
from tests.tuning.models import average_bits, calibrated, chain, kl


def texts():
    return [zoo.tokens(12, 2) for _ in range(2)]


@pytest.fixture
def scored(monkeypatch):
    """One entry for each weight that is really scored."""
    weights, start = [], WeightDamage.__init__
    monkeypatch.setattr(WeightDamage, "__init__", lambda *arguments: weights.append(1) or start(*arguments))
    return weights


def test_bits_go_to_the_weak_layer_and_beat_the_uniform_plan():
    model, batches = chain()
    before = copy.deepcopy(model.state_dict())
    plan = quant.tune(model, batches, weight_bits=5.0, metric="kl")
    assert max(plan.layers, key=lambda name: plan.layers[name].weight.bits) == "4"
    assert max(plan.measured.sensitivity, key=plan.measured.sensitivity.get) == "4"
    assert 4.7 < average_bits(plan) <= 5.0
    assert plan.measured.tuned.weight_bits == pytest.approx(average_bits(plan))
    assert all(re.search(r"KL \d.* alone, measured by gradients", layer.why) for layer in plan.layers.values())

    uniform = quant.make_plan(model, batches[0], {"skip": [], "weights": {"bits": 5, "rounding": "gptq"}})
    new = torch.randn(512, 32)
    tuned_kl, uniform_kl = (kl(model, calibrated(model, each, batches), new) for each in (plan, uniform))
    assert tuned_kl < 0.7 * uniform_kl
    assert plan.measured.tuned.damage == pytest.approx(tuned_kl, rel=0.5)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def damage_alone(model, batches, recipe, names):
    rules = [{"match": "*", "action": "skip"}, *({"match": name, "action": "quantize"} for name in names)]
    plan = quant.make_plan(model, batches[0], recipe | {"rules": rules}, "eager")
    return quant.evaluate(model, calibrated(model, plan, batches), batches, "kl").damage


@pytest.mark.parametrize("activations", ["none", {"bits": 4, "granularity": "token"}])
def test_scores_are_what_full_runs_with_one_layer_show(activations):
    model, _ = zoo.llama(initializer_range=0.1)
    recipe = {"weights": {"bits": 5, "rounding": "nearest"}, "activations": activations}
    batches = [zoo.tokens(32, 4) for _ in range(6)]
    scores = quant.tune(model, batches, recipe, float_macs=1).measured.sensitivity
    for endings in (["0.mlp.down_proj"], ["1.self_attn.o_proj"], ["0.mlp.gate_proj", "0.mlp.up_proj"]):
        names = [f"model.layers.{ending}" for ending in endings]
        units = {scores[name] for name in names}  # with a quantized input the two are one unit
        assert sum(units) == pytest.approx(damage_alone(model, batches, recipe, names), rel=0.3)


def test_a_model_without_a_gradient_is_scored_by_trials():
    model, batches = chain()
    recipe = {"weights": {"bits": 3, "rounding": "nearest"}, "activations": "none"}
    blind = zoo.Lambda(lambda self, x: self.body(x).detach(), body=model)
    alike = [batches[0] + 1e-6 * step for step in range(6)]
    measured = quant.tune(blind, alike, recipe, float_macs=1, metric="kl").measured
    assert "runs of the model" in measured.method
    for name in "048":
        assert measured.sensitivity[f"body.{name}"] == pytest.approx(
            damage_alone(model, batches[:1], recipe, [name]), rel=0.01
        )


def test_float_macs_go_to_the_weak_layer_and_widths_stay():
    model, batches = chain()
    plan = quant.tune(model, batches, {"weights": {"bits": 3}, "activations": "none"}, float_macs=0.2)
    assert [name for name, layer in plan.layers.items() if not layer.quantized] == ["4"]
    assert {each.weight.bits for each in plan.layers.values() if each.quantized} == {3}


def test_a_ceiling_is_met_and_a_looser_one_gives_a_smaller_model():
    model, batches = chain()
    tight, loose = (quant.tune(model, batches, max_kl=ceiling) for ceiling in (0.002, 0.05))
    assert tight.measured.tuned.damage <= 0.002 < loose.measured.tuned.damage <= 0.05
    assert kl(model, calibrated(model, tight, batches), torch.randn(512, 32)) < 0.004
    assert average_bits(loose) < average_bits(tight)
    assert quant.tune(model, batches, max_kl=0).totals.quantized == 0


def test_outlying_input_channels_get_smoothing():
    model = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8)).eval()
    with torch.no_grad():
        model[0].weight[0] *= 300
        model[1].weight[:, 0] /= 300
    plan = quant.tune(model, list(torch.randn(8, 16, 16)), float_macs=0)
    assert plan.layers["1"].input.balance


def test_a_misleading_search_gives_way_to_the_uniform_plan(monkeypatch):
    model, batches = chain()
    read = search.damages_of

    def misleading(menus, scores):
        *others, last = read(menus, scores)
        return [*others, {setting: damage * 1e-6 for setting, damage in last.items()}]

    monkeypatch.setattr(search, "damages_of", misleading)
    plan = quant.tune(model, batches, weight_bits=6)
    assert {layer.weight.bits for layer in plan.layers.values()} == {6}
    assert plan.measured.tuned == plan.measured.uniform


def test_rules_and_an_own_skip_list_stay_pinned():
    model, batches = chain()
    rules = [
        {"match": "4", "weights": {"bits": 2}},
        {"match": "2", "action": "skip"},
        {"match": "6", "activations": "none"},
    ]
    plan = quant.tune(
        model, batches, {"skip": ["last"], "rules": rules, "weights": {"rounding": "nearest"}}, weight_bits=16
    )
    assert [layer.quantized for layer in plan.layers.values()] == [True, False, True, True, False]
    assert (plan.layers["4"].weight.bits, plan.layers["6"].input) == (2, None)
    assert {layer.weight.rounding for layer in plan.layers.values() if layer.quantized} == {"nearest"}


def test_shared_inputs_and_tied_weights_get_one_setting(tmp_path):
    model, _ = zoo.llama(tie_word_embeddings=True, num_hidden_layers=1)
    rule = {"match": "*.k_proj", "weights": {"bits": 7}}
    plan = quant.tune(model, texts(), {"rules": [rule]}, weight_bits=4)
    assert {plan.layers[f"model.layers.0.self_attn.{each}_proj"].weight.bits for each in "qkv"} == {7}
    for group in plan.shared_inputs:
        assert len({(plan.layers[name].weight, plan.layers[name].input) for name in group}) == 1
    assert plan.layers["lm_head"].weight == plan.layers["model.embed_tokens"].weight is not None
    plan.save(tmp_path / "plan.yaml")
    assert quant.load_plan(tmp_path / "plan.yaml") == plan


@pytest.mark.parametrize(("recipe", "make"), [("onnx-cnn", zoo.residual), ("onnx-transformer", zoo.gpt2)])
def test_only_what_onnx_runtime_runs_is_offered(recipe, make):
    model, example = make()
    plan = quant.tune(
        model, texts() if isinstance(example, dict) else [torch.randn(8, 3, 8, 8)], recipe, weight_bits=7.5
    )
    layers = [layer for layer in plan.layers.values() if layer.quantized]
    assert {layer.weight.bits for layer in layers} == {4, 8}
    assert not any(TARGETS["onnxruntime"].refusal(layer) for layer in layers)


@pytest.mark.parametrize(
    ("goal", "rule", "nearest"),
    [
        ("weight_bits", {"action": "skip"}, 8.0),  # (32 + 4 * 2) / 5
        ("float_macs", {"action": "skip"}, 0.2),
        ("max_kl", {"weights": {"bits": 2}}, None),
    ],
)
def test_an_impossible_budget_names_the_nearest_possible(goal, rule, nearest):
    model, batches = chain()
    recipe = {"rules": [{"match": "4", **rule}]}
    with pytest.raises(QuantplanError, match="nearest possible") as refusal:
        quant.tune(model, batches, recipe, **{goal: 1e-6})
    named = float(re.search(r"nearest possible is (\S+)\. ", str(refusal.value))[1])
    assert nearest in (None, named)
    assert quant.tune(model, batches, recipe, **{goal: named}).measured.budget == named


def test_scores_are_reused_for_another_budget_but_not_for_other_weights_code_data_or_metric(scored):
    model, batches = chain()
    quant.tune(model, batches, weight_bits=4)
    again = quant.tune(model, batches, weight_bits=3)
    assert len(scored) == 5
    assert again == quant.tune(model, batches, weight_bits=3, cache=False)
    quant.tune(model, batches[1:], weight_bits=4)
    quant.tune(model, batches, weight_bits=4, metric="error")
    model[0].weight.data[0, 0] += 1
    quant.tune(model, batches, weight_bits=4)
    model[1] = nn.Hardtanh(0, 50)
    quant.tune(model, batches, weight_bits=4)
    model[1].max_val = 60
    quant.tune(model, batches, weight_bits=4)
    assert len(scored) == 7 * 5


def test_a_torn_or_edited_score_is_measured_again(scored, tmp_path):
    model, batches = chain()
    whole = quant.tune(model, batches, weight_bits=4, cache=tmp_path / "kept")
    [path] = (tmp_path / "kept").iterdir()
    lines = path.read_text().split("\n")
    lines[2], lines[3] = lines[2][:-5], re.sub(r": (\d)", r": -\1", lines[3])
    path.write_text("\n".join(lines))
    assert quant.tune(model, batches, weight_bits=4, cache=tmp_path / "kept") == whole
    assert len(scored) == 5 + 2


def test_a_costly_model_is_run_once_and_apply_measures_the_same(monkeypatch, tmp_path):
    monkeypatch.setattr(search, "CHEAP_MACS", 0)
    model, batches = chain()
    first, second = (quant.tune(model, batches, weight_bits=bits) for bits in (4.5, 3.5))
    assert (first.measured.tuned.ran, second.measured.tuned.ran) == (True, False)
    assert second.measured.tuned.damage == second.measured.tuned.predicted
    outcome = quant.quantize(model, batches, tmp_path / "out", plan=first)
    assert outcome.evaluation.damage == pytest.approx(first.measured.tuned.damage, rel=0.01)
    assert [path.suffix for path in (tmp_path / "cache" / "quantplan").iterdir()] == [".jsonl"]


@pytest.mark.parametrize("size", [1_200_000, "0.9MB"])
def test_a_file_is_never_over_its_size_and_close_to_it(size, tmp_path):
    model = nn.Sequential(*(nn.Linear(*pair) for pair in itertools.pairwise([64, *range(192, 640, 32), 8]))).eval()
    quant.quantize(model, list(torch.randn(6, 16, 64)), tmp_path / "out", {"activations": "none"}, size=size)
    limit = 900_000 if isinstance(size, str) else size
    assert 0.99 * limit < (tmp_path / "out" / "quantized.safetensors").stat().st_size <= limit


def test_a_cache_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="Cannot keep the scores"):
        assert quant.tune(*chain(), weight_bits=4, cache=tmp_path / "file").measured


def test_the_users_metric_steers_the_plan():
    model = zoo.Lambda(lambda self, x: (self.a(x.sin()), self.b(x.cos())), a=nn.Linear(16, 16), b=nn.Linear(16, 16))
    batches = [torch.randn(32, 16)]
    for index, name in enumerate("ab"):
        plan = quant.tune(model, batches, weight_bits=4, metric=lambda y, wanted, i=index: (y[i] - wanted[i]).norm())
        assert plan.layers[name].weight.bits == 6
    assert quant.tune(model, batches, weight_bits=4).measured.metric == "squared error"


@pytest.mark.parametrize(("tail", "metric"), [(nn.LogSoftmax(-1), "KL"), (nn.LayerNorm(4), "squared error")])
def test_only_logits_are_judged_by_kl(tail, metric):
    plan = quant.tune(nn.Sequential(nn.Linear(4, 4), tail), [torch.randn(4, 4)], float_macs=0)
    assert plan.measured.metric == metric


def test_an_expert_that_the_data_misses_is_named_and_not_starved():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts = nn.Linear(16, 3), nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
            self.router.bias.data[2] = -100

        def forward(self, x):
            chosen, out = self.router(x).argmax(-1), torch.zeros_like(x)
            for index in chosen.unique().tolist():
                out[chosen == index] = self.experts[index](x[chosen == index])
            return out

    plan = quant.tune(Mixture(), [torch.randn(64, 16)], weight_bits=6)
    assert any("never reached experts.2" in warning for warning in plan.warnings)
    assert plan.layers["experts.2"].weight.bits > 3


def test_a_data_loader_a_fixed_batch_size_and_half_precision():
    model = zoo.Lambda(lambda self, x: self.layer(x).view(4, 8), layer=nn.Linear(8, 8)).bfloat16().train()
    loader = DataLoader(TensorDataset(torch.randn(16, 8), torch.zeros(16)), batch_size=4)
    assert quant.tune(model, loader, weight_bits=5).layers["layer"].weight.bits == 5
    assert (model.training, model.layer.weight.dtype) == (True, torch.bfloat16)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "exactly one goal"),
        ({"weight_bits": 4, "max_kl": 1}, "exactly one goal"),
        ({"weight_bits": float("nan")}, "must be a number"),
        ({"size": "4 furlongs"}, "Cannot read the size"),
        ({"size": "1kB"}, "nearest possible is \\d+"),
        ({"float_macs": 10}, "give 0.1"),
        ({"weight_bits": 4, "metric": "f1"}, "no metric 'f1'"),
        ({"weight_bits": 4, "metric": lambda output: 0}, "metric <lambda> failed"),
        ({"weight_bits": 4, "device": "abacus"}, "device 'abacus'"),
        ({"weight_bits": 4, "batches": []}, "no batches"),
        ({"weight_bits": 4, "batches": [torch.ones(1, 32)]}, "at least two samples"),
        ({"weight_bits": 4, "batches": [torch.randn(4, 32).log()]}, "NaN or infinity reached the layer 0"),
    ],
)
def test_bad_input_is_refused(given, message):
    model, batches = chain()
    with pytest.raises(QuantplanError, match=message):
        quant.tune(model, **{"batches": batches, **given})


def test_a_head_beside_the_logits_counts():
    parts = {"classes": nn.Linear(8, 10), "boxes": nn.Linear(8, 4, bias=False)}
    model = zoo.Lambda(lambda s, x: {"logits": s.classes(x), "boxes": s.boxes(x)}, **parts)
    batches = [torch.randn(8, 8) for _ in range(8)]
    prepared = quant.prepare(model, quant.tune(model, batches, max_kl=0.001, cache=False), batches[0])
    quant.calibrate(prepared, batches)
    found, expected = (each(batches[0])["boxes"] for each in (prepared, model))
    assert (found - expected).norm() / expected.norm() < 0.06


def test_empty_outputs_are_refused():
    model = zoo.Lambda(lambda s, x: s.fc(x)[:0], fc=nn.Linear(8, 4))
    with pytest.raises(QuantplanError, match="outputs are empty"):
        quant.tune(model, [torch.randn(8, 8) for _ in range(4)], max_kl=0.001, cache=False)


def test_a_head_with_many_classes_is_not_overrated():
    model, batches = nn.Sequential(nn.Linear(32, 4000)).eval(), list(torch.randn(12, 16, 32))
    recipe = {"skip": [], "activations": "none", "weights": {"rounding": "nearest"}}
    tuned = quant.tune(model, batches, recipe, weight_bits=5, metric="kl", cache=False).measured.tuned
    assert tuned.predicted == pytest.approx(tuned.damage, rel=0.25)


@pytest.mark.parametrize("bits", [1.8, 2.4])
def test_under_four_bits_the_damage_is_predicted_within_a_factor_of_two(bits):
    layers = [nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 64)]
    batches = list(torch.randn(12, 512, 40) @ torch.randn(40, 256))
    recipe = {"extends": "gguf", "max_slowdown": torch.inf}
    plan = quant.tune(nn.Sequential(*layers).eval(), batches, recipe, weight_bits=bits, metric="kl", cache=False)
    assert any(layer.weight.format in LATTICE_FORMATS for layer in plan.layers.values())
    assert 0.5 < plan.measured.tuned.predicted / plan.measured.tuned.damage < 2


@pytest.mark.parametrize(("bits", "needs_them"), [(2.9, True), (4.4, False)])
def test_quick_tuning_offers_the_lattices_only_where_they_are_needed(bits, needs_them, tmp_path):
    model, batches = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 32)).eval(), list(torch.randn(6, 64, 256))
    plan = quant.tune(model, batches, "gguf", weight_bits=bits, cache=tmp_path, quick=True)
    [scores] = tmp_path.glob("*.jsonl")
    assert plan.measured.tuned.weight_bits <= bits and ("iq2_s" in scores.read_text()) == needs_them


def test_the_uniform_rival_is_no_smaller_lattice():
    model, batches = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 32)).eval(), list(torch.randn(6, 64, 256))
    plan = quant.tune(model, batches, "gguf", weight_bits=2.7, cache=False)
    assert plan.measured.uniform.weight_bits == pytest.approx(2.625)
