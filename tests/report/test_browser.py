"""The report in a real browser."""

import os
import re
import shutil
from contextlib import contextmanager
from itertools import combinations

import pytest
import torch
from playwright.sync_api import expect, sync_playwright

import quant
from analyzer.draw import drawing
from quant.plans.measured import Measured, Point
from quant.plans.specs import WeightSpec
from quant.plans.summary import in_bytes
from tests import zoo
from tests.draw.reading import AWKWARD_NAMES, Block, awkward, stack

NAMES = "#layers tbody tr:visible bdi"
DOWN = "model.layers.{}.mlp.down_proj"
ATTENTION = "model.layers.{}.self_attn{}"
LONG_WARNING = "This warning goes on, " * 30 + "and ends here."


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None and not os.environ.get("CI"):
        pytest.skip("there is no chromium on PATH")
    assert path, "CI needs chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@contextmanager
def visitor(browser):
    """Opens a file offline. Any error, dialog or request for something else fails the test."""
    page = browser.new_page(offline=True, viewport={"width": 1400, "height": 900})
    faults, requests, files = [], [], []
    for event in ("pageerror", "dialog"):
        page.on(event, lambda fault: faults.append(fault))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def go(path, width=1400, height=900):
        files.append(path.as_uri())
        page.set_viewport_size({"width": width, "height": height})
        page.goto(files[-1])
        return page

    yield go
    page.close()
    assert faults == []
    assert set(requests) == set(files)


@pytest.fixture
def visit(browser):
    with visitor(browser) as go:
        yield go


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    quant.write_report(stack(*(Block() for _ in range(11))), torch.ones(1, 3), path, notes=["Mind the gap."])
    return path


@pytest.fixture(scope="module")
def llama():
    """Like a small language model: a tied head, many blocks, and a group size that holds a block's number."""
    model, example = zoo.llama(num_hidden_layers=18, tie_word_embeddings=True)
    recipe = quant.load_recipe("w4a16")
    recipe.weights = recipe.weights.model_copy(update={"group_size": 16})
    return model, example, quant.make_plan(model, example, recipe, frontend="eager")


@pytest.fixture(scope="module")
def tuned(llama, tmp_path_factory):
    model, example, plan = llama
    plan = plan.model_copy(deep=True)
    plan.warnings = [LONG_WARNING]
    scores = {DOWN.format(block): 0.001 * (block + 1) for block in range(18)}
    point = Point(weight_bits=4, float_macs=0, bytes=1000, damage=0.25, predicted=0.171)
    plan.measured = Measured(metric="KL", goal="weight_bits", budget=4, tuned=point, sensitivity=scores)
    path = tmp_path_factory.mktemp("tuned") / "report.html"
    quant.write_report(model, example, path, plan, frontend="eager")
    return path


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    """Only `down_proj` is wide enough for K-quants. As after tuning, some blocks differ: only 12 to 19 fold."""
    model, example = zoo.llama(num_hidden_layers=20, intermediate_size=256, tie_word_embeddings=True)
    example["attention_mask"][0, 0] = 0  # so every block reads the mask, whose edges make the graph wide
    plan = quant.make_plan(model, example, "gguf", frontend="eager")
    kinds = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q4_0", "q5_0", "q8_0", "q4_1", "q5_1", "q4_0", "q8_0"]
    for block, kind in enumerate(kinds):
        plan.layers[f"model.layers.{block}.mlp.up_proj"].weight = WeightSpec(format=kind)
    scores = {name: 0.7**index for index, name in enumerate(plan.layers) if name != DOWN.format(0)}
    scores["lm_head"] = scores["model.embed_tokens"]
    scores[ATTENTION.format(0, ".k_proj")] = scores[ATTENTION.format(0, ".q_proj")]  # by chance
    point = Point(weight_bits=4, float_macs=0, bytes=1000, damage=0.25)
    plan.measured = Measured(metric="KL", goal="weight_bits", budget=4, tuned=point, sensitivity=scores)
    path = tmp_path_factory.mktemp("gguf") / "report.html"
    quant.write_report(model, example, path, plan, frontend="eager")
    return path, plan


@pytest.fixture(scope="module")
def shared_page(browser, gguf):
    with visitor(browser) as go:
        yield go(gguf[0], 1366, 768)


@pytest.fixture
def laptop(shared_page):
    """One page for many tests, as opening it is slow. Leaving a search brings back the first view."""
    shared_page.evaluate("location.hash = 'search=x'; location.hash = ''")
    return shared_page


def search(page, text):
    page.click("#search")
    page.keyboard.press("Control+A")
    page.keyboard.type(text)
    return page.locator(NAMES).all_inner_texts()


