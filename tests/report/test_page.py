"""What the report holds. test_browser.py has how it behaves."""

import json
import re
from html import unescape

import pytest
import torch

import quant
from analyzer.draw import drawing
from quant.plans.measured import Measured, Point
from quant.plans.specs import WeightSpec
from quant.plans.summary import in_bytes
from quant.report.block_maps import lay_out
from quant.report.warning_lists import whole_lists
from tests import zoo
from tests.draw.reading import AWKWARD_NAMES, awkward, texts


@pytest.fixture
def report(tmp_path):
    def write(model, example, plan=None, **options):
        quant.write_report(model, example, tmp_path / "report.html", plan, **options)
        return (tmp_path / "report.html").read_text(encoding="utf-8")

    return write


def figures(page):
    return dict(re.findall(r"<figure[^>]*>\s*<h2>(.*?)</h2>(.*?)</figure>", page, re.S))


def charts(page):
    found = {title: re.search(r"<svg.*</svg>", html, re.S) for title, html in figures(page).items()}
    return {title: texts(svg[0]) for title, svg in found.items() if svg}


def tips(figure):
    return [unescape(tip).splitlines() for tip in re.findall(r'data-tip="([^"]*)"', figure)]


def details(page):
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', page, re.S)[1])
    return {row["name"]: dict(row["details"]) for row in data["rows"]}


def test_ranges_are_the_real_ones(report):
    model, example = zoo.residual()
    batches = [torch.randn(2, 3, 8, 8) for _ in range(3)]
    page = report(model, example, batches=batches)
    inputs = torch.cat(batches)
    assert details(page)["stem"]["Measured input range"] == f"[{inputs.min():.4g}, {inputs.max():.4g}]"
    assert details(page)["side"]["Measured input range"] == f"[0, {model.norm(model.stem(inputs)).max():.4g}]"
    assert details(page)["b"]["Weight range"] == f"[{model.b.weight.min():.4g}, {model.b.weight.max():.4g}]"
    assert list(charts(page)) == ["Size by decision", "MACs by decision", "Weight ranges", "Activation ranges"]


def test_a_model_without_weights_and_a_tied_head(report):
    with torch.device("meta"):
        model, example = zoo.gpt2()
    plan = quant.make_plan(model, example)
    page = report(model, example, plan)
    assert list(charts(page)) == ["Size by decision", "MACs by decision"]
    assert "no weights were loaded" in page
    stored = sum(parameter.nbytes for parameter in model.parameters())
    assert {in_bytes(stored), in_bytes(plan.totals.bytes_after)} <= set(charts(page)["Size by decision"])
    assert set(details(page)) == {*plan.layers, *plan.matmuls}


def test_a_tuned_plan_has_its_charts_and_names_stay_text_in_them(report):
    model, example = awkward(), torch.ones(1, 4)
    plan = quant.make_plan(model, example)
    points = [Point(weight_bits=bits, float_macs=0, bytes=100 * bits, damage=4.0**-bits) for bits in (2, 4, 8)]
    scores = {f"{name}.next": index / 10 for index, name in enumerate(AWKWARD_NAMES)}
    plan.measured = Measured(
        metric="KL", goal="weight_bits", budget=4, tuned=points[1], sensitivity=scores, curve=points
    )
    found = charts(report(model, example, plan))
    assert [text for text in found["The most sensitive layers"] if text in scores] == list(scores)[::-1]
    assert {"this plan, measured", "other budgets, predicted", "size"} <= set(found["Damage against size"])


def test_a_tuned_plan_says_what_was_measured(report):
    model, example = zoo.llama()
    plan = quant.make_plan(model, example, "int8")
    q, k, v, o = (f"model.layers.1.self_attn.{letter}_proj" for letter in "qkvo")
    plan.measured = Measured(
        metric="KL",
        goal="float_macs",
        budget=0.1,
        tuned=Point(weight_bits=8, float_macs=0.1, bytes=100, damage=0.5, predicted=0.5, ran=False),
        sensitivity={q: 0.3, k: 0.3, v: 0.3, o: 0.2, "lm_head": 0.0},
        setting="int4 weights",
        method="It comes from gradients.",
    )
    page = report(model, example, plan)
    ranking = figures(page)["The most sensitive layers"]
    assert tips(ranking)[:2] == [
        [q, f"KL 0.3 with int4 weights, together with {k}, {v}"],
        [o, "KL 0.2 with int4 weights, alone"],
    ]
    assert f"It comes from gradients. 5 of {len(plan.layers)} layers have a score" in ranking
    assert details(page)[v]["Sensitivity"].endswith(f"together with {q}, {k}")
    assert "predicted, not measured" in page
    curve = charts(page)["Damage against MACs left in float"]
    assert [text for text in curve if text.startswith("this plan")] == ["this plan, predicted"]
    weight = model.get_submodule(q).weight
    bits = 8 + 32 / weight.shape[1]  # a float scale for each row
    assert [q, f"int8 / channel, {bits:.3g} bits a weight"] in tips(figures(page)["Bits by block"])
    assert sorted(name for name, _ in tips(figures(page)["Sensitivity by block"])) == sorted(plan.layers)


