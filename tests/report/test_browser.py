"""The report in a real browser."""

import os
import shutil
from itertools import combinations

import pytest
import torch
from playwright.sync_api import sync_playwright

import quant
from analyzer.draw import drawing
from tests import zoo
from tests.draw.reading import AWKWARD_NAMES, Block, awkward, stack

NAMES = "#layers tbody tr:visible bdi"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None and not os.environ.get("CI"):
        pytest.skip("there is no chromium on PATH")
    assert path, "CI needs chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens a file offline. Any error, dialog or request for something else fails the test."""
    page = browser.new_page(offline=True, viewport={"width": 1400, "height": 900})
    faults, requests, files = [], [], []
    for event in ("pageerror", "dialog"):
        page.on(event, lambda fault: faults.append(fault))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def go(path):
        files.append(path.as_uri())
        page.goto(files[-1])
        return page

    yield go
    page.close()
    assert faults == []
    assert [url for url in requests if not url.startswith("data:")] == files


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    quant.write_report(stack(*(Block() for _ in range(11))), torch.ones(1, 3), path, notes=["Mind the gap."])
    return path


def box(page, title):
    return page.locator("#graph .layer", has=page.get_by_text(title, exact=True)).first


def test_summary_warnings_and_charts(visit, report):
    page = visit(report)
    assert "22 of 24" in page.inner_text("#summary")
    assert page.inner_text("#warnings") == "Mind the gap."
    assert page.eval_on_selector_all("#charts img", "all => all.map(image => image.naturalWidth > 0)") == [True] * 3


def test_a_click_in_the_graph_shows_the_layer(visit, report):
    page = visit(report)
    box(page, "down").click()
    shown = page.inner_text("#details")
    for expected in ("blocks.0.down", "non-negative after relu", "[0, inf], single-sided", "reading.py:"):
        assert expected in shown
    page.select_option("#details select", index=10)
    assert page.inner_text("tr.selected bdi") == "blocks.10.down"


def test_a_click_in_the_table_shows_the_layer_and_finds_it_in_the_graph(visit, report):
    page = visit(report)
    for _ in range(4):
        page.click("#zoom-in")
    page.locator(NAMES, has_text="head").click()
    assert "no layer comes after it" in page.inner_text("#details")
    assert "head" in page.text_content("#graph .selected")
    frame, place = (page.locator(each).bounding_box() for each in ("#graph", "#graph .selected"))
    assert frame["y"] < place["y"] < frame["y"] + frame["height"] - place["height"]


def test_search_and_sort(visit, report):
    page = visit(report)
    page.fill("#search", "SKIPPED")
    assert page.locator(NAMES).all_inner_texts() == ["stem", "head"]
    assert page.locator("#graph .faded").count() == 2
    page.get_by_role("button", name="MACs").click()
    assert page.locator(NAMES).all_inner_texts() == ["head", "stem"]  # 8 before 12
    page.fill("#search", "relu down")
    page.get_by_role("button", name="Layer").click()
    page.get_by_role("button", name="Layer").click()
    assert page.locator(NAMES).all_inner_texts() == [f"blocks.{index}.down" for index in range(10, -1, -1)]


def test_pan_and_zoom(visit, report):
    page = visit(report)
    page.click("#fit")
    start = box(page, "up").bounding_box()
    x, y = start["x"] + 20, start["y"] + 20
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 60, y - 40, steps=3)
    page.mouse.up()
    assert box(page, "up").bounding_box() == pytest.approx(start | {"x": x + 40, "y": y - 60}, abs=1)
    assert page.locator(".selected").count() == 0
    fitted = page.get_attribute("#graph svg", "viewBox")
    page.mouse.wheel(0, -300)
    page.wait_for_selector(f'#graph svg:not([viewBox="{fitted}"])')
    assert box(page, "up").bounding_box()["width"] > 1.2 * start["width"]
    page.click("#fit")
    assert box(page, "up").bounding_box() == pytest.approx(start, abs=1)


def test_names_stay_text(visit, tmp_path):
    model, example = awkward(), torch.ones(1, 4)
    plan = quant.make_plan(model, example)
    plan.warnings, plan.model.name = AWKWARD_NAMES, AWKWARD_NAMES[0]
    quant.write_report(model, example, tmp_path / "report.html", plan)
    page = visit(tmp_path / "report.html")
    assert page.locator(NAMES).all_inner_texts() == list(plan.layers)
    assert page.locator("#warnings li").all_inner_texts() == AWKWARD_NAMES
    assert page.inner_text("h1") == AWKWARD_NAMES[0]
    page.click("#fit")
    for name in AWKWARD_NAMES:
        box(page, name).click()
        assert page.inner_text("#details h2") == f"{name}.{name}"
    assert page.locator("script").count() == 2


def test_the_table_works_without_the_graph(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(drawing, "MAX_BOXES", 3)
    quant.write_report(*zoo.residual(), tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    page.locator("tbody tr").nth(3).press("Enter")
    assert "shortcut" in page.inner_text("#details")


@pytest.mark.parametrize("make", [lambda: zoo.detector("fasterrcnn_mobilenet_v3_large_fpn"), zoo.bert])
def test_no_text_overlaps_in_a_picture(visit, tmp_path, make):
    quant.draw(*make(), frontend="eager").save(tmp_path / "graph.svg")
    page = visit(tmp_path / "graph.svg")
    places = page.eval_on_selector_all("text", "all => all.map(text => text.getBoundingClientRect().toJSON())")
    assert len(places) > 50
    for a, b in combinations(places, 2):
        across = min(a["right"], b["right"]) - max(a["left"], b["left"])
        down = min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])
        assert min(across, down) < 2
