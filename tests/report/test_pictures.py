import pytest
import torch
from PIL import Image
from pygraphviz import AGraph
from torch import nn

import quant
from analyzer import QuantplanError, analyze, capture
from quant.report.labels import FLOAT, QUANTIZED, STYLES
from quant.runtime.quantization import quantization_of
from tests import zoo
from tests.draw.reading import Block, boxes, edges, stack, texts


def test_colour_badge_tooltip_and_legend_follow_the_plan():
    model, example = zoo.residual()
    plan = quant.make_plan(model, example)
    drawing = quant.draw(model, example, plan)
    found = boxes(drawing)
    assert {name for name, box in found.items() if box["fill"] == FLOAT.fill} == {"stem", "side", "head"}
    assert found["a"]["fill"] == QUANTIZED.fill
    assert found["a"]["lines"] == ["a", "w int8 · in uint8"]
    assert found["side"]["lines"] == ["side", "float", "shortcut"]
    assert all(layer.why in found[name]["tooltip"] for name, layer in plan.layers.items())
    assert {"8 bits", "skipped: float", "single-sided tensor"} <= set(texts(drawing.svg))
    assert "4 bits" not in texts(drawing.svg)


def test_an_edited_plan_is_drawn_as_edited(tmp_path):
    model, example = zoo.residual()
    plan = quant.make_plan(model, example)
    plan.layers["a"].action = "skip"  # and keeps its settings
    del plan.layers["b"]
    plan.save(tmp_path / "plan.yaml")
    found = boxes(quant.draw(model, example, tmp_path / "plan.yaml"))
    assert found["a"]["fill"] == found["b"]["fill"] == FLOAT.fill
    assert "not in the plan" in found["b"]["tooltip"]


def test_how_much_a_label_holds():
    model, example = zoo.residual()
    brief, full = (texts(quant.draw(model, example, detail=detail).svg) for detail in ("names", "full"))
    assert not any("int8" in text or "\N{MULTIPLICATION SIGN}" in text for text in brief)
    assert {"weight: int8 / channel", "input range [0, inf]", "input is non-negative after relu"} <= set(full)
    assert any("zoo.py:" in text for text in full)


@pytest.mark.parametrize(
    "change",
    [
        {"action": "skip"},
        {"weights": {"bits": 4}},
        {"weights": {"granularity": "tensor"}},
        {"weights": {"rounding": "gptq"}},
        {"activations": {"observer": "mse"}},
        {"activations": "none"},
    ],
)
def test_blocks_whose_decisions_differ_never_fold_together(change):
    recipe = {"rules": [{"match": "blocks.3.down", **change}]}
    drawing = quant.draw(stack(*(Block() for _ in range(8))), torch.ones(1, 3), recipe=recipe)
    downs = [[name.split(".")[1] for name in names] for names in drawing.boxes.values() if "down" in str(names)]
    assert downs == [list("012"), ["3"], list("4567")]


def test_a_llama_of_405b_fits_in_a_few_boxes():
    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128, "num_key_value_heads": 8}
    with torch.device("meta"):
        model, example = zoo.llama(num_hidden_layers=126, vocab_size=128256, **sizes)
    facts = analyze(capture(model, example))
    drawing = quant.draw(facts)
    assert len(drawing.boxes) <= 20
    assert sorted(name for names in drawing.boxes.values() for name in names) == sorted(
        [*facts.layers, *facts.products]
    )
    assert "\N{MULTIPLICATION SIGN} 126" in texts(drawing.svg)
    with pytest.raises(QuantplanError, match="--no-fold"):
        quant.draw(facts, fold=False, view="ops")


def test_products_have_decisions_too():
    model, example = zoo.bert()
    name = "bert.encoder.layer.{0…1}.attention.self/attention"
    fills = [boxes(quant.draw(model, example, recipe=each))[name]["fill"] for each in ("int8", "int8-attention")]
    assert fills == [FLOAT.fill, QUANTIZED.fill]