def test_a_block_format_shows_its_name_and_its_real_bits(report):
    model, example = torch.nn.Sequential(torch.nn.Linear(256, 4)), torch.ones(1, 256)
    plan = quant.make_plan(model, example)
    plan.layers["0"].action, plan.layers["0"].weight = "quantize", WeightSpec(format="q4_k", rounding="gptq")
    point = Point(weight_bits=4.5, float_macs=0, bytes=576, damage=0.1)
    plan.measured = Measured(metric="KL", goal="weight_bits", budget=5, tuned=point)
    page = report(model, example, plan)
    assert tips(figures(page)["Bits by block"]) == [["0", "q4_k, gptq, 4.5 bits a weight"]]  # 144 bytes for 256
    assert "w q4_k \N{MIDDLE DOT} in" in page


def test_the_curve_of_an_older_plan_counts_as_predicted():
    point = {"weight_bits": 4, "float_macs": 0, "bytes": 100, "damage": 0.5}
    measured = Measured(metric="KL", goal="weight_bits", budget=4, tuned=point, curve=[point])
    assert (measured.tuned.ran, measured.tuned.predicted) == (True, None)
    assert (measured.curve[0].ran, measured.curve[0].predicted) == (False, 0.5)


@pytest.mark.parametrize(
    ("names", "stacks", "others"),
    [
        ("embed h.0.q h.0.mlp.0 h.1.q h.1.mlp.0", {"h.#": ["q", "mlp.0"]}, ["embed"]),
        ("layer1.0.conv1 layer1.1.conv1 layer2.0.down.0 fc1 fc2", {"layer#.#": ["conv1", "down.0"]}, ["fc1", "fc2"]),
        ("b.0.layer.0.q b.0.layer.1.wi b.1.layer.0.q b.1.layer.1.wi", {"b.#": ["layer.0.q", "layer.1.wi"]}, []),
        ("enc.0.q enc.1.q dec.0.q dec.1.q gpt2.head", {"enc.#": ["q"], "dec.#": ["q"]}, ["gpt2.head"]),
    ],
)
def test_blocks_and_their_projections(names, stacks, others):
    layout = lay_out(names.split())
    assert {pattern: list(stack.rows) for pattern, stack in layout.stacks.items()} == stacks
    assert layout.others == others


def test_an_opened_warning_names_all_of_its_layers(report):
    page = report(*zoo.llama(num_hidden_layers=3, intermediate_size=128), recipe="w4a16")
    assert "and 10 more.</summary>" in page
    assert re.search("All of them: (.*?)</p>", page)[1].split(", ") == [
        *(f"model.layers.{{0-2}}.self_attn.{letter}_proj" for letter in "qkvo"),
        *(f"model.layers.{{0-2}}.mlp.{name}_proj" for name in ("gate", "up")),
    ]


@pytest.mark.parametrize(
    "recipe", ["mlx", "gguf", {"activations": {"mode": "dynamic"}}, {"target": "vllm", "weights": {"group_size": 8}}]
)
def test_every_cut_list_of_layers_is_found(recipe):
    recipe = quant.Recipe(**recipe) if isinstance(recipe, dict) else recipe
    plan = quant.make_plan(*zoo.llama(hidden_size=40, intermediate_size=40), recipe, frontend="eager")
    cut = [names for warning, names in whole_lists(plan.warnings, plan, []).items() if " more" in warning]
    assert cut and all(cut)


def test_broken_weights_are_named(report):
    model, example = zoo.residual()
    model.a.weight.data[0] = torch.nan
    assert "NaN or infinite: a." in report(model, example)


def test_the_same_input_gives_the_same_page(report):
    model, example = zoo.residual()
    assert report(model, example) == report(model, example)


def test_a_graph_too_large_leaves_the_rest(report, monkeypatch):
    monkeypatch.setattr(drawing, "MAX_BOXES", 3)
    page = report(*zoo.residual())
    assert "The graph is left out" in page
    assert len(details(page)) == 5


def test_a_model_prepared_for_integer_kernels(report):
    model, example = zoo.residual()
    prepared = quant.prepare(model, quant.make_plan(model, example, "onnx-cnn"), example)
    quant.calibrate(prepared, [example])
    highest = model.norm(model.stem(example)).max()
    assert details(report(prepared, example))["a"]["Measured input range"] == f"[0, {highest:.4g}]"
    assert sum(text.startswith("out ") for text in texts(quant.draw(prepared, example).svg)) == 4
