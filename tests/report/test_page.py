"""What the report holds. test_browser.py has how it behaves."""

import json
import re
from base64 import b64decode

import pytest
import torch

import quant
from analyzer.draw import drawing
from quant.planning.measured import Measured, Point
from quant.planning.summary import in_bytes
from tests import zoo
from tests.draw.reading import AWKWARD_NAMES, awkward, texts


@pytest.fixture
def report(tmp_path):
    def write(model, example, plan=None, **options):
        quant.write_report(model, example, tmp_path / "report.html", plan, **options)
        return (tmp_path / "report.html").read_text(encoding="utf-8")

    return write


def charts(page):
    found = re.findall(r'<img src="data:image/svg\+xml;base64,([^"]*)" alt="([^"]*)"', page)
    return {title: texts(b64decode(image)) for image, title in found}


def details(page):
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', page, re.S)[1])
    return {name: dict(pairs) for name, pairs in zip(data["names"], data["details"], strict=True)}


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
    assert [text for text in found["Sensitivity"] if text in scores] == list(scores)[::-1]
    assert {"this plan", "best plans, predicted"} <= set(found["Quality against size"])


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