def test_the_transformed_model_is_drawn_and_the_model_is_left_alone():
    model, example = zoo.residual()
    plan = quant.make_plan(model, example, {"transforms": ["fold_batchnorm"]})
    assert "norm/batch_norm" not in boxes(quant.draw(model, example, plan, view="ops"))
    assert "norm/batch_norm" in boxes(quant.draw(model, example, view="ops"))


def test_a_prepared_model_shows_its_quantizers():
    model, example = zoo.residual()
    prepared = quant.prepare(model, quant.make_plan(model, example, {"skip": ["first", "last"]}), example)
    assert "not calibrated" in texts(quant.draw(prepared, example).svg)
    quant.calibrate(prepared, [example])
    before = prepared(example)

    drawing = quant.draw(prepared, example)
    shared, own = "to uint8", "to uint8'"
    around = {("stem", shared), ("a", own), (own, "b"), (shared, "a"), (shared, "side")}
    assert {pair for pair in edges(drawing) if "uint8" in str(pair)} == around
    highest = model.norm(model.stem(example)).max().item()
    assert boxes(drawing)[shared]["lines"] == [shared, f"[0, {highest:.3g}]"]
    assert "w int8 / channel, 16 scales" in boxes(drawing)["b"]["lines"]
    assert torch.equal(prepared(example), before)
    assert not torch.equal(model(example), before)

    quantization_of(prepared).layers["b"].input.quantizer = None
    assert ("a", "b") in edges(quant.draw(prepared, example))


def test_what_cannot_be_drawn():
    model, example = zoo.residual()
    plan = quant.make_plan(model, example)
    renamed = plan.model_copy(update={"layers": {"stm": plan.layers["stem"]}})
    for arguments, options, message in [
        ((nn.Linear(3, 3), torch.ones(1, 3), plan), {}, "another model"),
        ((model, example, renamed), {}, "Did you mean 'stem'"),
        ((model, example, plan), {"recipe": "int4"}, "one or the other"),
        ((model, plan, example), {}, "and then the plan"),
        ((quant.prepare(model, plan, example), example, plan), {}, "its own plan"),
        ((analyze(capture(model, example)),), {"recipe": "onnx-cnn"}, "Give the model"),
    ]:
        with pytest.raises(QuantplanError, match=message):
            quant.draw(*arguments, **options)


def test_formats(tmp_path):
    drawing = quant.draw(*zoo.residual())
    for name in ("a.svg", "a.PNG", "a.dot"):
        drawing.save(tmp_path / name)
    assert "shortcut" in texts((tmp_path / "a.svg").read_bytes())
    assert len(AGraph(str(tmp_path / "a.dot")).edges()) > 8
    with Image.open(tmp_path / "a.PNG") as image:
        assert tuple(bytes.fromhex(FLOAT.fill[1:])) in {colour for _, colour in image.convert("RGB").getcolors(10**6)}
    with pytest.raises(QuantplanError, match=r"\.svg, \.png or \.dot"):
        drawing.save(tmp_path / "a.pdf")


# Machado, Oliveira and Fernandes (2009), at full severity, on linear RGB.
VISION = {
    "typical": [[1, 0, 0], [0, 1, 0], [0, 0, 1.0]],
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


def linear(colour):
    return (torch.tensor(list(bytes.fromhex(colour[1:]))) / 255) ** 2.2


@pytest.mark.parametrize("vision", VISION)
def test_colour_blind_readers_can_tell_the_decisions_apart(vision):
    seen = torch.stack([torch.tensor(VISION[vision]) @ linear(style.fill) for style in STYLES]).clamp(0, 1)
    assert torch.pdist(255 * seen ** (1 / 2.2)).min() > 50


@pytest.mark.parametrize("style", STYLES, ids=lambda style: style.meaning)
def test_text_stands_out_from_its_box(style):
    dark, light = sorted(
        linear(each) @ torch.tensor([0.2126, 0.7152, 0.0722]) + 0.05 for each in (style.ink, style.fill)
    )
    assert light / dark > 4.5