def focused(page):
    return page.locator("tr:focus bdi").all_inner_texts()


def selection(page):
    """The layer in the details, which the table must agree with."""
    shown = page.locator("#details h2:visible").all_inner_texts()
    assert page.locator("tr.selected:visible bdi").all_inner_texts() == shown
    return shown


def is_inside(inner, outer):
    sides = (("x", "width"), ("y", "height"))
    return all(outer[at] <= inner[at] <= outer[at] + outer[size] - inner[size] for at, size in sides)


def in_graph(page, locator):
    return is_inside(locator.bounding_box(), page.locator("#graph").bounding_box())


def box(page, title):
    return page.locator("#graph .layer", has=page.get_by_text(title, exact=True)).first


def test_summary_warnings_and_charts(visit, report):
    page = visit(report)
    assert "22 of 24" in page.inner_text("#summary")
    assert page.inner_text("#warnings") == "Mind the gap."
    assert page.locator("#charts svg:visible").count() == 3


def test_a_click_in_the_graph_shows_the_layer(visit, report):
    page = visit(report)
    box(page, "down").click()
    shown = page.inner_text("#details")
    for expected in ("blocks.0.down", "non-negative after relu", "[0, inf], single-sided", "reading.py:"):
        assert expected in shown


def test_a_click_in_the_table_shows_the_layer_and_finds_it_in_the_graph(visit, report):
    page = visit(report)
    for _ in range(4):
        page.click("#zoom-in")
    page.locator(NAMES, has_text="head").click()
    assert "no layer comes after it" in page.inner_text("#details")
    assert "head" in page.text_content("#graph .selected")
    assert in_graph(page, page.locator("#graph .selected"))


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


def test_the_table_takes_keys(visit, report):
    page = visit(report)
    page.get_by_role("button", name="Reason").press("Tab")
    assert focused(page) == ["stem"]
    for key, name in (("ArrowDown", "blocks.0.up"), ("End", "head"), ("ArrowUp", "blocks.10.down")):
        page.keyboard.press(key)
        assert focused(page) == selection(page) == [name]
    page.keyboard.press("Tab")
    assert focused(page) == []
    page.keyboard.press("Shift+Tab")
    assert focused(page) == ["blocks.10.down"]
    page.keyboard.press("Escape")
    assert selection(page) == []


def test_control_c_copies_marked_text_or_else_the_row(visit, report):
    def copied():
        page.keyboard.press("Control+C")
        page.locator("#search").press("Control+V")
        text = page.input_value("#search")
        page.fill("#search", "")
        return text

    page = visit(report)
    page.get_by_role("button", name="Reason").press("Tab")
    assert copied().split()[:4] == ["1", "stem", "first", "linear"]
    page.locator(NAMES, has_text="head").dblclick()
    assert copied().strip() == "head"


def test_the_graph_takes_keys(visit, report):
    page = visit(report)
    page.locator("#fit").press("Tab")
    page.keyboard.press("0")
    start = box(page, "up").bounding_box()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowLeft")
    assert box(page, "up").bounding_box() == pytest.approx(start | {"x": start["x"] + 80, "y": start["y"] - 80}, abs=1)
    page.keyboard.press("+")
    assert box(page, "up").bounding_box()["width"] > 1.2 * start["width"]
    for key, name in (("Enter", "stem"), ("Enter", "blocks.0.up"), ("Shift+Enter", "stem"), ("Shift+Enter", "head")):
        page.keyboard.press(key)
        assert selection(page) == [name]
    page.keyboard.press("Tab")
    expect(page.locator("#search")).to_be_focused()


def test_a_search_brings_its_matches_into_the_graph(visit, tuned):
    page = visit(tuned)
    assert not in_graph(page, box(page, "down_proj"))
    search(page, "mlp")
    lit = page.locator("#graph .layer:not(.faded)").all()
    assert [in_graph(page, each) for each in lit] == [True] * 3
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    assert selection(page) == ["model.layers.0.mlp.up_proj"]


def test_numbers_mean_blocks_and_float_means_skipped(visit, tuned, llama):
    page, plan = visit(tuned), llama[2]
    assert search(page, "16 down_proj") == [DOWN.format(16)]  # every one has "group 16"
    assert search(page, "down_proj 1") == search(page, "layers.1 down_") == [DOWN.format(1)]
    assert search(page, "group 16 down_") == [DOWN.format(block) for block in range(18)]
    assert search(page, "float") == ["model.embed_tokens", "lm_head", *plan.matmuls]
    assert page.inner_text("#count") == "2 of 128 layers, 36 products"
    assert search(page, "(a [") == []


