"""Graphs alone, with no plan."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from analyzer import QuantplanError, analyze, capture, reaches
from analyzer.draw import drawing
from analyzer.draw.boxes import LAYER, Box, layer_path
from analyzer.draw.dot import Wording
from analyzer.draw.drawing import Drawing
from analyzer.draw.text import NUMBERS, span
from analyzer.draw.views import View
from tests import zoo
from tests.draw.reading import AWKWARD_NAMES, Block, awkward, boxes, edges, stack, texts
from tests.zoo import Lambda

TIMES = "\N{MULTIPLICATION SIGN}"


def layers_of(facts, keys=None):
    return [
        Box(layer_path(name), tuple(c.node for c in layer.calls), LAYER, names=(name,), key=(keys or {}).get(name))
        for name, layer in facts.layers.items()
    ]


def drawn(model, example=None, keys=None, **options):
    facts = analyze(capture(model, torch.ones(1, 3) if example is None else example, "eager"))
    view = View(**options)
    wording = Wording(detail=view.detail, single_sided=lambda value: facts.ranges[value].single_sided)
    return Drawing(view.picture(facts.graph, layers_of(facts, keys)), wording, view.fold)


def groups(picture):
    return [names for names in picture.boxes.values() if names]


def test_layers_forks_and_merges_with_their_shapes():
    found = edges(drawn(*zoo.residual()))
    assert {pair: notes[0].replace(TIMES, "x") for pair, notes in found.items()} == {
        ("x", "stem"): "1x3x8x8",
        ("stem", "a"): "1x8x8x8",
        ("stem", "side"): "1x8x8x8",
        ("a", "b"): "1x8x8x8",
        ("b", "add"): "1x16x8x8",
        ("side", "add"): "1x16x8x8",
        ("add", "head"): "1x16",
        ("head", "output"): "1x10",
    }
    marked = {pair for pair, notes in found.items() if "proved never negative" in notes}
    assert marked == {("stem", "a"), ("stem", "side"), ("a", "b"), ("add", "head")}
    assert "after batch_norm, relu" in found["stem", "a"]


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from(["layer", "add", "relu"]), st.integers(0, 99), st.integers(0, 99)), max_size=14)
)
def test_the_picture_has_every_path_of_the_graph(steps):
    def forward(m, x):
        made = [m.first(x)]
        for index, (op, a, b) in enumerate(steps):
            a, b = made[a % len(made)], made[b % len(made)]
            made.append(m.rest[index](a) if op == "layer" else a + b if op == "add" else a.relu())
        return made

    model = Lambda(forward, first=nn.Linear(3, 3), rest=nn.ModuleList(nn.Linear(3, 3) for _ in steps))
    facts = analyze(capture(model, torch.ones(1, 3), "eager"))
    layers = layers_of(facts)
    picture = View().picture(facts.graph, layers)
    after = {box: set() for box in picture.boxes}
    for box in reversed(picture.boxes):
        for source, target in picture.links:
            if source is box:
                after[box] |= {target, *after[target]}
    for a in layers:
        assert a not in after[a]
        assert {b for b in layers if reaches(a.nodes[0], b.nodes[0])} <= after[a]


def test_every_op_and_only_chosen_ops():
    model, example = zoo.residual()
    every = [box["lines"][0] for box in boxes(drawn(model, example, view="ops")).values()]
    assert len(every) == len(capture(model, example, "eager")) + 2
    assert {"norm/batch_norm", "mean", "stem/convolution"} <= set(every)
    chosen = boxes(drawn(model, example, ops=["aten::relu"]))
    assert sorted(line for box in chosen.values() for line in box["lines"]) == ["output", "relu", "relu", "relu", "x"]


def test_one_module_shows_its_neighbours_in_outline():
    found = edges(drawn(stack(Block(), Block(), Block()), module="blocks.1"))
    assert set(found) == {
        ("blocks.0/add", "blocks.1.up"),
        ("blocks.0/add", "blocks.1/add"),
        ("blocks.1.up", "blocks.1.down"),
        ("blocks.1.down", "blocks.1/add"),
        ("blocks.1/add", "blocks.2.up"),
        ("blocks.1/add", "blocks.2/add"),
    }


@pytest.mark.parametrize(("radius", "shown"), [(0, "456"), (1, "34567"), (2, "2345678")])
def test_a_neighbourhood(radius, shown):
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(10)))
    assert groups(drawn(model, around="5", radius=radius)) == [[name] for name in shown]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"module": "block.0"}, "Did you mean 'blocks.0'"),
        ({"around": "stm"}, "Did you mean 'stem'"),
        ({"ops": ["rel"]}, "Did you mean 'relu'"),
        ({"around": "stem", "radius": -1}, "cannot be -1"),
        ({"view": "all"}, "layers, ops"),
        ({"detail": "most"}, "names, normal, full"),
    ],
)
def test_bad_views(options, message):
    with pytest.raises(QuantplanError, match=message):
        drawn(stack(Block()), **options)


def test_repeats_fold_into_one():
    picture = drawn(stack(*(Block() for _ in range(80))))
    assert f"{TIMES} 80" in texts(picture.svg)
    assert [f"blocks.{index}.up" for index in range(80)] in groups(picture)
    up, down, add = (f"blocks.{{0…79}}{name}" for name in (".up", ".down", "/add"))
    ends = {("input_0", "stem"), ("head", "output")}
    assert set(edges(picture)) - ends == {("stem", up), ("stem", add), (up, down), (down, add), (add, "head")}
    assert len(drawn(stack(*(Block() for _ in range(5))), fold=False).boxes) == 5 * 3 + 4


@settings(max_examples=25)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=6), st.integers(1, 4), st.lists(st.integers(0, 2), max_size=3))
def test_a_fold_loses_no_layer_and_mixes_no_keys(pattern, times, tail):
    keys = {f"blocks.{index}.down": key for index, key in enumerate(pattern * times + tail)}
    found = groups(drawn(stack(*(Block() for _ in keys)), keys=keys))
    assert sorted(name for names in found for name in names if name in keys) == sorted(keys)
    assert all(len({keys.get(name) for name in names}) == 1 for names in found)


def test_a_pattern_of_unlike_blocks_folds():
    keys = {f"blocks.{index}.up": index % 4 == 3 for index in range(24)}
    picture = drawn(stack(*(Block() for _ in keys)), keys=keys)
    assert {f"{TIMES} 6", f"{TIMES} 3"} <= set(texts(picture.svg))
    assert [f"blocks.{index}.up" for index in range(3, 24, 4)] in groups(picture)
    assert len(picture.boxes) == 2 * 3 + 4


def test_blocks_that_are_wired_differently_stay_apart():
    class Other(Block):
        def forward(self, x):
            hidden = self.up(x)
            return hidden[:, :4] + self.down(hidden)

    assert len(groups(drawn(stack(Block(), Other())))) == 6


def test_parallel_blocks_say_so():
    model = Lambda(lambda m, x: torch.cat([b(x) for b in m.heads]), heads=nn.ModuleList(Block(3) for _ in range(5)))
    assert f"{TIMES} 5 side by side" in texts(drawn(model).svg)


def test_a_loop_over_shared_layers_is_drawn_once():
    block = Block()
    found = edges(drawn(stack(*[block] * 50)))
    assert len(found) == 8
    assert [pair for pair, notes in found.items() if notes == ["back"]] == [("blocks.0/add", "blocks.0.up")]


def test_a_cache_is_noted_and_gets_no_edge():
    picture = drawn(*zoo.llama())
    assert [source for source, target in edges(picture) if target == "output"] == ["lm_head"]
    assert "also an output" in boxes(picture)["model.layers.{0…1}.self_attn.k_proj"]["lines"]


def test_span():
    assert span(["h.9.fc1", "h.10.fc1", "h.2.fc1"]) == "h.{2…10}.fc1"
    assert span(["[-0.5, 2]", "[-1e+03, 2]"], NUMBERS) == "[{-1e+03…-0.5}, 2]"
    assert span(["after relu", "after gelu"]) == "after relu …"


def test_names_stay_text():
    picture = drawn(awkward(), torch.ones(1, 4))
    shown = texts(picture.svg)
    assert [shown.count(name) for name in AWKWARD_NAMES] == [2] * len(AWKWARD_NAMES)
    assert {f"{name}.{name}" for name in AWKWARD_NAMES} <= set(boxes(picture))
    assert "<script" not in picture.svg
    assert picture.png.startswith(b"\x89PNG")


def test_control_characters_and_long_names():
    model = nn.Sequential()
    model.add_module("a\0b\nc", nn.Linear(3, 3))
    model.add_module("w" * 20_000, nn.Linear(3, 3))
    shown = texts(drawn(model).svg)
    assert "a\\x00b\\nc" in shown
    assert max(map(len, shown)) < 60


def test_a_model_that_is_one_layer_or_none():
    assert groups(drawn(nn.Linear(3, 3))) == [[""]]
    assert list(edges(drawn(nn.ReLU()))) == [("input", "output")]


def test_too_many_boxes_are_refused_before_any_layout(monkeypatch):
    monkeypatch.delattr(drawing, "_render")
    with pytest.raises(QuantplanError, match=r"1,504 boxes.*Drop --no-fold.*--module blocks\.0 or --around"):
        drawn(stack(*(Block() for _ in range(500))), fold=False)


def test_too_many_long_edges_are_refused():
    def dense(m, x):
        seen = [x]
        for layer in m.layers:
            seen.append(layer(torch.stack(seen).sum(0)))
        return seen[-1]

    with pytest.raises(QuantplanError, match="edges that span"):
        drawn(Lambda(dense, layers=nn.ModuleList(nn.Linear(3, 3) for _ in range(60))), fold=False)


def test_an_input_that_every_block_reads_is_named_when_its_edges_are_too_long(monkeypatch):
    def masked(m, x):
        y = m.layers[0](x)
        for layer in m.layers[1:]:
            y = layer(y) * x
        return y

    monkeypatch.setattr(drawing, "MAX_EDGE_STEPS", 20)
    picture = drawn(Lambda(masked, layers=nn.ModuleList(nn.Linear(3, 3) for _ in range(6))), fold=False)
    (source,) = {start for start, end in edges(picture) if end == "layers.0"}
    assert [end for start, end in edges(picture) if start == source] == ["layers.0"]
    assert texts(picture.svg).count(f"also reads {source}") == 5


def test_a_picture_too_tall_for_a_png():
    with pytest.raises(QuantplanError, match=r"Write an \.svg"):
        _ = drawn(nn.Sequential(*(nn.Linear(3, 3) for _ in range(600))), fold=False).png


def test_a_layout_that_overruns_is_stopped(monkeypatch):
    monkeypatch.setattr(drawing, "_MAX_SECONDS", 0.001)
    with pytest.raises(QuantplanError, match="no layout"):
        _ = drawn(*zoo.residual()).svg