def test_a_folded_box_keeps_the_block_and_lists_its_layers(visit, tuned):
    page = visit(tuned)
    search(page, "17 down_proj")
    page.click(NAMES)
    page.click("#graph .selected")
    assert selection(page) == [DOWN.format(17)]
    assert page.locator("#details option").all_inner_texts() == [DOWN.format(block) for block in range(18)]
    page.locator("#details select").press("ArrowUp")
    page.keyboard.press("ArrowUp")
    assert selection(page) == [DOWN.format(15)]
    box(page, "up_proj").click()
    assert selection(page) == ["model.layers.15.mlp.up_proj"]


def test_the_address_keeps_the_selection_and_the_search(visit, tuned):
    def shown():
        return page.input_value("#search"), page.locator(NAMES).count(), selection(page)

    page = visit(tuned)
    search(page, "down_proj")
    for block in (3, 5):
        page.locator(NAMES).nth(block).click()
    page.reload()
    assert shown() == ("down_proj", 18, [DOWN.format(5)])
    assert in_graph(page, page.locator("#graph .selected"))
    for expected in (("down_proj", 18, [DOWN.format(3)]), ("down_proj", 18, []), ("", 164, [])):
        page.go_back()
        assert shown() == expected
    page.go_forward()
    assert shown() == ("down_proj", 18, [])


@pytest.mark.parametrize("height", [200, 850])
def test_details_are_in_view_in_a_narrow_window_and_nothing_jumps(visit, tuned, height):
    page = visit(tuned, width=400)
    row = page.locator("#layers tbody tr").nth(6)
    page.evaluate("down => scrollBy(0, down)", row.bounding_box()["y"] - height)
    before = row.bounding_box()
    page.mouse.click(before["x"] + 20, before["y"] + 10)
    details = page.locator("#details").bounding_box()
    assert selection(page) == ["model.layers.0.mlp.up_proj"]
    assert row.bounding_box() == before
    assert is_inside(details, {"x": 0, "y": 0, "width": 400, "height": 900})
    assert not details["y"] < before["y"] < details["y"] + details["height"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_the_header_and_the_table_add_up(visit, tuned, llama):
    page, (model, _, plan) = visit(tuned), llama
    summary = " ".join(page.inner_text("#summary").split())
    assert re.search(r"layers quantized 126 of 128 products quantized 0 of 36", summary)
    assert page.inner_text("#count") == "128 layers, 36 products"
    *sizes, rest = page.eval_on_selector_all("td[data-value]:nth-child(6)", "all => all.map(td => +td.dataset.value)")
    assert rest == sum(each.nbytes for each in model.parameters() if each.dim() == 1)
    assert sum(sizes) + rest == plan.totals.bytes_after
    assert in_bytes(sum(sizes) + rest) in summary
    assert page.locator(".reason").nth(1).inner_text() == plan.layers["model.layers.0.self_attn.q_proj"].why
    assert "0.25 measured, 0.171 predicted" in summary


def test_a_long_warning_opens(visit, tuned):
    warning = visit(tuned).locator("#warnings summary")
    assert warning.evaluate("line => line.scrollWidth > line.clientWidth")
    warning.press("Enter")
    assert warning.evaluate("line => line.scrollWidth === line.clientWidth")
    assert warning.inner_text() == LONG_WARNING


@pytest.mark.parametrize("title", ["Weight ranges", "The most sensitive layers", "Sensitivity by block"])
def test_a_bar_is_named_on_hover_and_selects_its_layer(visit, tuned, title):
    page = visit(tuned)
    bar = page.locator("figure", has=page.get_by_text(title)).locator(f'[data-layer="{DOWN.format(9)}"]')
    bar.hover(force=True)
    assert page.inner_text("#tip").splitlines()[0] == DOWN.format(9)
    bar.click(force=True)
    assert selection(page) == [DOWN.format(9)]
    expect(page.locator("#details h2")).to_be_in_viewport()


def test_a_click_stays_in_the_block_whatever_the_box_holds(laptop):
    laptop.fill("#search", "17 q_proj")
    laptop.click(NAMES)
    attention = laptop.locator("#graph .layer", has=laptop.get_by_text("attention", exact=True)).last
    attention.click()  # it holds two products for each block
    assert selection(laptop) == [ATTENTION.format(17, "/attention_0.scores")]
    laptop.locator("#graph .layer", has=laptop.get_by_text("k_proj", exact=True)).last.click()
    assert selection(laptop) == [ATTENTION.format(17, ".k_proj")]


def test_enter_goes_from_input_to_output(laptop):
    laptop.focus("#graph")
    seen = []
    for _ in range(17):
        laptop.keyboard.press("Enter")
        seen.append(laptop.text_content("#details h2"))
    parts = [".q_proj", ".k_proj", ".v_proj", "/attention_0.scores", ".o_proj"]
    steps = [*(f"self_attn{part}" for part in parts), "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    assert seen == ["model.embed_tokens", *(f"model.layers.{block}.{step}" for block in (0, 1) for step in steps)]


def test_a_warning_of_the_target_opens_to_every_layer(laptop):
    laptop.get_by_text("K-quants").click()
    names = laptop.inner_text("#warnings p")
    laptop.get_by_text("K-quants").click()
    assert names.removeprefix("All of them: ").split(", ") == [
        "model.embed_tokens",
        *(ATTENTION.format("{0-19}", f".{letter}_proj") for letter in "qkvo"),
        *(f"model.layers.{{0-19}}.mlp.{name}_proj" for name in ("gate", "up")),
        "lm_head",
    ]


def test_back_undoes_one_kind_of_step_at_a_time(laptop):
    search(laptop, "down")
    laptop.locator(NAMES).nth(3).click()
    laptop.keyboard.press("ArrowDown")
    laptop.keyboard.press("ArrowDown")
    search(laptop, "up")
    for block in (5, 3):
        laptop.go_back()
        assert (laptop.input_value("#search"), selection(laptop)) == ("down", [DOWN.format(block)])


def test_a_search_for_a_type_a_block_or_a_width(laptop, gguf):
    def found(text):
        laptop.fill("#search", text)
        return laptop.locator(NAMES).all_inner_texts()

    plan = gguf[1]
    assert found("q4_k") == [DOWN.format(block) for block in range(20)]  # the others' reasons name it
    assert found("q5") == found("5-bit") == [f"model.layers.{block}.mlp.up_proj" for block in (2, 3, 6, 9)]
    assert found("4 bits") == [name for name, layer in plan.layers.items() if layer.weight.bits == 4]
    assert found("8.5 bits") == found("q8_0") != []
    assert found("Block 17") == [name for name in (*plan.layers, *plan.matmuls) if ".17." in name]
    assert found("layer 0 4 bits down") == [DOWN.format(0)]
    assert found("block 20") == []


def test_layers_rank_by_sensitivity(laptop, gguf):
    plan = gguf[1]
    scores = plan.measured.sensitivity
    for descending in (False, True):
        laptop.get_by_role("button", name="Sensitivity").click()
        ranked = sorted((name for name in plan.layers if name in scores), key=scores.get, reverse=descending)
        assert laptop.locator(NAMES).all_inner_texts() == [*ranked, DOWN.format(0), *plan.matmuls]
    assert laptop.locator("figcaption", has_text="the same setting: model.embed_tokens, lm_head.").count() == 2


@pytest.mark.parametrize("text", ["", "mlp"])
def test_names_in_a_large_graph_are_legible(laptop, text):
    laptop.fill("#search", text)
    name = laptop.locator("#graph .layer:not(.faded) text").first
    assert name.bounding_box()["height"] > 10.5
    assert in_graph(laptop, name)


def test_names_stay_text(visit, tmp_path):
    model, example = awkward(), torch.ones(1, 4)
    plan = quant.make_plan(model, example)
    plan.warnings, plan.model.name = AWKWARD_NAMES, AWKWARD_NAMES[0]
    point = Point(weight_bits=4, float_macs=0, bytes=100, damage=0.1)
    scores = dict.fromkeys(plan.layers, 0.1)
    plan.measured = Measured(metric=AWKWARD_NAMES[0], goal="max_kl", budget=4, tuned=point, sensitivity=scores)
    quant.write_report(model, example, tmp_path / "report.html", plan)
    page = visit(tmp_path / "report.html")
    assert page.locator(NAMES).all_inner_texts() == list(plan.layers)
    assert page.locator("#warnings li").all_inner_texts() == AWKWARD_NAMES
    assert page.inner_text("h1") == AWKWARD_NAMES[0]
    page.click("#fit")
    for name in AWKWARD_NAMES:
        box(page, name).click()
        assert page.inner_text("#details h2") == f"{name}.{name}"
    page.reload()
    assert selection(page) == [f"{name}.{name}"]
    marked = page.eval_on_selector_all("[data-layer]", "all => all.map(mark => mark.dataset.layer)")
    assert set(marked) == set(plan.layers)
    assert page.locator("script").count() == 2


def test_the_table_works_without_the_graph(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(drawing, "MAX_BOXES", 3)
    quant.write_report(*zoo.residual(), tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    page.locator("#layers tbody tr").nth(3).press("Enter")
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
